import jax
import numpy as np
import pytest
import tokenizers
import torch

import realizar_jax as rj
from realizar_jax.study import perplexities
from tests.tiny_models import reference_logits

IDS = np.random.default_rng(0).integers(2, 96, 100)


def expected_losses(reference, rows):
    """transformers' loss on each token that follows a position in the second half."""
    half = rows.shape[1] // 2
    logits = torch.tensor(reference_logits(reference, rows)[:, half:-1]).double().mT
    return torch.nn.functional.cross_entropy(logits, torch.tensor(rows[:, half + 1 :]), reduction="none").numpy()


def test_second_halves_of_whole_chunks_are_scored(twins):
    model, reference = twins("llama")
    result, losses = rj.perplexity(model, IDS, context=32), expected_losses(reference, IDS[:96].reshape(3, 32))
    assert result.losses == pytest.approx(losses, abs=1e-4)
    assert float(result) == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    spread = np.sqrt(((losses**2).mean() - losses.mean() ** 2) / (losses.size - 1))
    assert result.standard_error == pytest.approx(result.value * spread, rel=1e-4)
    frame = result.to_frame()
    assert frame["perplexity"].tolist() == pytest.approx(np.exp(losses.mean(1)), rel=1e-5)
    assert frame["running"][1] == pytest.approx(rj.perplexity(model, IDS, context=32, chunks=2).value)
    assert rj.perplexity(model, [IDS.tolist()], context=32, chunks=9).value == result.value
    assert "exact precision" in result._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma2", "phi3-longrope"])
def test_a_long_odd_context_is_read_in_pieces(twins, variant, monkeypatch):
    monkeypatch.setattr(perplexities, "TOKENS_AT_ONCE", 12)
    model, reference = twins(variant)
    losses = expected_losses(reference, IDS[:98].reshape(2, 49))
    assert rj.perplexity(model, IDS, context=49).losses == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize(("template", "bos"), [("<s> $A", 1), ("$A <s>", None), ("$A", None)])
def test_bos_begins_each_chunk_if_it_begins_a_text(twins, template, bos):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<s>": 1} | {str(n): n for n in range(2, 96)}))
    backend.pre_tokenizer, backend.decoder = (
        tokenizers.pre_tokenizers.WhitespaceSplit(),
        tokenizers.decoders.ByteLevel(),
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=[("<s>", 1)])
    rows = (IDS if bos is None else np.insert(IDS, 0, bos))[:96].reshape(3, 32).copy()
    if bos is not None:
        rows[:, 0] = bos
    model, reference = twins("llama")
    result = rj.perplexity(model, " ".join(map(str, IDS)), context=32, tokenizer=rj.Tokenizer(backend))
    assert result.losses == pytest.approx(expected_losses(reference, rows), abs=1e-4)
    assert result.to_dict()["bos"] == bos


@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [
        (IDS, {}, "100 tokens do not fill one chunk of 512"),
        (IDS, {"context": 2}, "context must be"),
        (IDS, {"context": 32, "chunks": 0}, "chunks must be"),
        (IDS + 50, {"context": 32}, "outside the vocabulary"),
        (IDS.reshape(2, 50), {"context": 32}, "one list of ids"),
        (IDS / 1, {"context": 32}, "integer ids"),
        ([], {}, "no tokens"),
        ("text", {}, "needs a tokenizer"),
    ],
)
def test_bad_input_is_named(twins, tokens, options, cause):
    with pytest.raises(rj.InputError, match=cause):
        rj.perplexity(twins("llama")[0], tokens, **options)


def test_nan_and_jit_are_refused(twins):
    model, _ = twins("llama")
    with pytest.raises(rj.NumericalError):
        rj.perplexity(model.with_weights({"final_norm": np.full(64, np.nan)}), IDS, context=32)
    with pytest.raises(rj.InputError, match="need the host"):
        jax.jit(lambda model: rj.perplexity(model, IDS, context=32))(model)


@pytest.mark.slow
def test_smollm2_on_wikitext(smollm2, shared_data):
    text = (shared_data / "text" / "wikitext-2-test-head.txt").read_text(encoding="utf-8")
    result = rj.perplexity(rj.load(smollm2, precision="exact"), text, chunks=8, tokenizer=rj.load_tokenizer(smollm2))
    print(result)
    assert result.value == pytest.approx(16.742, abs=0.01)
