"""`perplexity` and `compare` beside llama-perplexity, on its own files."""

import shutil

import pytest
import transformers

import realizar_jax as rj
from benchmarks import accuracy, llamacpp
from benchmarks.model_files import smollm2_gguf

pytestmark = pytest.mark.llamacpp

# What llama-perplexity prints for SmolLM2 on the first 8 chunks of 512 tokens of WikiText-2's test set:
# the perplexity, and against F32 the mean KL and the share of same top tokens.
LLAMACPP = {"Q8_0": (16.789, 0.0035, 0.964), "Q4_K_M": (17.595, 0.0500, 0.877), "Q4_0": (20.416, 0.2000, 0.763)}


def saved_logits(model, text, path, context, chunks):
    options = ("--file", text, "--ctx-size", context, "--chunks", chunks, "--kl-divergence-base", path)
    llamacpp.run(llamacpp.tool("llama-perplexity"), "--model", model, *options)
    return path


@pytest.fixture(scope="module")
def base(wikitext):
    return accuracy.saved_logits(wikitext, accuracy.CHUNK_TOKENS, smollm2_gguf("F32"))


def test_exact_precision_gives_llamacpps_float32_logits(base, wikitext):
    model, tokenizer = rj.load(smollm2_gguf("F32"), precision="exact"), rj.load_tokenizer(smollm2_gguf("F32"))
    result = rj.compare(base, model, wikitext.read_text(encoding="utf-8"), tokenizer=tokenizer)
    print(result)
    assert result.candidate_perplexity == pytest.approx(16.742, abs=0.01)
    assert result.mean_kl < 2e-5  # llama.cpp's cache is float16.
    assert result.top_agreement > 0.995


@pytest.mark.parametrize("weights", LLAMACPP)
def test_the_accuracy_table_is_reproduced(base, weights):
    """Both engines round activations to 8 bits, but not alike. That noise has a KL of about 0.002."""
    result = rj.compare(base, smollm2_gguf(weights))
    print(result)
    perplexity, kl, agreement = LLAMACPP[weights]
    assert result.candidate_perplexity == pytest.approx(perplexity, rel=0.01)
    assert result.mean_kl == pytest.approx(kl, rel=0.05, abs=0.0005)
    assert result.top_agreement == pytest.approx(agreement, abs=0.012)


def test_chunks_begin_with_bos_as_llamacpps_do(smollm2, wikitext, tmp_path):
    folder = shutil.copytree(smollm2, tmp_path / "with bos")
    transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    path = rj.convert(folder, tmp_path / "bos.gguf", weights="F32")
    saved, model = saved_logits(path, wikitext, tmp_path / "logits", 33, 3), rj.load(path, precision="exact")
    text, tokenizer = wikitext.read_text(encoding="utf-8"), rj.load_tokenizer(path)
    assert rj.compare(saved, model, text, tokenizer=tokenizer).mean_kl < 1e-4 < 0.01 < rj.compare(saved, model).mean_kl
