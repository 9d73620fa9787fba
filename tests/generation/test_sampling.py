import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import realizar_jax as rj

DRAWS, VOCAB = 4000, 300
KEY = jax.random.key(0)


def draws(logits, **settings):
    """How often each token is drawn. Short rows are padded with tokens that are ruled out."""
    row = np.pad(np.float32(logits), (0, VOCAB - len(logits)), constant_values=-np.inf)
    return np.bincount(rj.sample(np.tile(row, (DRAWS, 1)), rj.Sampler(**settings), KEY), minlength=VOCAB)


def reference_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_k": 7},
        {"temperature": 3.0, "top_k": 128},
        {"temperature": 3.0, "top_k": 129},
        {"top_k": 10_000},
        {"top_p": 0.9},
        {"temperature": 9.0, "top_p": 0.05},
        {"top_k": 20, "top_p": 0.7},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"temperature": 2.0, "top_k": 200, "top_p": 0.6, "min_p": 0.25},
        {"typical_p": 0.3},
        {"temperature": 2.0, "top_k": 200, "top_p": 0.8, "min_p": 0.1, "typical_p": 0.6},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(settings):
    logits = np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)
    counts, expected = draws(logits, **settings), DRAWS * reference_probabilities(logits, **settings)
    assert not counts[expected == 0].any()
    assert counts[expected > 12].all()
    common = expected >= 5
    pooled = [np.append(x[common], x[~common].sum()) for x in (counts, expected)]
    statistic = ((pooled[0] - pooled[1]) ** 2 / np.maximum(pooled[1], 1)).sum()
    assert scipy.stats.chi2.sf(statistic, common.sum()) > 1e-3


@pytest.mark.parametrize(
    ("probabilities", "settings", "kept"),
    [
        ([0.09] * 4 + [0.19] + [0.09] * 5, {"top_k": 1, "top_p": 0.8}, [4]),
        ([0.19] + [0.09] * 9, {"top_k": 0}, list(range(10))),
        ([0.5, 0.3, 0.15, 0.05], {"min_p": 0.4}, [0, 1]),
        ([0.5, 0.3, 0.15, 0.05], {"temperature": 0.5, "top_p": 0.6}, [0]),
        ([0.25] * 4, {"top_p": 0.4}, [0, 1]),
        ([0.25] * 4, {"top_p": 0.4, "typical_p": 0.99}, [0, 1]),
        ([0.4, 0.3, 0.2, 0.1], {"typical_p": 1e-60}, [1]),
        ([0.4, 0.3, 0.2, 0.1], {"logit_bias": {0: -np.inf, 3: 2}, "top_k": 2}, [1, 3]),
        ([0.4, 0.25, 0.25, 0.1], {"top_k": 2}, [0, 1, 2]),
        ([0.3, 0.5, 0.2], {"top_p": 1e-60}, [1]),
        ([0.3, 0.5, 0.2], {"temperature": 1e-42}, [1]),
        ([0.3, 0.5, 0.2], {"temperature": 3e38}, [0, 1, 2]),
    ],
)
def test_filters_keep_exactly_these_tokens(probabilities, settings, kept):
    assert np.flatnonzero(draws(np.log(probabilities), **settings)).tolist() == kept


@given(seed=st.integers(0, 2**31), spread=st.sampled_from([1, 1000]))
def test_greedy_takes_the_first_largest(seed, spread):
    logits = np.random.default_rng(seed).normal(0, spread, (2, 151_936)).round().astype(np.float32)
    np.testing.assert_array_equal(rj.sample(logits), logits.argmax(-1))
    np.testing.assert_array_equal(rj.sample(logits, rj.Sampler(temperature=0)), logits.argmax(-1))


@pytest.mark.parametrize("sampler", [None, rj.Sampler(top_k=5, top_p=0.5)])
def test_a_row_with_no_answer_is_never_given_one(sampler):
    logits = np.random.default_rng(0).normal(size=(5, 50_000)).astype(np.float32)
    logits[0, 0], logits[1, -1], logits[2, 77], logits[3] = np.nan, np.nan, np.inf, -np.inf
    tokens = jax.jit(rj.sample)(logits, sampler, KEY)
    assert tokens[:4].tolist() == [-1] * 4
    assert tokens[4] in np.argsort(logits[4])[-5:]
    with pytest.raises(rj.NumericalError):
        rj.sample(logits, sampler, KEY)


def test_each_row_has_its_own_settings_and_key():
    logits = np.random.default_rng(0).normal(size=(4, VOCAB)).astype(np.float32)
    settings = np.array([0, 1, 2, 1.0]), np.array([0, 200, 3, 0]), np.array([1, 1, 1, 0.2])
    keys = jax.random.split(KEY, 4)
    alone = [int(rj.sample(logits[row], rj.Sampler(*(x[row] for x in settings)), keys[row])) for row in range(4)]
    assert alone[0] == logits[0].argmax()
    for key in (keys, jax.random.key_data(keys), list(keys)):
        assert rj.sample(logits, rj.Sampler(*settings), key).tolist() == alone
    assert jax.vmap(rj.sample)(logits, rj.Sampler(*settings).for_rows(4), keys).tolist() == alone


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("temperature", value) for value in (-1, np.nan, np.inf, "hot", None, [[1.0]], [1, -1], jnp.array(-1.0))),
        *(("top_k", value) for value in (-1, 1.5, True, 2**31, 2**70)),
        *(("top_p", value) for value in (0, 1.1)),
        ("min_p", 2),
        ("typical_p", 0),
        ("repetition_penalty", 0),
        ("frequency_penalty", np.inf),
        ("presence_penalty", np.nan),
        *(("logit_bias", value) for value in ({"a": 1}, {-1: 1}, {1: np.nan}, {1: np.inf}, {1: "a"}, 3)),
        ("processor", print),
    ],
)
def test_bad_settings_are_refused_by_name(field, value):
    with pytest.raises(rj.InputError, match=field):
        rj.Sampler(**{field: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((2, 3)), rj.Sampler()), "needs a key"),
        ((np.zeros((2, 3)), rj.Sampler(), 42), "jax.random.key"),
        ((np.zeros((2, 3)), rj.Sampler(), jax.random.split(KEY, 3)), "key has 3 values for 2 rows"),
        ((np.zeros((2, 3)), rj.Sampler(top_k=[1, 2, 3]), KEY), "3 values for 2 rows"),
        ((np.zeros((2, 3)), 0.7, KEY), "must be a Sampler"),
        ((np.zeros((2, 3)), rj.Sampler(0, logit_bias={3: 1})), "outside the vocabulary of 3"),
        ((np.zeros((2, 3)), rj.Sampler(0, logit_bias=[1, 2])), "2 numbers for a vocabulary of 3"),
        ((np.zeros((2, 3)), rj.Sampler(0, presence_penalty=1)), "needs the earlier tokens"),
        ((np.zeros((2, 1, 3)),), "shape"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(rj.InputError, match=message):
        rj.sample(*arguments)


def test_a_bad_traced_value_gives_no_token():
    def token(temperature, top_p):
        return rj.sample(np.float32([0, 9]), rj.Sampler(temperature, top_p=top_p), KEY)

    assert jax.vmap(token)(np.float32([0, -1, np.nan, 1]), np.float32([1, 1, 1, 0])).tolist() == [1, -1, -1, -1]
