import functools
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

import realizar_jax as rj
from realizar_jax.generation import drafts
from tests.generation.references import assert_greedy, assert_same
from tests.tiny_models import reference_logits

pytestmark = pytest.mark.slow

PROMPTS = [[5, 9], [3, 4, 5, 6] * 9, list(range(10, 50))]
KEYS = jax.random.split(jax.random.key(0), 3)
generate = functools.partial(rj.generate, max_new_tokens=[60, 150, 33], eos=())


def blurred(model):
    """A draft that is right about half of the time."""
    head = np.asarray(model.output_head)
    noise = np.random.default_rng(0).normal(0, 0.3 * head.std(), head.shape)
    return model.with_weights({"embedding" if model.head is None else "head": head + noise})


@pytest.mark.parametrize(("variant", "kind"), [("llama", "lookup"), ("gemma2", "model"), ("qwen3.5", "model")])
def test_greedy_output_is_transformers(twins, variant, kind):
    model, reference = twins(variant)
    out = generate(model, PROMPTS, draft=blurred(model) if kind == "model" else kind, slots=2)
    assert_greedy(out, reference, PROMPTS)
    assert 0 < out.stats.accepted_tokens < out.stats.guessed_tokens


@pytest.mark.optimised
def test_draws_ends_and_the_cache_are_those_without_a_draft(model):
    sampler = rj.Sampler(0.7, top_p=0.9, repetition_penalty=1.1)
    run = functools.partial(generate, sampler=sampler, key=KEYS, eos=[[1, 2], [], [3]], top_logprobs=2)
    cache = rj.init_cache(model, 3, window=30, sinks=2)
    expected = run(model, PROMPTS, cache=cache)
    out = jax.jit(lambda model, draft: run(model, PROMPTS, cache=cache, draft=draft))(model, blurred(model))
    assert_same(out, expected)
    np.testing.assert_array_equal(out.cache.tokens, expected.cache.tokens)
    next_logits = (rj.forward(model, each.last_tokens, each.cache).logits for each in (out, expected))
    np.testing.assert_allclose(*next_logits, atol=1e-4)


@pytest.mark.parametrize("kind", ["lookup", "model"])
def test_sampled_output_keeps_the_models_distribution(twins, kind):
    model, reference = twins("llama", vocab_size=4)
    prompt = [first for pair in itertools.product(range(4), repeat=2) for first in pair]
    options = {"max_new_tokens": 3, "sampler": rj.Sampler(1.5), "key": KEYS[0], "samples": 3000, "slots": 3000}
    out = generate(model, [prompt], draft=blurred(model) if kind == "model" else kind, **options)
    assert 300 < out.stats.accepted_tokens < out.stats.guessed_tokens
    endings = np.array(list(itertools.product(range(4), repeat=3)))
    steps = scipy.special.softmax(
        reference_logits(reference, [prompt + list(each) for each in endings])[:, -4:-1] / 1.5, -1
    )
    expected = np.take_along_axis(steps, endings[..., None], -1).prod((1, 2), dtype=np.float64)
    counts = np.bincount(np.asarray(out.tokens) @ [16, 4, 1], minlength=64)
    assert scipy.stats.chisquare(counts, 3000 * expected / expected.sum()).pvalue > 1e-3


def test_a_perfect_draft_is_always_right_and_a_useless_one_is_soon_left_alone(twins, model):
    run = functools.partial(generate, model, PROMPTS[:1], max_new_tokens=240)
    perfect, useless = run(draft=model).stats, run(draft=twins("llama", seed=1)[0]).stats
    assert perfect.guessed_tokens == perfect.accepted_tokens > 200
    assert useless.guessed_tokens < 24


def test_lookup_copies_a_passage(smollm2, tokenizer):
    passage = "The quick brown fox jumps over the lazy dog, and then it runs into the deep green forest to sleep. "
    done = rj.complete(rj.load(smollm2), tokenizer, passage * 2 + "The", max_new_tokens=22, draft="lookup")
    assert "The" + done.text.rstrip() == passage.rstrip()
    assert done.stats.accepted_tokens >= 17


def test_lookup_goes_on_past_a_replaced_token(model):
    past, replaced = list(range(10, 40)), [*range(10, 20), 77]
    cache = rj.forward(model, np.int32([past + replaced[:-1]]), rj.init_cache(model, 1, 64)).cache
    rows = SimpleNamespace(token=np.int32(replaced[-1:]))
    guesses, _ = drafts.guess(drafts.Draft(None), None, cache, rows, None, np.int32([7]))
    assert guesses.tolist() == [list(range(21, 28))]


def test_a_draft_of_another_vocabulary_is_refused(twins, model):
    with pytest.raises(rj.InputError, match="vocabulary of 96"):
        generate(model, PROMPTS, draft=twins("llama", vocab_size=2000)[0])


def test_with_64_bit_types_enabled(tiny):
    model, reference = tiny
    options = {"max_new_tokens": 12, "draft": model, "sampler": rj.Sampler(0), "slots": 1}
    with jax.enable_x64(True):
        out = generate(model, PROMPTS[1:], **options)
    assert_greedy(out, reference, PROMPTS[1:])
    assert out.stats.accepted_tokens == out.stats.guessed_tokens > 0
