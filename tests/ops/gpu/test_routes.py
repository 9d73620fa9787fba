"""Calls that the Hopper kernels do not take whole."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from realizar_jax.ops import Options, gpu
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.gpu import experts
from realizar_jax.ops.projection import project_unfused
from tests.ops.calls import attention, normal, projection, relative_error, routed
from tests.ops.gpu.layouts import with_gpu_weights
from tests.ops.test_experts import each_token_alone


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    monkeypatch.setattr(gpu, "has_kernels", lambda: True)


def lowered(operation, call):
    return jax.jit(lambda call: operation(call)).trace(call).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("name", "precision", "tolerance"), [("Q4_K", "exact", 2e-6), ("BF16", "fast", 4e-3)])
@pytest.mark.parametrize("counts", [(2, 0, 1, 0, 1), (1, 17, 0, 33, 16), (0, 600)])
def test_each_token_meets_the_matrix_that_it_chose(monkeypatch, name, precision, tolerance, counts):
    monkeypatch.setattr(experts, "_WEIGHTS_AT_ONCE", 3 * 9 * 256)
    choice = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    call = routed([name], len(counts), 9, 256, [choice], precision=precision)
    beyond = np.where(call.choice == len(counts) - 1, 99, call.choice)
    (actual,) = jax.jit(lambda call: gpu.project(call))(with_gpu_weights(replace(call, choice=beyond)))
    assert relative_error(actual[0], each_token_alone(call) * call.real.T) < tolerance


def test_experts_decode_with_no_loop_once_compiled():
    call = with_gpu_weights(routed(["Q4_K", "Q4_K"], 16, 32, 256, [range(8)], norm=True))
    assert " while(" not in jax.jit(gpu.project).lower(call).compile().as_text()
    assert gpu.matmul_kernel(call.weights[0], call.options) == "xla"


@pytest.mark.parametrize(
    ("change", "launches"),
    [({}, 1), ({"activation": "gelu_tanh"}, 2), ({"norm_bias": normal(np.random.default_rng(0), 256)}, 2)],
)
def test_matrices_keep_their_kernel_when_the_rest_cannot_be_fused(change, launches):
    call = replace(projection(["Q4_K", "Q4_K"], [32, 32], 256, (1, 1), norm=True, gated=True), **change)
    assert len(re.findall(r"custom_call @mosaic_gpu", lowered(gpu.project, with_gpu_weights(call)))) == launches
    exact = replace(call, options=Options("exact"))
    assert relative_error(jax.jit(gpu.project)(with_gpu_weights(exact))[0], project_unfused(exact)[0]) < 2e-6


@pytest.mark.parametrize(
    ("made", "change"),
    [({"pairs": 8}, {}), ({"pairs": 0}, {}), ({"window": 9}, {}), ({}, {"cap": 3.0}), ({}, {"scale": 0.1})],
)
def test_other_attention_has_float16_products(made, change):
    call = replace(attention([70, 0], 1, 2, 1, 64, 80, dtype="float16", **made), **change)
    assert "mosaic_gpu" not in lowered(gpu.attend, call)
    assert 1e-5 < relative_error(jax.jit(gpu.attend)(call)[0], jax.jit(attend_unfused)(call)[0]) < 2**-9
