from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

import realizar_jax as rj
from tests.tiny_models import reference_logits, relative_error

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 600))
HEADS_OF_16 = {"num_attention_heads": 4}


def in_chunks(model, tokens, cache, chunk):
    logits = []
    for start in range(0, tokens.shape[1], chunk):
        out = rj.forward(model, tokens[:, start : start + chunk], cache)
        logits, cache = [*logits, out.logits], out.cache
    return np.concatenate(logits, 1), cache


def filled(model, tokens, length=256, **options):
    return rj.forward(model, tokens, rj.init_cache(model, len(tokens), length, **options)).cache


def assert_continues(twins, cache, histories):
    model, reference = twins
    logits = rj.forward(model, [[7]] * len(histories), cache).logits
    for row, history in zip(logits, histories, strict=True):
        assert relative_error(row[0], reference_logits(reference, [[*history, 7]])[0, -1]) < 1e-4


@pytest.mark.parametrize(("kernels", "chunk"), [("auto", 1), ("auto", 300), ("reference", 50), ("reference", 600)])
def test_a_ring_matches_windowed_attention_after_wrapping_several_times(twins, kernels, chunk):
    model, reference = twins("llama", **HEADS_OF_16)
    age = np.arange(600)[:, None] - np.arange(600)
    mask = torch.tensor(np.where((age >= 0) & (age < 24), 0, -np.inf), dtype=torch.float32).expand(2, 1, 600, 600)
    expected = reference(torch.tensor(TOKENS), attention_mask=mask).logits.detach().numpy()
    logits, cache = in_chunks(model.with_options(kernels=kernels), TOKENS, rj.init_cache(model, 2, window=24), chunk)
    assert cache.layers[0].keys.shape[2] == 128
    assert relative_error(logits, expected) < 1e-4


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_sinks_stand_just_before_the_window_however_far_the_ring_has_gone(twins, kernels):
    """With one layer, that is a fresh pass over the sinks and the window."""
    model, reference = twins("llama", num_hidden_layers=1, **HEADS_OF_16)
    model = model.with_options(kernels=kernels)
    near, cache = in_chunks(model, TOKENS, rj.init_cache(model, 2, window=20, sinks=3), 200)
    far, _ = in_chunks(model, TOKENS, replace(cache, position=cache.position + 2_000_000_000), 200)
    for logits, end in (*((near, end) for end in (3, 23, 24, 70, 200, 600)), (far, 23), (far, 600)):
        seen = np.hstack([TOKENS[:, :3], TOKENS[:, max(3, end - 20) : end]])
        assert relative_error(logits[:, end - 1], reference_logits(reference, seen)[:, -1]) < 1e-4


def test_layers_with_a_window_allocate_only_that(twins):
    model, reference = twins("gemma2")
    logits, cache = in_chunks(model, TOKENS, rj.init_cache(model, 2, 4096), 200)
    assert [layer.keys.shape[2] for layer in cache.layers] == [128, 4096]
    assert relative_error(logits, reference_logits(reference, TOKENS)) < 1e-4


@pytest.mark.parametrize(("dtype", "bits", "error"), [("float16", 16, 2e-3), ("bfloat16", 16, 2e-2), ("int8", 9, 3e-2)])
def test_a_narrow_cache_loses_little(twins, dtype, bits, error):
    model, reference = twins("llama", **HEADS_OF_16)
    logits, cache = in_chunks(model, TOKENS[:, :60], rj.init_cache(model, 2, 64, dtype=dtype), 30)
    assert relative_error(logits, reference_logits(reference, TOKENS[:, :60])) < error
    assert 8 * sum(part.nbytes for part in cache.layers[0]) == bits * 2 * cache.layers[0].keys.size


def test_an_int8_cache_can_be_read_and_has_no_derivative(twins):
    model, reference = twins("llama", **HEADS_OF_16)
    cache = filled(model, TOKENS[:, :9], 9, dtype="int8")
    expected = reference(torch.tensor(TOKENS[:, :9])).past_key_values.layers[0].keys.detach().numpy()
    assert relative_error(cache.layers[0].dequantize().keys, expected) < 1 / 250
    with pytest.raises(rj.UnsupportedError, match="int8"):
        jax.grad(lambda x: rj.forward(model, embeddings=x, cache=cache.rollback(1)).logits.sum())(np.ones((2, 1, 64)))


