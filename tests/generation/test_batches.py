"""Many rows: their own limits, slots, samples, and no effect on one another."""

import functools

import jax
import numpy as np
import pytest
import torch

import realizar_jax as rj
from tests.generation.references import assert_greedy, assert_same, reference_greedy, reference_logprobs
from tests.tiny_models import reference_logits

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(3, 96, length).tolist() for length in (2, 40, 9, 1, 150, 5, 12)]
LIMITS = [12, 20, 1, 7, 16, 1, 9]
KEYS = jax.random.split(jax.random.key(0), 7)
generate = functools.partial(rj.generate, eos=())


@pytest.mark.parametrize("variant", ["gpt2", "phi", "phi3-longrope", "gemma2", "mixtral", "qwen3-next"])
def test_greedy_rows_in_slots_are_what_transformers_gives_each_alone(twins, variant):
    model, reference = twins(variant)
    out = generate(model, PROMPTS, max_new_tokens=LIMITS, slots=3)
    assert out.lengths.tolist() == LIMITS
    with pytest.raises(rj.InputError, match="give it slots=7"):
        generate(model, out.last_tokens, max_new_tokens=1, cache=out.cache)
    assert_greedy(out, reference, PROMPTS)


@pytest.mark.optimised
def test_a_rows_draws_penalties_and_end_are_its_own(model):
    settings = {
        "temperature": np.linspace(0, 2, 7),
        "repetition_penalty": np.linspace(3, 1, 7),
        "frequency_penalty": np.linspace(0, 1, 7),
    }
    biases, ends = [{row: 3.0} for row in range(7)], [[row, 95 - row] for row in range(7)]
    together = functools.partial(
        rj.generate,
        model,
        PROMPTS,
        max_new_tokens=LIMITS,
        sampler=rj.Sampler(**settings, logit_bias=biases),
        key=KEYS,
        eos=ends,
    )
    out = together()
    assert_same(together(slots=2), out)
    assert rj.Finish.END_TOKEN in out.finish
    for row, prompt in enumerate(PROMPTS):
        sampler = rj.Sampler(**{name: values[row] for name, values in settings.items()}, logit_bias=biases[row])
        alone = rj.generate(model, [prompt], max_new_tokens=LIMITS[row], sampler=sampler, key=KEYS[row], eos=ends[row])
        np.testing.assert_array_equal(alone.tokens[0], out.tokens[row, : LIMITS[row]])
        np.testing.assert_allclose(alone.logprobs[0], out.logprobs[row, : LIMITS[row]], atol=1e-5)


def test_samples_read_their_prompt_once(model):
    sampled = functools.partial(generate, max_new_tokens=6, sampler=rj.Sampler(2), key=KEYS[0])
    expected = sampled(model, [prompt for prompt in PROMPTS[:2] for _ in range(3)])
    out = sampled(model, PROMPTS[:2], samples=3)
    assert len({*map(tuple, out.tokens.tolist())}) == 6
    assert (out.stats.prompt_tokens, out.cache.position.tolist()) == (42, [7] * 3 + [45] * 3)
    for found in (
        out,
        sampled(model, PROMPTS[:2], samples=3, slots=2),
        jax.jit(lambda model: sampled(model, PROMPTS[:2], samples=3))(model),
    ):
        assert_same(found, expected)


def test_top_alternatives(tiny):
    model, reference = tiny
    out = generate(model, PROMPTS[:2], max_new_tokens=[2, 5], sampler=rj.Sampler(2), key=KEYS[0], top_logprobs=3)
    logits = reference_logits(reference, [PROMPTS[1] + out.tokens[1].tolist()])[0, 39:-1]
    expected = torch.tensor(logits).log_softmax(-1).topk(3)
    np.testing.assert_array_equal(out.top_tokens[1], expected.indices)
    np.testing.assert_allclose(out.top_logprobs[1], expected.values, atol=1e-4)
    assert (out.top_tokens[0, 2:] == -1).all()


@pytest.mark.parametrize("prompts", [[], np.zeros((0, 4), int)])
def test_an_empty_batch_gives_an_empty_result(model, prompts):
    def run(model):
        return generate(model, prompts, max_new_tokens=5, sampler=rj.Sampler(), key=KEYS[0])

    for out in (run(model), jax.jit(run)(model)):
        assert (out.tokens.shape, out.logprobs.shape, out.lengths.shape, out.finish.shape) == (
            (0, 5),
            (0, 5),
            (0,),
            (0,),
        )
    assert run(model).stats.prefill_rate == run(model).stats.decode_rate == 0


def test_slots_are_refused_where_they_cannot_work(model):
    with pytest.raises(rj.InputError, match="slots= needs the host"):
        jax.jit(lambda model: generate(model, PROMPTS, max_new_tokens=2, slots=2))(model)
    with pytest.raises(rj.InputError, match="all its 7 rows at once"):
        generate(model, PROMPTS, max_new_tokens=2, slots=2, cache=rj.init_cache(model, 7, 256))


def test_a_row_begun_with_longropes_short_divisors_ends_at_the_original_length(twins):
    model, reference = twins("phi3-longrope")
    first = generate(model, PROMPTS[:1], max_new_tokens=10)
    more = generate(model, first.last_tokens, max_new_tokens=50, cache=first.cache)
    assert more.finish.tolist() == [rj.Finish.CONTEXT_FULL]
    assert first.tokens[0].tolist() + more.tokens[0, :21].tolist() == reference_greedy(reference, PROMPTS[0], 31)


@pytest.mark.parametrize("variant", ["llama", "phi3-longrope", "qwen3.5"])
def test_scoring_continuations_of_one_prompt(twins, variant):
    model, reference = twins(variant)
    prompt, endings = PROMPTS[2], [PROMPTS[index] for index in (0, 1, 3, 6)]
    scores = rj.score_continuations(model, prompt, endings)
    for found, ending in zip(scores, endings, strict=True):
        np.testing.assert_allclose(found[: len(ending)], reference_logprobs(reference, prompt, ending), atol=1e-4)
        assert not found[len(ending) :].any()


def test_scoring_after_one_token_and_with_no_continuations(tiny):
    model, reference = tiny
    np.testing.assert_allclose(
        rj.score_continuations(model, [5], [[6]])[0], reference_logprobs(reference, [5], [6]), atol=1e-4
    )
    assert rj.score_continuations(model, [5], []).shape == (0, 0)
    with pytest.raises(rj.InputError, match="continuation 1 is empty"):
        rj.score_continuations(model, [5], [[6], []])


def test_one_long_prompt_among_short_ones_is_read_apart(twins):
    model, reference = twins("llama", max_position_embeddings=1024)
    prompts = [[5, 9], [7], PROMPTS[4] * 2, *PROMPTS[:4], PROMPTS[5]]
    out = generate(model, prompts, max_new_tokens=3)
    assert_greedy(out, reference, prompts)
    assert out.cache.position.tolist() == [len(prompt) + 2 for prompt in prompts]


def test_longrope_counts_the_tokens_that_are_read(twins):
    model, reference = twins("phi3-longrope")
    out = generate(model, PROMPTS[6:], max_new_tokens=21)
    assert (out.tokens[0].tolist(), out.finish[0]) == (reference_greedy(reference, PROMPTS[6], 21), rj.Finish.LENGTH)
    with pytest.raises(rj.InputError, match="same limit"):
        generate(model, PROMPTS[6:], max_new_tokens=[21, 22], samples=2)
