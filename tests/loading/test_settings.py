import json

import numpy as np
import pytest
import transformers

import realizar_jax as rj
from realizar_jax.loading.from_safetensors import read_folder
from realizar_jax.model.rope import Linear, frequencies
from tests.tiny_models import LLAMA3_ROPE, YARN

SIZES = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 8, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 64}
SCALING = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
UNSIZED = {key: value for key, value in LLAMA3_ROPE.items() if key != "original_max_position_embeddings"}


@pytest.fixture
def config_of(tmp_path):
    def read(model_type="llama", overrides=None, **fields):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **SIZES, **fields}))
        return read_folder(tmp_path, overrides)[0]

    return read


@pytest.mark.parametrize("family", rj.families.registered(), ids=lambda family: family.model_type)
def test_omitted_keys_take_the_defaults_of_transformers(tmp_path, config_of, family):
    sizes = {"vocab_size": 60_000, "num_hidden_layers": 30, "hidden_size": 512}
    sizes |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    config = config_of(family.model_type, **sizes)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert len(json.loads((tmp_path / "config.json").read_text())) > 15
    assert read_folder(tmp_path)[0] == config


def test_null_key_value_heads_mean_one_for_each_head(config_of):
    assert config_of("qwen2", num_key_value_heads=None).kv_heads == 64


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
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_scaling": {"type": "yarn", "factor": 4}},
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": YARN | {"attn_factor": 0.87}},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8, "mscale": 1.5, "mscale_all_dim": 0.5}},
    ],
)
def test_rope_frequencies_match_in_every_layout(tmp_path, config_of, fields):
    config = config_of(head_dim=64, **fields)
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    expected, scaling = rotary(transformers.AutoConfig.from_pretrained(tmp_path)), config.rope_scaling or Linear(1)
    actual = frequencies(config.rope_base, 32, scaling.divisors(config.rope_base, 32))
    np.testing.assert_allclose(actual, expected.inv_freq.numpy(), rtol=1e-5)
    assert scaling.magnitude == pytest.approx(expected.attention_scaling)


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
        ({"model_type": "mamba"}, "'mamba'.*'llama', 'mistral'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 2}}, "alpha"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 5}}}, "rope_local_base_freq"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "phi", "qk_layernorm": True}, "qk_layernorm"),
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
        ({"intermediate_size": None}, "lacks intermediate_size"),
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


@pytest.mark.parametrize("layout", [{"rope_theta": 5, "rope_scaling": SCALING}, {"rope_parameters": LLAMA3_ROPE}])
def test_an_override_wins_in_either_spelling(config_of, layout):
    assert config_of(overrides={"rope_theta": 77}, **layout) == config_of(rope_theta=77, rope_scaling=SCALING)
    assert config_of(overrides={"rope_parameters": YARN}, **layout) == config_of(rope_parameters=YARN)
    assert config_of(overrides={"rope_scaling": None}, **layout).rope_scaling is None
    assert config_of(overrides={"rope_parameters": {"rope_type": "default"}}, **layout).rope_scaling is None


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("mistral", {"sliding_windows": 4}, "did you mean 'sliding_window'"),
        ("llama", {"context_length": 4}, "did you mean 'max_position_embeddings'"),
        ("qwen2", {"sliding_window": 4}, "did you mean 'use_sliding_window'"),
        ("mixtral", {"norm_topk_prob": False}, "'norm_topk_prob' has no effect"),
        ("mistral", {"sliding_windows": None}, "did you mean 'sliding_window'"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4}, "give no layer a window"),
        ("gemma3_text", {"text_config": {"sliding_window": 4}}, "out of 'text_config'"),
        ("llama", ["rope_theta"], "must map keys"),
    ],
)
def test_an_override_with_no_effect_is_refused(config_of, model_type, overrides, message):
    with pytest.raises(rj.InputError, match=message):
        config_of(model_type, overrides)


def test_window_overrides_outdate_the_listed_kinds_of_layer(config_of):
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    assert config_of("qwen2", window, layer_types=["full_attention"] * 2) == config_of("qwen2", **window)


def test_overrides_may_hold_numpy_numbers(config_of):
    assert config_of("mistral", {"sliding_window": np.int64(4)}).window == 4


def test_tying_a_model_with_its_own_head_is_refused(edited_folder, edited_gguf):
    for source in (edited_gguf(), edited_folder()):
        with pytest.raises(rj.RealizarError, match=r"output\.weight|head of its own"):
            rj.load(source, overrides={"tie_word_embeddings": True})


@pytest.mark.parametrize(
    "metadata", [{"llama.expert_shared_feed_forward_length": 0}, {"llama.tensor_data_layout": "Meta AI original pth"}]
)
def test_gguf_keys_with_no_effect_are_accepted(edited_gguf, metadata):
    assert rj.load(edited_gguf(metadata)).config == rj.load(edited_gguf()).config


def test_an_override_of_none_removes_an_unknown_gguf_key(edited_gguf):
    expected, path = rj.load(edited_gguf()).config, edited_gguf({"llama.novelty": 3})
    with pytest.raises(rj.UnsupportedError, match="novelty"):
        rj.load(path)
    assert rj.load(path, overrides={"llama.novelty": None}).config == expected
