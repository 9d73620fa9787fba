import json

import numpy as np
import pytest
import transformers

import realizar_jax as rj
from realizar_jax.loading.config_json import read_config
from tests.tiny_models import LLAMA3_ROPE

SIZES = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 64}
SCALING = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
UNSIZED = {key: value for key, value in LLAMA3_ROPE.items() if key != "original_max_position_embeddings"}


@pytest.fixture
def config_of(tmp_path):
    def read(model_type="llama", **fields):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **SIZES, **fields}))
        return read_config(tmp_path)[1]

    return read


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("fields", [{}, {"num_key_value_heads": None}])
def test_omitted_keys_take_the_defaults_of_transformers(tmp_path, config_of, model_type, fields):
    config, expected = config_of(model_type, **fields), transformers.AutoConfig.from_pretrained(tmp_path)
    assert config.kv_heads == expected.num_key_value_heads
    assert config.head_size == getattr(expected, "head_dim", 4)
    assert config.context_length == expected.max_position_embeddings
    assert config.norm_epsilon == expected.rms_norm_eps
    assert config.rope_base == expected.rope_parameters["rope_theta"]
    assert config.tied_embeddings == expected.tie_word_embeddings
    assert config.eos_tokens == (() if expected.eos_token_id is None else (expected.eos_token_id,))


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 500_000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000}},
        {"rope_theta": 5, "rope_parameters": {"rope_theta": 500_000}},
        {"rope_theta": 500_000, "rope_scaling": SCALING},
        {"rope_scaling": {"type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": UNSIZED},
        {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 128},
        {"rope_parameters": {"rope_theta": 77}, "rope_scaling": SCALING},
    ],
)
def test_rope_frequencies_match_in_every_layout(tmp_path, config_of, fields):
    config = config_of(head_dim=64, **fields)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    expected = rotary(transformers.AutoConfig.from_pretrained(tmp_path)).inv_freq.numpy()
    frequencies = config.rope_base ** -(np.arange(32) / 32) / np.array(config.rope_divisors or 1.0)
    np.testing.assert_allclose(frequencies, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "generation", "expected"),
    [
        ({"eos_token_id": 2}, [2, 7], (2, 7)),
        ({"eos_token_id": [3, 4]}, 7, (3, 4, 7)),
        ({}, 7, (7,)),
        ({"eos_token_id": None}, None, ()),
        ({"eos_token_id": -1}, [0, 96], (0,)),
    ],
)
def test_end_tokens_join_both_files(tmp_path, config_of, fields, generation, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    assert config_of(**fields).eos_tokens == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'.*'llama', 'qwen2', 'qwen3'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1]}}, "mrope_section"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
    ],
)
def test_maths_that_is_not_implemented_is_refused_by_name(config_of, fields, named):
    with pytest.raises(rj.UnsupportedError, match=named):
        config_of(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"use_sliding_window": False, "sliding_window": 16, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2},
        {"use_sliding_window": True, "sliding_window": 32_768, "max_window_layers": 0},
        {"layer_types": ["full_attention"] * 2, "sliding_window": None},
        {"partial_rotary_factor": 1.0, "quantization_config": None, "unsloth_version": "1"},
    ],
)
def test_fields_with_no_effect_are_accepted(config_of, fields):
    assert config_of("qwen2", **fields) == config_of("qwen2")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": None}, "lacks model_type"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be"),
        ({"num_key_value_heads": 3}, "64 heads do not divide"),
        ({"head_dim": 2**30, "rope_scaling": SCALING}, "over the limit"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        ({"rope_theta": 10**400}, "rope_theta must be"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"rope_scaling": "llama3"}, "rope_scaling must be an object"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks rope_scaling.factor"),
        ({"rope_scaling": SCALING | {"low_freq_factor": 9}}, "at least low_freq_factor"),
    ],
)
def test_malformed_fields_are_named(config_of, fields, message):
    with pytest.raises(rj.FileError, match=message):
        config_of(**fields)
