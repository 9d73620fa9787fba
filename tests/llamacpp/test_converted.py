"""Files from llama.cpp's converter, against transformers on the checkpoints that they came from."""

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import realizar_jax as rj
from benchmarks import llamacpp
from benchmarks.accuracy import by_decode, by_prefill
from benchmarks.model_files import smollm2_gguf
from tests.tiny_models import reference_logits, relative_error, save_tiny

pytestmark = pytest.mark.llamacpp


def test_smollm2_matches_transformers(smollm2):
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    prompt = transformers.AutoTokenizer.from_pretrained(smollm2).encode("The history of the printing press begins")
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False).numpy()
    expected = reference_logits(reference, tokens)

    model = rj.load(smollm2_gguf("F32"), precision="exact")
    assert relative_error(by_prefill(model, tokens), expected) < 1e-4
    assert relative_error(by_decode(model, tokens), expected) < 1e-4
    generated = rj.generate(model, [prompt], max_new_tokens=64, eos=())
    np.testing.assert_array_equal(generated.tokens, tokens[:, len(prompt) :])


@pytest.mark.parametrize(
    ("variant", "overrides"),
    [("llama", {}), ("llama3", {"attention_bias": True, "mlp_bias": True}), ("qwen2", {}), ("qwen3", {})],
    ids=["llama", "llama3-biased", "qwen2", "qwen3"],
)
def test_small_random_models_match_transformers(variant, overrides, tmp_path):
    folder = tmp_path / "checkpoint"
    reference = save_tiny(folder, variant, **overrides)
    # The converter insists on a tokenizer, and takes any SentencePiece model.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a few letters"]), model_prefix=folder / "tokenizer", model_type="char"
    )
    tokens = np.random.default_rng(0).integers(reference.config.vocab_size, size=(2, 70))
    expected = reference_logits(reference, tokens)

    model = rj.load(llamacpp.convert(folder, tmp_path / "model.gguf"), precision="exact")
    assert relative_error(by_prefill(model, tokens), expected) < 1e-4
    assert relative_error(by_decode(model, tokens), expected) < 1e-4


def test_the_files_tokenizer_gives_the_ids_of_tokenizer_json(smollm2, wikitext):
    text = wikitext.read_text(encoding="utf-8")
    expected = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids
    assert rj.load_tokenizer(smollm2_gguf("Q4_K_M")).encode(text) == expected
