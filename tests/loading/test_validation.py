import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import realizar_jax as rj
from realizar_jax.placement.upload import Uploader


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.fixture
def no_uploads(monkeypatch):
    monkeypatch.setattr(Uploader, "whole", lambda *_: pytest.fail("a weight was uploaded before the refusal"))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: values for name, values in tensors.items() if values is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"lm_head.weight": None}, "lacks .*'lm_head.weight'"),
        ({}, {"model.layers.0.self_attn.q_proj.bias": zeros(64)}, "unused: 'model.layers.0.self_attn.q_proj.bias'"),
        ({}, {"lm_head.weight": zeros(64, 96)}, r"'lm_head.weight' has shape \(64, 96\), .* \(96, 64\)"),
        ({}, {"model.norm.weight": np.zeros(64, np.int32)}, "type I32 of 'model.norm.weight'"),
        ({"num_hidden_layers": 1}, {}, "unused: 'model.layers.1.* and 6 more"),
        ({"num_hidden_layers": 4000}, {}, "too few for the 4,000 layers"),
        ({"num_hidden_layers": 2**31 - 1}, {}, "over the limit of 4,096"),
        ({"vocab_size": 97}, {}, "embed_tokens.weight' has shape"),
    ],
)
def test_safetensors_faults(edited_folder, no_uploads, config, tensors, message):
    with pytest.raises(rj.RealizarError, match=message):
        rj.load(edit_tensors(edited_folder(**config), tensors))


def test_stored_rotary_frequencies_are_ignored(edited_folder):
    expected = rj.describe(folder := edited_folder()).config
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": zeros(4)})
    assert rj.load(folder).config == expected


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({}, {"blk.1.ffn_up.weight": None}, "lacks .*'blk.1.ffn_up.weight'"),
        ({}, {"token_embd.weight": None}, "lacks .*'token_embd.weight'"),
        ({}, {"blk.0.attn_k.bias": zeros(16)}, "lacks .*'blk.0.attn_q.bias'"),
        ({}, {"rope_factors_long.weight": 1 + zeros(4)}, "both rope_factors_short.weight and"),
        ({}, {"blk.0.attn_k.weight": zeros(64, 16)}, "'blk.0.attn_k.weight' has shape"),
        ({}, {"rope_freqs.weight": 1 + zeros(5)}, "5 RoPE divisors for 4"),
        ({}, {"rope_freqs.weight": zeros(4)}, "not positive"),
        ({"llama.block_count": 100}, {}, "too few"),
        ({"llama.expert_count": 8}, {}, "lacks llama.expert_used_count"),
        ({"llama.vocab_size": 97}, {}, "'token_embd.weight' has shape"),
        ({"llama.attention.head_count": None}, {}, "lacks llama.attention.head_count"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, r"head_count_kv must be .* not \[2, 4\]"),
    ],
)
def test_gguf_faults(edited_gguf, no_uploads, metadata, tensors, message):
    with pytest.raises(rj.FileError, match=message):
        rj.load(edited_gguf(metadata, tensors))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba"),
        ("general.type", "adapter"),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.rope.scaling.attn_factor", 2.0),
        ("llama.attn_logit_softcapping", 2.0),
        ("llama.rope.dimension_count", 4),
        ("llama.attention.value_length", 4),
        ("llama.attention.causal", False),
        ("llama.a_key_from_the_future", 1),
    ],
)
def test_gguf_maths_that_is_not_implemented_is_refused_by_name(edited_gguf, key, value):
    with pytest.raises(rj.UnsupportedError, match=f"{key}' = {value!r}"):
        rj.load(edited_gguf({key: value}))


def test_gguf_defaults_and_keys_with_no_effect(edited_gguf):
    expected = rj.describe(edited_gguf()).config
    omitted = dict.fromkeys(["llama.attention.key_length", "llama.attention.value_length", "llama.rope.freq_base"])
    neutral = {"llama.expert_count": 0, "llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 1.0}
    neutral |= {"llama.rope.dimension_count": 8, "llama.rope.scaling.finetuned": True, "quantize.imatrix.file": "x"}
    assert rj.describe(edited_gguf(omitted | neutral)).config == expected


def test_an_unsupported_type_is_described_but_not_loaded(edited_gguf, no_uploads):
    path = edited_gguf(tensors={"output.weight": np.zeros((96, 64), np.int16)}, types={"output.weight": "I16"})
    description = rj.describe(path)
    head = next(tensor for tensor in description.tensors if tensor.name == "output.weight")
    assert (description.files, head.type, head.shape, head.nbytes) == ((path,), "I16", (96, 64), 96 * 64 * 2)
    with pytest.raises(rj.UnsupportedError, match=r"I16 of 'output\.weight'.*Q4_K"):
        rj.load(path)
