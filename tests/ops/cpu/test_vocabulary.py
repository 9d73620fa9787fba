import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realizar_jax.ops.options import EXACT_REFERENCE, Options
from realizar_jax.ops.vocabulary import BLOCK, mass_ahead, weigh

both = pytest.mark.parametrize("options", [Options(), EXACT_REFERENCE], ids=["kernel", "definition"])
sizes = st.sampled_from([1, 15, 128, 277])


def assert_weighs_as_numpy(logits, temperature, options):
    found = jax.jit(weigh, static_argnums=1)(logits, options, temperature)
    shifted = logits - logits.max(-1, keepdims=True)
    weights = np.exp((shifted if temperature is None else shifted / temperature[:, None]).astype(np.float64))
    np.testing.assert_array_equal(found[:3], [logits.argmax(-1), logits.max(-1), logits.min(-1)])
    np.testing.assert_allclose(found.total, weights.sum(-1), rtol=1e-6)
    if temperature is not None:
        np.testing.assert_allclose(found.weights, weights, rtol=1e-6, atol=2e-38)


@both
@settings(max_examples=20, deadline=None)
@given(vocab=sizes, seed=st.integers(0, 99))
def test_weights_with_ties_and_banned_tokens(options, vocab, seed):
    random = np.random.default_rng(seed)
    logits = random.integers(-40, 9, (3, vocab)).astype(np.float32) / 3
    logits[:, 1:][random.random((3, vocab - 1)) < 0.2] = -np.inf
    assert_weighs_as_numpy(logits, np.float32([1 / 16, 1, 8]), options)  # These divide exactly.


@both
def test_a_long_tail_of_tiny_weights_still_counts(options):
    logits = np.full((1, 151_936), -22, np.float32)
    logits[0, 3] = 0
    assert_weighs_as_numpy(logits, None, options)


@both
def test_a_row_with_no_finite_largest_has_no_best(options):
    logits = np.zeros((6, 277), np.float32)
    logits[0, 5], logits[1, -1], logits[2, 130], logits[3], logits[4] = np.nan, np.nan, np.inf, -np.inf, np.nan
    assert jax.jit(weigh, static_argnums=1)(logits, options).best.tolist() == [-1] * 5 + [0]


@both
@settings(max_examples=20, deadline=None)
@given(vocab=sizes, seed=st.integers(0, 99))
def test_the_mass_ahead_is_that_before_a_token_in_a_stable_sort(options, vocab, seed):
    random = np.random.default_rng(seed)
    weights, tokens = random.integers(0, 9, (3, vocab)).astype(np.float32), random.integers(0, vocab, 3, np.int32)
    found = masses(weights, tokens, weights[range(3), tokens], options)
    for row, token, blocks in zip(weights, tokens, found, strict=True):
        order = np.argsort(-row, stable=True)
        before = order[: order.tolist().index(token)]
        np.testing.assert_array_equal(blocks, np.bincount(before // BLOCK, row[before], -(-vocab // BLOCK)))


masses = jax.jit(jax.vmap(mass_ahead, (0, 0, 0, None)), static_argnums=3)
