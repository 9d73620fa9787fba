import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import realizar_jax as rj
from tests.generation.references import reference_greedy
from tests.tiny_models import reference_logits

PROMPTS = [[5, 9], list(range(10, 60))]
generate = functools.partial(rj.generate, max_new_tokens=24, eos=())


def test_repetition_and_bias_match_transformers_on_tokens_in_the_cache_too(tiny):
    model, reference = tiny
    bias = {reference_greedy(reference, PROMPTS[0], 1)[0]: -np.inf, 20: 2.0}
    options = {"repetition_penalty": 1.7, "sequence_bias": {(token,): value for token, value in bias.items()}}
    expected = [reference_greedy(reference, prompt, 24, **options) for prompt in PROMPTS]
    sampler = rj.Sampler(0, repetition_penalty=1.7, logit_bias=bias)
    assert generate(model, PROMPTS, sampler=sampler).tokens.tolist() == expected
    # What was rolled back must not count.
    _, cache = rj.prefill(
        model,
        [prompt[:-1] + tokens for prompt, tokens in zip(PROMPTS, expected, strict=True)],
        rj.init_cache(model, 2, 256),
    )
    last = [prompt[-1:] for prompt in PROMPTS]
    assert generate(model, last, sampler=sampler, cache=cache.rollback(24)).tokens.tolist() == expected


def test_frequency_and_presence_count_generated_tokens(tiny):
    model, reference = tiny
    sampler, tokens = rj.Sampler(0, frequency_penalty=0.4, presence_penalty=-0.7), []
    for _ in range(24):
        logits = reference_logits(reference, [PROMPTS[1] + tokens])[0, -1]
        own_loop = rj.sample(logits.copy(), sampler, prompts=PROMPTS[1], generated=tokens + [-1] * (24 - len(tokens)))
        for token, count in Counter(tokens).items():
            logits[token] -= 0.4 * count - 0.7
        tokens.append(int(logits.argmax()))
        assert own_loop == tokens[-1]
    assert (
        generate(model, PROMPTS, sampler=sampler).tokens[1].tolist()
        == tokens
        != reference_greedy(reference, PROMPTS[1], 24)
    )


def add_up(logits, total, step):
    """Allows only the sum of the last prompt token, the tokens so far, the row and the count."""
    total += step.token
    return jnp.where(jnp.arange(96) == (total + step.row + step.length) % 96, logits, -jnp.inf), total


@pytest.mark.parametrize("options", [{}, {"slots": 2}, {"draft": "lookup"}], ids=str)
def test_a_processor_has_a_state_for_each_row(model, options):
    limits, sampler = [9, 1, 5, 1, 3], rj.Sampler(0, processor=rj.Processor(add_up, 0))
    out = generate(model, [[1, 7]] * 5, max_new_tokens=limits, sampler=sampler, **options)
    for row, limit in enumerate(limits):
        tokens = [7]
        for count in range(limit):
            tokens.append((sum(tokens) + row + count) % 96)
        assert (out.tokens[row, :limit].tolist(), out.state[row]) == (tokens[1:], sum(tokens[:-1]))


def test_a_processors_state_may_hold_a_key(model):
    def split(logits, key, step):
        return logits, jax.random.split(key)[0]

    key = jax.random.key(3)
    out = generate(model, PROMPTS, max_new_tokens=1, sampler=rj.Sampler(0, processor=rj.Processor(split, key)), slots=1)
    assert (out.state == jax.random.split(key)[0]).tolist() == [True, True]


def test_a_bias_can_be_traced_and_dense(model):
    def first_token(bias):
        return generate(
            model, PROMPTS, max_new_tokens=1, sampler=rj.Sampler(0, logit_bias=bias), key=jax.random.key(0)
        ).tokens

    assert jax.vmap(first_token)(99 * jnp.eye(96)[3:5]).tolist() == [[[3], [3]], [[4], [4]]]


def test_a_processor_that_misbehaves_is_named(model):
    with pytest.raises(rj.InputError, match="must give"):
        generate(model, PROMPTS, sampler=rj.Sampler(0, processor=rj.Processor(lambda logits, state, step: logits)))
    with pytest.raises(rj.NumericalError, match="rules out every token"):
        generate(model, PROMPTS, sampler=rj.Sampler(0, logit_bias=np.full(96, -np.inf)))
