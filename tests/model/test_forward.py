import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import realizar_jax as rj
from tests.ops.calls import relative_error

TOKENS = np.random.default_rng(0).integers(0, 512, (2, 9))


@pytest.fixture(scope="module", params=["auto", "reference"])
def model(request):
    return rj.random_model("tiny", precision="exact", kernels=request.param)


@settings(max_examples=8)
@given(mask=st.lists(st.booleans(), min_size=14, max_size=14).filter(lambda mask: sum(mask) >= 3))
def test_padding_anywhere_changes_nothing(model, mask):
    mask = np.array([mask, [True] * 14]) & (np.cumsum([mask, [True] * 14], 1) <= [[3], [9]])
    padded = np.full(mask.shape, -7)
    padded[0, mask[0]], padded[1, mask[1]] = TOKENS[0, :3], TOKENS[1]
    alone, alone_scores = rj.forward(model, TOKENS[:1, :3]).logits[0], rj.score(model, TOKENS[:1, :3])[0]

    out = rj.forward(model, padded, rj.init_cache(model, 2, 9), mask=mask)
    assert relative_error(out.logits[0, mask[0]], alone) < 1e-5
    assert not out.logits[~mask].any()
    assert out.cache.position.tolist() == [3, 9]
    assert relative_error(rj.forward(model, padded, mask=mask, logits="last").logits[0], alone[-1:]) < 1e-5
    scores = np.asarray(rj.score(model, padded, mask=mask)[0])
    assert np.flatnonzero(scores).tolist() == (np.flatnonzero(mask[0])[1:] - 1).tolist()
    assert relative_error(scores[scores != 0], alone_scores) < 1e-5


def test_chunks_through_a_cache_equal_one_pass_and_leave_the_old_cache_valid(model):
    whole = rj.forward(model, TOKENS).logits
    first = rj.forward(model, TOKENS[:, :5], rj.init_cache(model, 2, 9), logits="none")
    assert first.logits is None
    for _ in range(2):
        assert relative_error(rj.forward(model, TOKENS[:, 5:], first.cache).logits, whole[:, 5:]) < 1e-5


def test_scores_are_log_probabilities_of_the_next_token(model):
    tokens = np.random.default_rng(1).integers(0, 512, (2, 150))
    logprobs = jax.nn.log_softmax(rj.forward(model, tokens).logits[:, :-1])
    assert relative_error(rj.score(model, tokens), np.take_along_axis(logprobs, tokens[:, 1:, None], -1)[..., 0]) < 1e-6
    assert rj.score(model, [[3]]).shape == (1, 0)


def test_forward_can_be_rebuilt_from_blocks(model):
    cache, mask = rj.init_cache(model, 2, 9), jnp.ones(TOKENS.shape, bool)
    context = rj.blocks.context(model, mask, cache)
    x = rj.blocks.embed(model, TOKENS)
    for layer, cached in zip(model.layers, cache.layers, strict=True):
        x, _ = rj.blocks.layer(layer, x, cached, context)
    assert relative_error(rj.blocks.head(model, x, mask), rj.forward(model, TOKENS).logits) < 1e-5


def test_embeddings_stand_in_for_tokens_and_only_relative_positions_matter(model):
    expected, positions = rj.forward(model, TOKENS).logits, np.tile(np.arange(9), (2, 1))
    embeddings = np.asarray(model.embedding)[TOKENS]
    assert relative_error(rj.forward(model, embeddings=embeddings, positions=positions + 50).logits, expected) < 1e-4
    assert relative_error(rj.forward(model, embeddings=embeddings, positions=positions * 3).logits, expected) > 1e-2


