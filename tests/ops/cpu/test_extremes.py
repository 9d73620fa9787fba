"""Zeros, outliers, infinities and NaN go where they go in the definitions, and no further."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from realizar_jax.ops import cpu
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.delta import recur_in_chunks
from realizar_jax.ops.projection import project_unfused
from realizar_jax.ops.storage import to_bytes
from tests.ops.calls import attention, on_kernels, projection, recurrence, relative_error

pytestmark = pytest.mark.slow


def with_extremes(x):
    """Each of five rows has one kind at its first token, and the sixth row has none."""
    x = np.array(x)
    x[0, 0] = 0
    for row, value in enumerate((3e4, np.inf, -np.inf, np.nan), 1):
        x[row, 0].flat[0] = value
    return x


def assert_alike(actual, expected, tolerance=2e-5):
    """One of the two may have an infinity where the other has NaN."""
    for row, (ours, theirs) in enumerate(zip(np.float32(actual), np.float32(expected), strict=True)):
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(np.isfinite(ours), finite, f"row {row}")
        assert relative_error(ours[finite], theirs[finite]) < tolerance, f"row {row}"


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize(("name", "activation"), [("Q8_0", "gelu"), ("Q5_0", "silu"), ("F16", "gelu_tanh")])
def test_projection(name, activation, norm):
    call = projection([name] * 2, [32, 32], 64, (6, 3), norm=norm, bias=True, gated=True)
    call = replace(call, x=with_extremes(call.x), real=np.ones((6, 3), bool), activation=activation)
    assert_alike(on_kernels(cpu.project, call)[0], jax.jit(project_unfused)(call)[0])


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("field", ["q", "k", "v"])
def test_attention(field, dtype):
    call = attention([70] * 6, 1, 4, 2, 16, 71, dtype=dtype.replace("int8", "float32"), pairs=0)
    if dtype == "int8":
        (keys, key_scales), (values, value_scales) = to_bytes(call.keys), to_bytes(call.values)
        call = call.with_cache((keys, values, key_scales, value_scales))
    call = replace(call, slots=np.full((6, 1), 70, np.int32), **{field: with_extremes(getattr(call, field))})
    assert_alike(on_kernels(cpu.attend, call)[0], jax.jit(attend_unfused)(call)[0])


@pytest.mark.parametrize("field", ["qkv", "gate", "alpha", "beta"])
def test_recurrence(field):
    call = recurrence(np.ones((6, 1)), 1, 2, 16, 16)
    call = replace(call, **{field: with_extremes(getattr(call, field))})
    for actual, expected in zip(on_kernels(cpu.recur, call), jax.jit(recur_in_chunks)(call), strict=True):
        assert_alike(actual, expected)