def test_a_derivative_through_a_ring_and_through_many_blocks(twins):
    model, reference = twins("gemma2")
    x = torch.randn(1, 600, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    reference(inputs_embeds=x).logits[0, -1, 5].backward()
    gradient = jax.grad(lambda x: rj.forward(model, embeddings=x, cache=rj.init_cache(model, 1, 600)).logits[0, -1, 5])
    assert relative_error(gradient(x.detach().numpy()), x.grad.numpy()) < 1e-3


@pytest.mark.parametrize("variant", ["gemma2", "qwen3.5"])
def test_fork_select_grow_and_join(twins, variant):
    model, _ = twins(variant)
    short, long = filled(model, TOKENS[:, :9], 9), filled(model, TOKENS[:1, :200])
    joined = rj.Cache.join([short.select([False, True]).fork(2), long, short.select(-2)])
    assert_continues(twins(variant), joined, [TOKENS[1, :9], TOKENS[1, :9], TOKENS[0, :200], TOKENS[0, :9]])
    assert joined.length == short.grown(256).length == 256


def test_rolling_back_within_a_rings_slack(twins):
    model, _ = twins("gemma2")
    cache = filled(model, TOKENS[:, :200])
    assert cache.earliest.tolist() == [81, 81]
    assert_continues(twins("gemma2"), cache.rollback([100, 0]).rollback([19, 3]), [TOKENS[0, :81], TOKENS[1, :197]])
    with pytest.raises(rj.InputError, match="from 100 to 81, not to 80"):
        cache.rollback(100).rollback(20)
    logits = jax.jit(lambda cache, count: rj.forward(model, [[7]] * 2, cache.rollback(count)).logits)(
        cache, np.array([120, 1])
    )
    assert np.isnan(logits).mean((1, 2)).tolist() == [1, 0]


def test_recurrent_state_goes_back_only_to_a_snapshot(twins):
    model, _ = twins("qwen3.5")
    cache = filled(model, TOKENS[:, :9])
    snapshot = cache.snapshot()
    later = jax.jit(rj.forward, donate_argnames="cache")(model, TOKENS[:, 9:18], cache).cache
    assert_continues(twins("qwen3.5"), later.rollback(snapshot), TOKENS[:, :9])
    with pytest.raises(rj.InputError, match="only to a snapshot"):
        later.rollback(1)
    with pytest.raises(rj.InputError, match="other tokens"):
        later.select([1, 0]).rollback(snapshot)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, cache: cache.select([2]), "has 2 rows"),
        (lambda model, cache: cache.select([]), "at least one"),
        (lambda model, cache: cache.fork(0), "count"),
        (lambda model, cache: cache.rollback(10), "not to -1"),
        (lambda model, cache: cache.rollback(-1), "not to 10"),
        (lambda model, cache: cache.rollback([1, 2, 3]), "each of 2 rows"),
        (lambda model, cache: cache.rollback(cache.fork(2).snapshot()), "another cache"),
        (lambda model, cache: rj.Cache.join([cache, rj.init_cache(model, 1, 9, dtype="int8")]), "alike in dtype"),
        (lambda model, cache: rj.Cache.join([]), "one or more"),
        (lambda model, cache: rj.init_cache(model, 1, 9, sinks=4), "window="),
        (lambda model, cache: rj.init_cache(model, 1, window=0), "window"),
        (lambda model, cache: rj.init_cache(model, 1), "length"),
    ],
)
def test_mistakes_are_refused(twins, call, message):
    model, _ = twins("gemma2")
    with pytest.raises(rj.InputError, match=message):
        call(model, filled(model, TOKENS[:, :9]))


def test_a_ring_that_went_back_holds_the_ids_that_it_reads_next(twins):
    model, _ = twins("llama", **HEADS_OF_16)
    cache = filled(model, TOKENS[:, :250], None, window=100, sinks=4).rollback(250)
    assert (cache.tokens == -1).all()
    np.testing.assert_array_equal(
        rj.forward(model, TOKENS[:, 250:500], cache).cache.tokens[:, :250], TOKENS[:, 250:500]
    )
