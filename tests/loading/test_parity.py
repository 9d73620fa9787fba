"""Loaded models against transformers in float32."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import realizar_jax as rj
from tests.tiny_models import (
    gguf_contents,
    packed_gguf,
    reference_logits,
    relative_error,
    save_tiny,
    tiny_model,
    write_gguf,
)

TOKENS = np.random.default_rng(0).integers(0, 96, (1, 128))


def assert_matches(source, reference, tokens=TOKENS, *, stepwise=False):
    model, expected = rj.load(source, precision="exact"), reference_logits(reference, tokens)
    assert relative_error(rj.forward(model, tokens).logits, expected) < 1e-4
    if stepwise:
        cache = rj.init_cache(model, *tokens.shape)
        for position in range(tokens.shape[1]):
            out = rj.forward(model, tokens[:, position : position + 1], cache)
            assert relative_error(out.logits[:, 0], expected[:, position]) < 1e-4
            cache = out.cache
    return model


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def values(weight):
    return np.asarray(weight).astype(np.float32)


@pytest.mark.parametrize("variant", ["llama", "llama-tied", "llama-biased", "llama3", "qwen2", "qwen3"])
def test_tiny_models_match_from_both_formats(tmp_path, variant):
    reference = save_tiny(tmp_path, variant)
    metadata, tensors = gguf_contents(reference)
    path = write_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.eos_token_id": 2}, tensors)
    from_folder, from_gguf = (assert_matches(source, reference) for source in (tmp_path, path))
    if variant != "llama3":  # whose divisors GGUF rounds to float32
        assert from_folder.config == from_gguf.config


def test_smollm2_matches(smollm2):
    text = "The quick brown fox, having counted 1,024 sheep, jumped over the lazy dog and went home."
    tokens = np.array([transformers.AutoTokenizer.from_pretrained(smollm2).encode(text)])
    assert_matches(smollm2, pretrained(smollm2), tokens, stepwise=True)


def test_shards_of_mixed_types_match(tmp_path):
    reference = tiny_model("llama")
    reference.model.layers[0].bfloat16()
    reference.model.layers[1].half()
    reference.save_pretrained(tmp_path, max_shard_size="40KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    save_file({"tok_embeddings.weight": torch.zeros(2)}, tmp_path / "consolidated.safetensors")
    assert len(shards) > 2
    assert_matches(tmp_path, reference.float())
    assert rj.describe(shards[1]).files == tuple(shards)


@pytest.mark.parametrize(("stored", "tied"), [("same head", True), ("other head", False), ("only head", True)])
def test_a_tied_checkpoint_with_a_head_loads_as_in_transformers(tmp_path, stored, tied):
    save_tiny(tmp_path, "llama-tied")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if stored == "other head":
        tensors["lm_head.weight"][-1] *= -1
    if stored == "only head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert assert_matches(tmp_path, pretrained(tmp_path)).config.tied_embeddings == tied


def test_bfloat16_gguf_equals_float32(tmp_path):
    reference = tiny_model("llama").requires_grad_(False)
    for weight in reference.parameters():
        weight.copy_(weight.bfloat16())
    metadata, tensors = gguf_contents(reference)
    mixed = dict.fromkeys(list(tensors)[::2], "BF16")
    plain = rj.load(write_gguf(tmp_path / "f32.gguf", metadata, tensors)).weights
    for name, options in {"bf16": {"matrix_type": "BF16"}, "mixed": {"types": mixed}}.items():
        model = assert_matches(write_gguf(tmp_path / f"{name}.gguf", metadata, tensors, **options), reference)
        for weight, loaded in model.weights.items():
            np.testing.assert_array_equal(values(loaded), values(plain[weight]))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q5_0", "Q4_0"])
def test_packed_gguf_matches_its_dequantised_weights(tmp_path, kind):
    path, reference = packed_gguf(tmp_path / "m.gguf", kind)
    model = assert_matches(path, reference)
    keys = reference.model.layers[1].self_attn.k_proj.weight.numpy()
    np.testing.assert_array_equal(values(model.weights["layers.1.attention.k"]), keys)


def test_a_model_outlives_changes_to_its_file(tmp_path):
    reference = save_tiny(tmp_path, "llama")
    model = rj.load(tmp_path, precision="exact")
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert relative_error(rj.forward(model, TOKENS).logits, reference_logits(reference, TOKENS)) < 1e-4
