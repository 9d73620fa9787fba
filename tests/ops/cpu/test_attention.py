from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realizar_jax.ops import cpu
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.storage import to_bytes
from tests.ops.calls import attention, normal, on_kernels, relative_error

reference = jax.jit(attend_unfused)


def assert_agrees(call):
    """A new key may round to the next 16-bit value, since the two sides fuse their products differently."""
    tolerance = {"float32": 2e-6, "int8": 2e-6, "float16": 5e-5, "bfloat16": 4e-4}[call.keys.dtype.name]
    actual, expected = (list(map(np.float32, side)) for side in (on_kernels(cpu.attend, call), reference(call)))
    assert np.isfinite(actual[0]).all()
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
        assert relative_error(np.nan_to_num(ours), np.nan_to_num(theirs)) < tolerance


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize(
    ("size", "dtype", "norm"), [(80, "float32", True), (64, "float16", False), (128, "bfloat16", True)]
)
def test_agrees_with_the_reference(each_isa, tokens, size, dtype, norm):
    assert_agrees(attention([70, 0, 64], tokens, 6, 2, size, 231, dtype=dtype, norm=norm))


@settings(max_examples=20)
@given(
    held=st.lists(st.integers(0, 130), min_size=1, max_size=3),
    tokens=st.sampled_from([1, 2, 7, 65]),
    group=st.sampled_from([1, 3, 7, 8]),
    kv_heads=st.integers(1, 3),
    spare=st.integers(1, 70),
)
def test_awkward_shapes_and_tokens_past_the_end(held, tokens, group, kv_heads, spare):
    assert_agrees(attention(held, tokens, group * kv_heads, kv_heads, 16, max(held) + spare))


@pytest.mark.parametrize("tokens", [1, 150])
def test_window_cap_scale_and_partial_rotation(each_isa, tokens):
    call = attention([200, 0, 64], tokens, 4, 2, 96, 360, dtype="float16", pairs=12, window=70)
    assert_agrees(replace(call, scale=0.3, cap=5.0))


@pytest.mark.parametrize(("size", "pairs"), [(80, 16), (256, 32), (16, 7), (16, 1), (16, 0)])
def test_any_number_of_pairs_turns(size, pairs):
    assert_agrees(attention([70], 9, 2, 1, size, 80, norm=True, pairs=pairs))


@pytest.mark.parametrize("window", [1, 5, 64, 65])
@settings(max_examples=4)
@given(held=st.lists(st.integers(0, 200), min_size=2, max_size=2))
def test_nothing_before_the_window_is_read(window, held):
    assert_agrees(attention(held, 70, 3, 1, 16, 260, window=window))


def test_nothing_between_two_windows_is_read():
    call = attention([30], 3, 1, 1, 16, 160, window=5)
    seen = np.isin(np.arange(160), [*range(26, 30), *range(46, 50), *range(146, 150)])[:, None]
    cache = np.where(seen, normal(np.random.default_rng(1), 1, 1, 160, 16), np.nan)
    assert_agrees(replace(call, keys=cache, values=cache, slots=np.int32([[150, 30, 50]])))


@pytest.mark.parametrize("cap", [0.5, 1e6])
def test_the_cap_is_accurate_far_from_zero_and_near_it(cap):
    assert_agrees(replace(attention([100], 3, 2, 1, 16, 128), cap=cap))


def test_scores_far_apart():
    call = attention([100], 3, 2, 1, 16, 128)
    assert_agrees(replace(call, q=call.q * 300))


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.optimised
def test_a_token_gives_the_same_bits_alone_and_in_a_prompt(window):
    call = attention([5], 100, 6, 2, 64, 128, dtype="float16", window=window)
    together, keys, values = on_kernels(cpu.attend, call)
    token = np.flatnonzero(call.slots[0] == 66)
    one = {name: getattr(call, name)[:, token] for name in ("q", "k", "v", "slots", "cos", "sin")}
    alone, _, _ = on_kernels(cpu.attend, replace(call, keys=keys, values=values, **one))
    np.testing.assert_array_equal(alone, together[:, token])


@pytest.mark.parametrize(("window", "ring"), [(None, False), (300, False), (300, True)])
@pytest.mark.optimised
def test_sharing_a_long_cache_among_threads_changes_no_bit(window, ring):
    """A few tokens make a task of each segment. A prompt does not."""
    call = attention([760, 3, 255], 70, 6, 1, 32, 448 if ring else 900, dtype="float16")
    call = replace(call.with_cache(tuple(map(np.nan_to_num, call.cache))), window=window, ring=ring)
    together, keys, values = on_kernels(cpu.attend, call)
    assert_agrees(call)
    for tokens in (slice(40, 41), slice(60, 63)):
        few = {name: getattr(call, name)[:, tokens] for name in ("q", "k", "v", "slots", "cos", "sin")}
        alone, _, _ = on_kernels(cpu.attend, replace(call, keys=keys, values=values, **few))
        np.testing.assert_array_equal(alone, together[:, tokens])


def test_the_cache_passed_in_is_left_alone():
    call = attention([5], 4, 2, 1, 16, 16)
    before = np.array(call.keys)
    jax.block_until_ready(on_kernels(cpu.attend, call))
    np.testing.assert_array_equal(call.keys, before)


@pytest.mark.parametrize(("size", "tokens"), [(80, 1), (128, 40)])
def test_a_cache_of_bytes(each_isa, size, tokens):
    call = attention([70, 0], tokens, 4, 2, size, 120, pairs=0)
    (keys, key_scales), (values, value_scales) = to_bytes(call.keys), to_bytes(call.values)
    assert_agrees(call.with_cache((keys, values, key_scales, value_scales)))


@settings(max_examples=6)
@given(held=st.lists(st.integers(0, 2000), min_size=2, max_size=2), tokens=st.sampled_from([1, 59]))
def test_a_ring_with_more_sinks_than_a_block(held, tokens):
    call, rng = attention(held, tokens, 2, 1, 16, 256), np.random.default_rng(1)
    ring = replace(call, ring=True, window=70, sinks=66, sink_cos=call.sin, sink_sin=call.cos)
    assert_agrees(ring.with_cache(tuple(normal(rng, *call.keys.shape) for _ in range(2))).checked())


@pytest.mark.parametrize(("tokens", "window"), [(1, None), (40, None), (40, 600)])
def test_a_cache_of_more_blocks_than_the_definition_takes_at_once(tokens, window):
    assert_agrees(attention([2200, 1500], tokens, 2, 1, 16, 2300, window=window))
