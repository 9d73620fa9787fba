"""The norms and activations that the projection kernel takes in, and weights that round differently."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from realizar_jax.ops import cpu
from realizar_jax.ops.projection import project_unfused
from tests.ops.calls import normal, on_kernels, projection, relative_error


def with_layer_norm(call):
    """Far from zero on average, where a variance taken in one pass would lose its digits."""
    return replace(call, x=call.x + 10, norm_bias=normal(np.random.default_rng(2), call.x.shape[-1]))


def assert_agrees(call):
    for actual, expected in zip(on_kernels(cpu.project, call), jax.jit(project_unfused)(call), strict=True):
        assert relative_error(actual, expected) < 4e-6


@pytest.mark.parametrize(("activation", "matrices"), [("gelu", 1), ("gelu_tanh", 2)])
def test_layer_norm_and_gelu(each_isa, activation, matrices):
    call = projection(["F32"] * matrices, [45] * matrices, 96, (2, 9), norm=True, bias=True, residual=True)
    assert_agrees(replace(with_layer_norm(call), activation=activation))


@pytest.mark.parametrize(
    ("activation", "share"),
    [
        ("silu", lambda x: 1 / (1 + math.exp(-x))),
        ("gelu", lambda x: math.erfc(-x / math.sqrt(2)) / 2),
        ("gelu_tanh", lambda x: (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_activations_are_accurate_at_every_size(activation, share):
    sizes = np.geomspace(1e-20, 600, 2048, dtype=np.float32)
    inputs = np.concatenate([sizes, -sizes, np.linspace(-8, 8, 2048, dtype=np.float32)])
    call = projection(["F32"], [len(inputs)], 32, (1, 1))
    (actual,) = on_kernels(cpu.project, replace(call, x=0 * call.x, biases=(inputs,), activation=activation))
    np.testing.assert_allclose(actual[0, 0] / inputs, list(map(share, inputs.tolist())), rtol=5e-6, atol=1e-12)


def test_each_rounding_takes_one_call_with_the_norm_inside():
    call = projection(["Q8_0", "F32", "Q4_0", "F16"], [64, 4, 40, 4], 64, (1, 1), norm=True, bias=True)
    program = jax.jit(cpu.project).lower(call).as_text()
    assert program.count("custom_call @realizar_") == 2
    assert "rsqrt" not in program
    assert_agrees(call)


def test_a_gate_may_round_differently_from_what_it_multiplies():
    assert_agrees(projection(["Q8_0", "F32"], [40, 40], 64, (1, 1), bias=True, gated=True, residual=True))
