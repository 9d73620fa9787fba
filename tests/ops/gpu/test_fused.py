"""The code that any GPU runs through XLA, here on the default device."""

import jax
import numpy as np
import pytest

from realizar_jax.ops import gpu
from realizar_jax.ops.projection import project_unfused
from realizar_jax.weights.formats import FORMATS
from tests.ops.calls import projection, relative_error
from tests.ops.gpu.layouts import with_gpu_weights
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


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 9)])
@pytest.mark.slow
def test_exact_precision_is_the_product_with_the_matrix_that_gguf_reads(name, shape):
    call = projection([name], [33], 768 if FORMATS[name].block == 256 else 640, shape, precision="exact")
    assert relative_error(on_gpu_path(call)[0], true_product(call)) < 2e-6


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "BF16"])
def test_fast_precision_loses_no_more_than_its_definition(name):
    call = projection([name], [33], 768, (2, 9))
    ours, defined = (relative_error(y, true_product(call)) for (y,) in (on_gpu_path(call), project_unfused(call)))
    assert ours <= 1.001 * defined


@pytest.mark.parametrize("tokens", [2, 9])
def test_a_large_matrix_is_taken_in_slabs(monkeypatch, tokens):
    monkeypatch.setattr(gpu.fused, "WEIGHTS_AT_ONCE", 128 * 256)
    call = projection(["Q6_K"], [300], 256, (1, tokens), precision="exact")
    assert relative_error(on_gpu_path(call)[0], true_product(call)) < 2e-6
