from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from realizar_jax.ops import cpu
from tests.ops.calls import on_kernels, recurrence
from tests.ops.test_delta import assert_follows_the_rule, paddings


@pytest.mark.parametrize(("tokens", "steepest"), [(1, 1), (40, 300)])
def test_follows_the_rule(each_isa, tokens, steepest):
    call = recurrence(paddings(tokens), 2, 6, 128, 128, steepest=steepest)
    assert_follows_the_rule(on_kernels(cpu.recur, call), call)


@pytest.mark.parametrize(("key_size", "value_size", "taps"), [(16, 48, 2), (80, 32, 5)])
@settings(max_examples=5)
@given(
    real=arrays(bool, st.tuples(st.integers(1, 3), st.integers(1, 9))),
    key_heads=st.integers(1, 3),
    group=st.integers(1, 3),
)
def test_awkward_shapes(key_size, value_size, taps, real, key_heads, group):
    call = recurrence(real, key_heads, group * key_heads, key_size, value_size, taps=taps)
    assert_follows_the_rule(on_kernels(cpu.recur, call), call)


@pytest.mark.optimised
def test_a_token_gives_the_same_bits_alone_and_in_a_prompt():
    call = recurrence(paddings(7), 1, 2, 128, 128)
    (together, *ends), cache = on_kernels(cpu.recur, call), (call.recent, call.state)
    for token in range(7):
        one = {name: getattr(call, name)[:, token : token + 1] for name in ("qkv", "gate", "alpha", "beta", "real")}
        alone, *cache = jax.jit(cpu.recur)(replace(call, recent=cache[0], state=cache[1], **one))
        np.testing.assert_array_equal(alone[:, 0], together[:, token])
    jax.tree.map(np.testing.assert_array_equal, cache, ends)


def test_the_cache_is_updated_in_place_only_if_donated():
    call = recurrence([[True]], 1, 2, 128, 128)
    on_device = jax.tree.map(jax.numpy.array, call)
    jax.block_until_ready(on_kernels(cpu.recur, on_device))
    jax.tree.map(np.testing.assert_array_equal, on_device, call)

    step = jax.jit(lambda cache: cpu.recur(replace(call, recent=cache[0], state=cache[1])), donate_argnums=0)
    memory = step.lower((call.recent, call.state)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == call.recent.nbytes + call.state.nbytes
    assert memory.temp_size_in_bytes < call.recent.nbytes


def test_other_sizes_are_left_to_the_definition():
    call = recurrence([[True]], 1, 1, 16, 24)
    assert cpu.delta_kernel(call.kind) is None
    assert_follows_the_rule(jax.jit(cpu.recur)(call), call)
