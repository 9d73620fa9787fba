from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realizar_jax.ops import cpu
from realizar_jax.ops.projection import project_unfused
from tests.ops.calls import on_kernels, relative_error, routed

reference = jax.jit(project_unfused)


def assert_agrees(call):
    assert relative_error(on_kernels(cpu.project, call)[0], reference(call)[0]) < 2e-6


def chosen_by(counts):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))[None]


@pytest.mark.parametrize("name", ["Q8_0", "BF16"])
def test_experts_with_every_number_of_tokens(each_isa, name):
    counts = [*range(27), 0, 535]
    call = routed([name], len(counts), 64, 96, chosen_by(counts))
    assert_agrees(replace(call, real=np.ones_like(call.real)))


@pytest.mark.parametrize("shape", [(1, 2), (3, 20)])
def test_what_is_fused_around_the_product(shape):
    choice = np.random.default_rng(0).integers(5, size=shape)
    assert_agrees(routed(["F32", "F32"], 5, 96, 64, choice, norm=True, bias=True, residual=True))


@settings(max_examples=5)
@given(experts=st.integers(1, 9), choice=st.lists(st.integers(-1, 9), min_size=1, max_size=30))
def test_any_choices(experts, choice):
    assert_agrees(routed(["Q8_0"], experts, 32, 32, [choice]))


def test_a_choice_out_of_range_is_clipped():
    call = routed(["Q8_0"], 3, 32, 32, [[-(2**31), -1, 3, 2**31 - 1] * 2])
    clipped = replace(call, choice=call.choice.clip(0, 2))
    np.testing.assert_array_equal(on_kernels(cpu.project, call), on_kernels(cpu.project, clipped))


@pytest.mark.parametrize("name", ["Q8_0", "BF16"])
@pytest.mark.optimised
def test_a_token_gives_the_same_bits_alone_and_among_others(name):
    call = routed([name], 5, 32, 2304, chosen_by([1, 4, 7, 13, 30]))
    call = replace(call, real=np.ones_like(call.real))
    (together,), alone = on_kernels(cpu.project, call), jax.jit(cpu.project)
    for token in range(call.real.size):
        one = {field: getattr(call, field)[:, token : token + 1] for field in ("x", "real", "choice")}
        np.testing.assert_array_equal(alone(replace(call, **one))[0][0, 0], together[0, token])


def test_only_padding():
    call = routed(["Q8_0"], 3, 32, 32, np.ones((1, 8)))
    assert not on_kernels(cpu.project, replace(call, real=np.zeros((1, 8), bool)))[0].any()


def test_experts_that_share_a_panel_are_left_to_the_definition():
    call = routed(["Q8_0"], 3, 40, 32, [[2, 0, 1]])
    assert cpu.matmul_kernel(call.weights[0], call.options) is None
    assert relative_error(jax.jit(cpu.project)(call)[0], reference(call)[0]) < 2e-6
