"""Calls that the Hopper kernels do not take whole."""

import re
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS
from realizar_jax.ops import Options, attend, gpu
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.mesh import by_rows
from realizar_jax.ops.projection import project_unfused
from tests.ops.calls import attention, normal, projection, relative_error, routed
from tests.ops.gpu.layouts import as_on_a_gpu, with_gpu_weights
from tests.ops.test_experts import each_token_alone


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    monkeypatch.setattr(gpu, "has_kernels", lambda: True)


def lowered(operation, call):
    return jax.jit(lambda call: operation(call)).trace(call).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("name", "precision", "tolerance"), [("Q4_K", "exact", 2e-6), ("BF16", "fast", 4e-3)])
@pytest.mark.parametrize("counts", [(2, 0, 1, 0, 1), (1, 17, 0, 33, 16), (0, 600)])
def test_each_token_meets_the_matrix_that_it_chose(monkeypatch, name, precision, tolerance, counts):
    monkeypatch.setattr(gpu, "has_kernels", lambda: False)
    monkeypatch.setattr(gpu.fused, "WEIGHTS_AT_ONCE", 3 * 9 * 256)
    choice = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    call = routed([name], len(counts), 9, 256, [choice], precision=precision)
    beyond = np.where(call.choice == len(counts) - 1, 99, call.choice)
    (actual,) = jax.jit(lambda call: gpu.project(call))(with_gpu_weights(replace(call, choice=beyond)))
    assert relative_error(actual[0], each_token_alone(call) * call.real.T) < tolerance


def test_experts_decode_with_no_loop_once_compiled():
    call = with_gpu_weights(routed(["Q4_K", "Q4_K"], 16, 32, 256, [range(8)], norm=True, precision="exact"))
    assert " while(" not in jax.jit(gpu.project).lower(call).compile().as_text()
    assert gpu.matmul_kernel(call.weights[0], call.options) == "xla"


@pytest.mark.parametrize(
    ("change", "launches"),
    [({}, 1), ({"activation": "gelu"}, 2), ({"norm_bias": normal(np.random.default_rng(0), 256)}, 1)],
)
def test_matrices_keep_their_kernel_when_the_rest_cannot_be_fused(change, launches):
    call = replace(projection(["Q4_K", "Q4_K"], [32, 32], 256, (1, 1), norm=True, gated=True), **change)
    assert len(re.findall(r"custom_call @mosaic_gpu", lowered(gpu.project, with_gpu_weights(call)))) == launches
    exact = replace(call, options=Options("exact"))
    assert relative_error(jax.jit(gpu.project)(with_gpu_weights(exact))[0], project_unfused(exact)[0]) < 2e-6


@pytest.mark.parametrize(("made", "size"), [({"pairs": 6}, 64), ({}, 36), ({}, 512)])
def test_other_attention_has_float16_products(made, size):
    call = attention([70, 0], 1, 2, 1, size, 80, dtype="float16", **made)
    assert "mosaic_gpu" not in lowered(gpu.attend, call)
    assert 1e-5 < relative_error(jax.jit(gpu.attend)(call)[0], jax.jit(attend_unfused)(call)[0]) < 2**-9


def test_cudnn_is_reached_from_within_the_operation(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(gpu.xla_attention, "largest_cudnn_head", lambda: 128)
    call, mesh = attention([70, 0], 20, 2, 1, 64, 100, dtype="float16"), jax.sharding.Mesh(jax.devices()[:1], ("data",))
    assert "__cudnn$fmha" in lowered(attend, call)
    assert "__cudnn$fmha" in lowered(lambda call: by_rows(lambda _, call: attend(call), mesh, call.q, call), call)


@pytest.fixture(scope="module")
def hybrid():
    sizes = {
        "width": 256,
        "ffn_width": 256,
        "heads": 4,
        "vocab_size": 512,
        "delta_key_heads": 2,
        "delta_value_heads": 4,
    }
    kinds = ("linear_attention", "full_attention")
    with as_on_a_gpu():
        return rj.random_model(replace(PRESETS["qwen3.5-4b"], layers=2, layer_kinds=kinds, **sizes), device="cpu")


@pytest.mark.parametrize(
    ("options", "tokens", "kernels"),
    [
        ({}, 1, {"project", "attend", "recur"}),
        ({}, 128, {"project"}),  # The output head has only the last token.
        ({"precision": "exact"}, 1, set()),
        ({"kernels": "xla"}, 1, set()),
    ],
)
def test_the_kernels_that_are_named_are_the_ones_that_run(hybrid, options, tokens, kernels):
    model = hybrid.with_options(**options)
    with as_on_a_gpu():
        step = jax.jit(lambda model, tokens: rj.forward(model, tokens, logits="last"))
        text = step.trace(model, np.zeros((1, tokens), np.int32)).lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"(project|attend|recur)_mosaic_gpu", text)) == kernels
    with mock.patch("realizar_jax.model.model.backend", lambda *_: gpu):
        assert set(model.kernels().values()) == {"hopper" if kernels else "xla"}
