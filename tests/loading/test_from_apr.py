"""APR files laid out as the Rust tools lay them out, against transformers."""

import json

import gguf
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.weights.quantizers import quantize_rows
from tests.formats.test_apr import entry, padded, raw_file
from tests.tiny_models import gguf_contents, reference_logits, relative_error, tiny_model

TOKENS = np.random.default_rng(0).integers(0, 96, (1, 40))
SIZES = {"hidden_size": 64, "num_layers": 2, "num_heads": 8, "num_kv_heads": 2, "intermediate_size": 160}
SIZES |= {"max_position_embeddings": 256, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "rope_type": 0, "vocab_size": 0}


def as_float32(values):
    return 0, values.tobytes(), values


def as_q8(values):
    scale = np.float32(np.abs(values).max() / 127)
    codes = np.round(values / scale).astype(np.int8)
    return 129, scale.tobytes() + codes.tobytes(), scale * codes


def as_q4(values):
    blocks = values.reshape(-1, 32)
    scales = (np.abs(blocks).max(1, keepdims=True) / 7).astype(np.float16)
    codes = np.round(blocks / scales).astype(np.int8)
    nibbles = (codes + 8).astype(np.uint8)
    raw = np.hstack([scales.view(np.uint8), nibbles[:, ::2] | nibbles[:, 1::2] << 4])
    return 128, raw.tobytes(), (scales.astype(np.float32) * codes).reshape(values.shape)


def as_padded_q4_k(values):
    raw = quantize_rows("Q4_K", np.pad(values, ((0, 0), (0, -values.shape[1] % 256))))
    return 12, raw.tobytes(), gguf.dequantize(raw, gguf.GGMLQuantizationType.Q4_K)[:, : values.shape[1]]


@pytest.fixture
def write(tmp_path):
    def write(metadata, tensors, encode=as_float32):
        """Matrices are rounded in place to what the file holds."""
        entries, data = [], b""
        for name, values in sorted(tensors.items()):
            type_id, raw, values[...] = (encode if values.ndim == 2 else as_float32)(values)
            entries.append(entry(type_id, values.shape, len(raw), name, len(data)))
            data += padded(raw)
        header = raw_file(*entries, metadata=json.dumps(metadata).encode(), size=0)
        (tmp_path / "m.apr").write_bytes(header + data)
        return tmp_path / "m.apr"

    return write


def own_tensors(reference):
    return {name: weight.detach().numpy() for name, weight in reference.named_parameters()}


def assert_matches(path, reference, **options):
    model = rj.load(path, precision="exact", **options)
    assert relative_error(rj.forward(model, TOKENS).logits, reference_logits(reference, TOKENS)) < 1e-4
    return model


@pytest.mark.parametrize(
    ("encode", "kind"), [(as_float32, "F32"), (as_q8, "APR_Q8"), (as_q4, "Q4_0"), (as_padded_q4_k, "Q4_K")]
)
def test_a_safetensors_import_matches_whatever_its_rope_type_says(write, encode, kind):
    reference = tiny_model("llama")
    model = assert_matches(write(SIZES | {"architecture": "llama"}, own_tensors(reference), encode), reference)
    assert {weight.type for weight in model.weights.values() if len(weight.shape) == 2} == {kind}


@pytest.mark.parametrize("variant", ["llama3", "qwen3"])
def test_a_gguf_import_matches_under_other_spellings(write, variant):
    reference = tiny_model(variant)
    config, tensors = reference.config, gguf_contents(reference)[1]
    tensors.setdefault("output.weight", tensors["token_embd.weight"])
    tensors["model.layers.1.self_attn.q_proj.weight"] = tensors.pop("blk.1.attn_q.weight")
    metadata = {"architecture": config.model_type, "n_embd": 64, "n_layers": 2, "n_head": 8, "n_kv_heads": 2}
    metadata |= {"ffn_dim": 160, "context_length": 256, "norm_eps": config.rms_norm_eps, "hidden_size": None}
    model = assert_matches(write(metadata | {"rope_theta": config.rope_parameters["rope_theta"]}, tensors), reference)
    assert model.config.tied_embeddings == config.tie_word_embeddings


def test_an_override_says_where_a_file_came_from(write):
    reference = tiny_model("llama")
    path = write(SIZES | {"architecture": "llama", "original_format": "gguf"}, own_tensors(reference))
    assert_matches(path, reference, overrides={"original_format": "safetensors"})


def test_what_the_format_loses_is_asked_for(write):
    reference = tiny_model("gemma3", num_hidden_layers=2, layer_types=None, rope_parameters=None)
    path = write(SIZES | {"architecture": "Gemma3", "rope_theta": 1e6}, own_tensors(reference))
    with pytest.raises(rj.FileError, match="does not store sliding_window"):
        rj.load(path)
    assert_matches(path, reference, overrides={"sliding_window": 10})


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"architecture": None, "model_type": "demo"}, {}, "holds no transformer.*'demo'"),
        ({"architecture": "whisper"}, {}, "'whisper' is not supported"),
        ({"architecture": "gpt2"}, {}, "GPT-2 from the Rust tools"),
        ({"format": "entrenar-checkpoint"}, {}, "entrenar-checkpoint"),
        ({}, {"stack": np.zeros((2, 2, 2), np.float32)}, "'stack' has over two axes"),
        ({}, {"output_norm.weight": np.zeros(64, np.float32)}, "one weight twice"),
        ({"n_embd": 65}, {}, "disagree"),
        ({"num_heads": None}, {}, "lacks num_heads"),
        ({"max_position_embeddings": 131072}, {}, "does not store rope_scaling"),
    ],
)
def test_refusals_name_their_cause(write, metadata, tensors, cause):
    with pytest.raises(rj.RealizarError, match=cause):
        rj.load(write(SIZES | {"architecture": "llama"} | metadata, own_tensors(tiny_model("llama")) | tensors))