def test_a_donated_cache_is_updated_in_place():
    @functools.partial(jax.jit, donate_argnames="cache")
    def step(model, tokens, cache):
        out = rj.forward(model, tokens, cache, logits="last")
        return out.logits[:, 0].argmax(-1), out.cache

    model = rj.random_model("tiny", device="cpu")
    if model.kernels()["attention"] == "reference":
        pytest.skip("there are no kernels for this processor")
    cache = rj.init_cache(model, 1, 2048)
    memory = step.lower(model, TOKENS[:1, :1], cache).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 4 * cache.layers[0].keys.nbytes
    assert memory.temp_size_in_bytes < cache.layers[0].keys.nbytes / 4


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_under_jit_a_bad_id_or_a_full_cache_gives_nan_in_its_own_row(model, precision):
    model = model.with_options(precision=precision)

    @jax.jit
    def run(model, tokens, cache, mask=None):
        out = rj.forward(model, tokens, cache, mask=mask, logits="last")
        return jnp.isnan(out.logits[:, 0]).mean(-1), out.cache

    for bad in (-1, 512):
        assert run(model, np.array([[1, bad, 2], [1, 2, 3]]), rj.init_cache(model, 2, 3))[0].tolist() == [1, 0]
    nan, cache = run(model, TOKENS[:, :4], rj.init_cache(model, 2, 3), np.arange(4) < [[4], [2]])
    assert nan.tolist() == [1, 0]
    assert run(model, TOKENS[:, :1], cache)[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tokens": [[1, 512]]}, "token id 512 is outside the vocabulary of 512"),
        ({"tokens": [[-1]]}, "token id -1"),
        ({"tokens": [[2**32 + 1]]}, "token id 4294967297"),
        ({"tokens": [[]]}, "empty"),
        ({"tokens": [1, 2]}, r"shape \[batch, tokens\]"),
        ({"tokens": [[1.5]]}, "integers"),
        ({"tokens": [[1], [1, 2]]}, "differ in length"),
        ({"tokens": [[1, 2]], "mask": [[True]]}, "mask has shape"),
        ({"tokens": [[1, 2]], "mask": [[0, -np.inf]]}, "mask must be"),
        ({"tokens": [[1, 2]], "positions": [[1]]}, "positions has shape"),
        ({"tokens": [[1]], "logits": "first"}, "logits must be"),
        ({"embeddings": np.zeros((1, 2, 3))}, "embeddings must have shape"),
        ({"embeddings": np.full((1, 2, 256), np.nan)}, "not finite"),
        ({}, "either tokens or embeddings"),
    ],
)
def test_bad_input_is_refused_by_cause(model, arguments, cause):
    with pytest.raises(rj.RealizarError, match=cause):
        rj.forward(model, **arguments)


def test_a_cache_that_does_not_suit_is_refused(model):
    with pytest.raises(rj.RealizarError, match="9 tokens do not fit in a cache of 8"):
        rj.forward(model, TOKENS, rj.init_cache(model, 2, 8))
    with pytest.raises(rj.RealizarError, match="3 rows and the input has 2"):
        rj.forward(model, TOKENS, rj.init_cache(model, 3, 9))
    cache = rj.init_cache(model, 2, 9)
    with pytest.raises(rj.RealizarError, match="another model"):
        rj.forward(model, TOKENS, replace(cache, layers=cache.layers[:1]))
    with pytest.raises(rj.RealizarError, match="length must be a static integer from 1"):
        rj.init_cache(model, 1, 0)
    with pytest.raises(rj.RealizarError, match="int4"):
        rj.init_cache(model, 1, 1, dtype="int4")


def test_ids_of_a_narrow_type(model):
    narrow = np.uint8([[1, 200, 255]])
    np.testing.assert_array_equal(rj.score(model, narrow), rj.score(model, narrow.astype(np.int32)))


def test_a_cache_wound_back_too_far_is_refused_or_gives_nan(model):
    cache = rj.init_cache(model, 2, 16)
    cache = replace(cache, position=np.int32([-4, 0]))
    with pytest.raises(rj.RealizarError, match="position cannot be -4"):
        rj.forward(model, TOKENS, cache)
    assert np.isnan(jax.jit(rj.forward)(model, TOKENS, cache).logits[:, -1]).mean(-1).tolist() == [1, 0]


@pytest.mark.parametrize("weights", ["BF16", "F16", "Q8_0"])
def test_a_loop_never_widens_the_whole_embedding(weights):
    model = rj.random_model("tiny", weights=weights, device="cpu")

    def sum_rows(model, token):
        return jax.lax.fori_loop(0, 9, lambda i, total: total + rj.blocks.embed(model, token + i).sum(), jnp.float32(0))

    memory = jax.jit(sum_rows).lower(model, TOKENS[:1, :1]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < model.embedding.nbytes / 4
