"""The code that any GPU runs through XLA, here on the default device."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from realizar_jax.ops import Options, gpu
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.gpu import fused
from realizar_jax.ops.projection import project_unfused
from realizar_jax.weights.formats import FORMATS
from tests.ops.calls import attention, packed, projection, relative_error
from tests.ops.gpu.layouts import for_gpu, with_gpu_weights
from tests.weights.references import dequantize


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr(gpu, "has_kernels", lambda: False)


def true_product(call):
    weight = call.weights[0]
    dense = dequantize(weight.type, weight.file_bytes())
    return call.x.astype(np.float64) @ dense.T * call.real[..., None]


def on_gpu_path(call):
    return jax.jit(lambda call: gpu.project(call))(with_gpu_weights(call))


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "IQ2_XS"])
@pytest.mark.parametrize("shape", [(2, 1), (2, 9)])
def test_exact_precision_is_the_product_with_the_matrix_that_gguf_reads(name, shape):
    call = projection([name], [33], 768 if FORMATS[name].block == 256 else 576, shape, precision="exact")
    assert relative_error(on_gpu_path(call)[0], true_product(call)) < 2e-6


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "BF16"])
def test_fast_precision_loses_no_more_than_its_definition(name):
    call = projection([name], [33], 768, (2, 9))
    ours, defined = (relative_error(y, true_product(call)) for (y,) in (on_gpu_path(call), project_unfused(call)))
    assert ours <= 1.001 * defined


@pytest.mark.parametrize("name", ["Q3_K", "IQ2_XS"])
def test_a_decode_loop_unpacks_one_matrix_at_a_time(name):
    width = 512
    weight = for_gpu(packed(name, width, width, np.random.default_rng(0)))

    def decode(weights, x, steps):
        def step(_, x):
            return functools.reduce(lambda x, weight: fused.matmul(x, weight, Options()), weights, x)

        return jax.lax.fori_loop(0, steps, step, x)

    def scratch_bytes(layers):
        compiled = jax.jit(decode).lower([weight] * layers, np.ones((1, 1, width), np.float32), 5).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(6) - scratch_bytes(2) < 4 * width**2


@pytest.mark.parametrize("tokens", [1, 20])
def test_attention_in_float16(tokens):
    """Queries and softmax weights are rounded once each, and the exponential magnifies the first."""
    call = attention([70, 0, 75], tokens, 6, 2, 64, 80, dtype="float16", norm=True)
    for ours, theirs in zip(jax.jit(gpu.attend)(call), jax.jit(attend_unfused)(call), strict=True):
        ours, theirs = np.float32(ours), np.float32(theirs)
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
        assert relative_error(np.nan_to_num(ours), np.nan_to_num(theirs)) < 2**-9


def test_exact_attention_rounds_nothing_but_the_cache():
    call = replace(attention([7], 3, 2, 1, 64, 16, dtype="float16"), options=Options("exact"))
    assert relative_error(jax.jit(gpu.attend)(call)[0], jax.jit(attend_unfused)(call)[0]) < 1e-6
