import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import realizar_jax as rj
from realizar_jax.placement.upload import Uploader
from tests.tiny_models import gguf_contents, save_tiny, write_gguf


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.fixture
def no_uploads(monkeypatch):
    monkeypatch.setattr(Uploader, "put", lambda *_: pytest.fail("a weight was uploaded before the refusal"))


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
        ({"num_hidden_layers": 2**31 - 1}, {}, "too few for the 2,147,483,647 layers"),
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
        ({}, {"blk.0.attn_q.bias": zeros(64)}, "lacks .*'blk.0.attn_k.bias'"),
        ({}, {"rope_factors_long.weight": zeros(4)}, "unused: 'rope_factors_long.weight'"),
        ({}, {"blk.0.attn_k.weight": zeros(64, 16)}, "'blk.0.attn_k.weight' has shape"),
        ({}, {"rope_freqs.weight": zeros(5)}, r"not F32 \(4,\)"),
        ({}, {"rope_freqs.weight": zeros(4)}, "not positive"),
        ({"llama.block_count": 2**31 - 1}, {}, "too few"),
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
        ("llama.rope.scaling.type", "yarn"),
        ("llama.rope.scaling.factor", 4.0),
        ("llama.rope.scale_linear", 2.0),
        ("llama.rope.dimension_count", 4),
        ("llama.attention.value_length", 4),
        ("llama.attention.sliding_window", 16),
        ("llama.attention.causal", False),
        ("llama.expert_count", 8),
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
    path = edited_gguf(types={"output.weight": "Q5_1"})
    description = rj.describe(path)
    head = next(tensor for tensor in description.tensors if tensor.name == "output.weight")
    assert (description.files, head.type, head.shape, head.nbytes) == ((path,), "Q5_1", (96, 64), 96 * 2 * 24)
    with pytest.raises(rj.UnsupportedError, match=r"Q5_1 of 'output\.weight'.*Q4_K"):
        rj.load(path)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    metadata, tensors = gguf_contents(save_tiny(folder, "llama3", num_hidden_layers=1))
    metadata |= {"tokenizer.ggml.tokens": ["a", "</s>"], "tokenizer.ggml.token_type": [1, 3]}
    write_gguf(folder / "model.gguf", metadata | {"tokenizer.ggml.eos_token_id": 1}, tensors, matrix_type="Q8_0")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def load_or_refusal(tmp_path_factory, files, damaged):
    """The model, checked to be whole, or None after a one-line refusal."""
    folder = tmp_path_factory.mktemp("damaged")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    try:
        model = rj.load(folder / damaged if damaged.endswith(".gguf") else folder)
    except rj.RealizarError as error:
        assert str(error).isprintable()
        return None
    finally:
        for name in files:
            (folder / name).unlink()
    assert {name: weight.shape for name, weight in model.weights.items()} == model.config.weight_shapes()
    return model


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "config.json"])
@given(data=st.data())
def test_truncated_files_are_refused(tmp_path_factory, originals, name, data):
    limit = len(originals[name]) - 32  # short of a GGUF's final padding
    length = data.draw(st.integers(0, min(limit, 1500)) | st.integers(0, limit))
    assert load_or_refusal(tmp_path_factory, originals | {name: originals[name][:length]}, name) is None


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "config.json"])
@settings(max_examples=200)
@given(edits=st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), min_size=1, max_size=2))
def test_corrupt_headers_give_a_refusal_or_a_whole_model(tmp_path_factory, originals, name, edits):
    content = bytearray(originals[name])
    for position, byte in edits:
        content[position % len(content)] = byte
    load_or_refusal(tmp_path_factory, originals | {name: content}, name)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=200)
@given(value=JSON, data=st.data())
def test_any_config_value_gives_a_refusal_or_a_whole_model(tmp_path_factory, originals, value, data):
    config = json.loads(originals["config.json"])
    section = data.draw(st.sampled_from([config, config["rope_parameters"]]))
    section[data.draw(st.sampled_from([*section, "rope_scaling", "layer_types", "sliding_window"]))] = value
    load_or_refusal(tmp_path_factory, originals | {"config.json": json.dumps(config).encode()}, "config.json")
