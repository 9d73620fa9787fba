"""Every family against transformers in float32."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import realizar_jax as rj
from tests.tiny_models import (
    SHAPE,
    VARIANTS,
    YARN,
    assert_matches_every_way,
    reference_logits,
    relative_error,
    save_tiny,
)

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 90))


def assert_matches(source, reference, tokens=TOKENS, **options):
    model = rj.load(source, precision="exact", **options)
    assert relative_error(rj.forward(model, tokens).logits, reference_logits(reference, tokens)) < 1e-4
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_prefill_chunks_and_single_tokens_match(tmp_path, variant):
    reference = save_tiny(tmp_path, variant)
    assert_matches_every_way(rj.load(tmp_path, precision="exact"), reference, TOKENS)


def test_every_family_has_a_variant():
    assert {model_type for model_type, _ in VARIANTS.values()} == {f.model_type for f in rj.families.registered()}


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
        ("phi", {"num_attention_heads": 4, "partial_rotary_factor": 0.5}),
        ("gemma2", {"query_pre_attn_scalar": 40, "layer_types": ["full_attention", "sliding_attention"]}),
        (
            "qwen3-moe",
            {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 7},
        ),
        ("qwen3-next", {"decoder_sparse_step": 2, "linear_value_head_dim": 24, "attention_bias": True}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.3}}),
    ],
)
def test_settings_that_gguf_cannot_express_match_and_survive_it(tmp_path, variant, settings):
    reference = save_tiny(tmp_path / "folder", variant, **settings)
    model = assert_matches(tmp_path / "folder", reference)
    assert rj.describe(rj.save(model, tmp_path / "model.gguf")).config == model.config


@pytest.mark.parametrize("variant", ["gpt2", "phi3-longrope", "gemma2", "qwen3.5-moe"])
def test_padding_changes_nothing(tmp_path, variant):
    """The short row stays within LongRoPE's original length, and the long one does not."""
    reference, mask = save_tiny(tmp_path, variant), np.ones(TOKENS.shape, bool)
    mask[0, :40] = mask[0, 50:55] = mask[0, 70:] = False
    logits = np.asarray(rj.forward(rj.load(tmp_path, precision="exact"), TOKENS, mask=mask).logits)
    for tokens, real, actual in zip(TOKENS, mask, logits, strict=True):
        assert relative_error(actual[real], reference_logits(reference, [tokens[real]])[0]) < 1e-4
    assert not logits[~mask].any()


@pytest.mark.parametrize(
    ("variant", "length"), [("phi3-longrope", 12), ("phi3-longrope", 40), ("qwen3.5", 12), ("gpt2", 12)]
)
def test_ragged_generation_matches_transformers(tmp_path, variant, length):
    reference, prompts = save_tiny(tmp_path, variant), [TOKENS[0, :length].tolist(), TOKENS[1, : length - 5].tolist()]
    generated = rj.generate(rj.load(tmp_path, precision="exact"), prompts, max_new_tokens=8, eos=())
    for prompt, tokens in zip(prompts, np.asarray(generated.tokens), strict=True):
        logits = reference_logits(reference, [[*prompt, *tokens]])[0]
        np.testing.assert_array_equal(tokens, logits[len(prompt) - 1 : -1].argmax(-1))


@pytest.mark.parametrize("variant", ["mixtral", "qwen3.5-moe"])
def test_stacked_experts_match(tmp_path, variant):
    reference = save_tiny(tmp_path, variant)
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize(
    ("variant", "wrapper", "prefix", "head", "other"),
    [
        ("gemma3", "gemma3", "language_model.model.", "", "vision_tower.vision_model.embeddings.weight"),
        ("qwen3.5", "qwen3_5", "model.language_model.", "", "mtp.fc.weight"),
        ("qwen3.5", "qwen3_5", "language_model.model.", "language_model.", "model.visual.pos_embed.weight"),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint_matches(tmp_path, variant, wrapper, prefix, head, other):
    reference = save_tiny(tmp_path, variant)
    tensors = {
        head + name if name.startswith("lm_head") else prefix + name.split("model.")[-1]: tensor.clone()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors | {other: torch.zeros(3)}, tmp_path / "model.safetensors")
    text_config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text_config}))
    model = assert_matches(tmp_path, reference)
    with pytest.raises(rj.FileError, match=f"more than the text model, such as '{other}'"):
        rj.save(model, tmp_path)


def test_real_gpt2_matches():
    folder = snapshot_download("openai-community/gpt2", allow_patterns=["*.json", "model.safetensors"])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokens = np.array([rj.load_tokenizer(folder).encode("The quick brown fox, having counted 1,024 sheep, went home.")])
    model = assert_matches(folder, reference, tokens)
    with pytest.raises(rj.InputError, match="position 1024 is outside the 1024"):
        rj.forward(model, np.zeros((1, 1025), int))


def test_a_user_can_register_a_family(tmp_path, monkeypatch):
    monkeypatch.setattr(rj.families, "_registered", dict(rj.families._registered))
    config = transformers.AutoConfig.for_model("starcoder2", **SHAPE, sliding_window=9)
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    reference.save_pretrained(tmp_path)
    with pytest.raises(rj.UnsupportedError, match="starcoder2"):
        rj.load(tmp_path)
    mistral, usual = rj.families.get("mistral"), rj.families.usual
    rj.families.register(
        replace(
            mistral,
            model_type="starcoder2",
            transformers_class="Starcoder2ForCausalLM",
            architecture="starcoder2",
            keys={**mistral.keys, "norm_epsilon": "norm_epsilon"},
            fixed={
                "layer_norm": True,
                "gated_mlp": False,
                "qkv_bias": True,
                "attention_out_bias": True,
                "mlp_bias": True,
            },
            safetensors=usual.modules(usual.LAYER, {"mlp.c_fc": "mlp.up", "mlp.c_proj": "mlp.down"})
            + usual.SAFETENSORS,
            gguf=usual.GGUF,
        )
    )
    assert_matches(rj.convert(tmp_path, tmp_path / "model.gguf"), reference)


def test_longrope_follows_given_positions(tmp_path):
    reference = save_tiny(tmp_path, "phi3-longrope")
    tokens, positions = np.arange(8)[None], np.arange(40, 48)[None]
    expected = reference(torch.as_tensor(tokens), position_ids=torch.as_tensor(positions)).logits.detach().numpy()
    actual = rj.forward(rj.load(tmp_path, precision="exact"), tokens, positions=positions).logits
    assert relative_error(actual, expected) < 1e-4
