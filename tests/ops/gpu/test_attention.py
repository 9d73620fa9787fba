"""Attention through XLA and cuDNN, against the definition. With no card, JAX's own attention stands in for cuDNN's."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from realizar_jax.ops import Options
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.gpu import attention as gpu_attention
from tests.ops.calls import assert_close_with_the_same_nans, attention

FLOAT16 = 2**-9
"""Queries and softmax weights are rounded once each, and the exponential magnifies the first."""


@pytest.fixture
def flash_calls(monkeypatch):
    calls, real, on_a_card = [], jax.nn.dot_product_attention, gpu_attention.largest_cudnn_head() > 0

    def counted(*arrays, implementation, **options):
        calls.append(implementation)
        if on_a_card:
            return real(*arrays, implementation=implementation, **options)
        bias = jnp.where(options.pop("mask"), 0.0, -32768.0)  # cuDNN adds its mask, which hides no NaN.
        return real(*(array.astype("float32") for array in arrays), bias=bias, **options).astype("float16")

    monkeypatch.setattr(jax.nn, "dot_product_attention", counted)
    monkeypatch.setattr(gpu_attention, "largest_cudnn_head", lambda: 128)
    return calls


def assert_attends(call, tolerance=FLOAT16):
    actual, expected = jax.jit(lambda call: gpu_attention.attend(call))(call), jax.jit(attend_unfused)(call)
    assert_close_with_the_same_nans(actual, expected, tolerance)


@pytest.mark.parametrize(
    ("held", "tokens", "size", "length", "made"),
    [
        ([70, 0, 75], 20, 64, 80, {"norm": True}),
        ([0], 17, 128, 17, {"pairs": 0}),
        ([3, 600], 131, 80, 1001, {"pairs": 16}),
        ([200, 0], 64, 64, 512, {"window": 9}),
    ],
)
def test_a_prompt_goes_through_flash_attention(flash_calls, held, tokens, size, length, made):
    assert_attends(attention(held, tokens, 6, 2, size, length, dtype="float16", **made))
    assert flash_calls == ["cudnn"]


def test_flash_attention_in_a_ring_and_with_a_row_of_padding(flash_calls):
    call = attention([128] * 3, 20, 2, 1, 64, 128, dtype="float16")
    slots = np.int32([np.arange(20) + 1020, np.arange(20), np.full(20, -1)])
    assert_attends(replace(call, slots=slots, ring=True, window=100))
    assert flash_calls == ["cudnn"]


@pytest.mark.parametrize(
    ("size", "dtype", "change", "tolerance"),
    [
        (256, "float16", {}, FLOAT16),
        (36, "float16", {}, FLOAT16),
        (64, "float16", {"cap": 3.0}, FLOAT16),
        (64, "float16", {"options": Options("exact")}, 1e-6),
        (64, "float32", {}, 1e-6),
    ],
)
def test_what_is_beyond_flash_attention(flash_calls, size, dtype, change, tolerance):
    assert_attends(replace(attention([7], 20, 2, 1, size, 32, dtype=dtype), **change), tolerance)
    assert not flash_calls


@pytest.mark.parametrize(("tokens", "held"), [(1, 0), (1, 15), (1, 16), (3, 14), (1, 63), (1, 64), (3, 150), (1, 159)])
def test_few_tokens_reach_all_that_is_filled(monkeypatch, tokens, held):
    """They take in the first 16 slots, the first 64, or blocks of 64."""
    monkeypatch.setattr(gpu_attention, "_SHORTEST_REACH", 16)
    monkeypatch.setattr(gpu_attention, "_VALUES_AT_ONCE", 64 * 2 * 2 * 64)
    assert_attends(attention([held, 0], tokens, 6, 2, 64, 160, dtype="float16", norm=True))
