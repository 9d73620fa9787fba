from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.shapes import uploaded
from realizar_jax.ops import Options, cpu
from realizar_jax.ops.projection import project_unfused, round_activations
from realizar_jax.weights.formats import FORMATS
from tests.ops.calls import on_kernels, projection, relative_error
from tests.weights.references import BLOCK_TYPES, dequantize

ROUNDING = 2e-6
reference = jax.jit(project_unfused)


def assert_agrees(call, tolerance=ROUNDING):
    for actual, expected in zip(on_kernels(cpu.project, call), reference(call), strict=True):
        assert relative_error(actual, expected) < tolerance


def assert_multiplies(types, shape, precision="fast"):
    """Against the matrices of the reference. The types share a call, which saves compiling."""
    call = projection(types, [71] * len(types), 9 * 256, shape, precision=precision)
    x = np.float64(round_activations(call.x, call.options.rounding(FORMATS[types[0]]))) * call.real[..., None]
    for name, weight, actual in zip(types, call.weights, on_kernels(cpu.project, call), strict=True):
        assert relative_error(actual, x @ dequantize(name, weight.file_bytes()).T) < ROUNDING, name


@pytest.mark.parametrize("types", [["F32", "F16"], ["BF16"], ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"]], ids=" ".join)
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (3, 241)])
def test_the_common_types_on_each_instruction_set(each_isa, types, shape):
    assert_multiplies(types, shape)


@pytest.mark.parametrize("part", range(4))
def test_every_block_type(part):
    assert_multiplies(BLOCK_TYPES[part::4], (1, 23))


def test_each_way_of_unpacking_as_the_weights_stream_past(each_isa):
    types = {
        "avx512-bf16": ["Q2_K", "IQ2_XXS", "MXFP4"],
        "avx512-vnni": ["Q4_1", "TQ1_0", "IQ4_NL"],
        "avx-vnni": ["Q1_0", "NVFP4", "IQ1_S"],
        "avx2": ["APR_Q8", "Q2_K", "IQ4_NL", "IQ3_XXS"],
        "neon": ["APR_Q8", "Q3_K", "IQ4_NL", "IQ2_S"],
    }
    assert_multiplies(types[each_isa], (1, 1))


@pytest.mark.parametrize(
    ("types", "shape"),
    [
        (["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"], (1, 1)),
        (["F32", "F16", "BF16", "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K"], (1, 23)),
        (["Q5_1", "Q2_K", "TQ1_0", "NVFP4", "IQ2_XS"], (1, 23)),
    ],
)
def test_exact_precision(types, shape):
    assert_multiplies(types, shape, "exact")


@settings(max_examples=20)
@given(
    name=st.sampled_from(["Q8_0", "Q5_0", "BF16"]),
    rows=st.integers(1, 130),
    groups=st.integers(1, 70),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 14)),
)
def test_awkward_shapes(name, rows, groups, shape):
    assert_agrees(projection([name], [rows], 32 * groups, shape), tolerance=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (2, 9)])
@pytest.mark.parametrize(
    ("types", "rows", "fused"),
    [
        (["Q4_0", "Q8_0", "F16"], [70, 33, 1], {"norm": True, "bias": True}),
        (["Q4_0", "Q8_0"], [45, 45], {"norm": True, "bias": True, "gated": True, "residual": True}),
        (["F16"], [64], {"residual": True}),
    ],
)
def test_what_is_fused_around_the_product(types, rows, fused, shape):
    assert_agrees(projection(types, rows, 96, shape, precision="exact", **fused))


def test_weights_that_round_differently_or_are_dense_share_a_call():
    call = projection(["Q8_0", "BF16", "F32"], [40, 8, 8], 64, (1, 5), bias=True)
    assert_agrees(replace(call, weights=(*call.weights[:2], call.weights[2].dequantize())))


@pytest.mark.parametrize(
    ("name", "tokens"),
    [(name, 2) for name in ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ3_XXS")]
    + [("Q8_0", 8), ("Q8_0", 66)],
)
def test_the_largest_codes_and_activations_do_not_overflow(each_isa, name, tokens):
    """Each row is one byte repeated, so some have the lowest level throughout and some the highest."""
    format = FORMATS[name]
    blocks = np.broadcast_to(
        np.arange(256, dtype=np.uint8)[:, None, None], (256, 256 // format.block, format.block_bytes)
    ).copy()
    for field in {"d", "dmin"} & set(format.spans):
        blocks[..., format.spans[field]] = np.float16([0.5]).view(np.uint8)
    weight = uploaded(name, (256, 256), blocks, jax.devices("cpu")[0])
    call = projection([name], [256], 256, (tokens, 1))
    x = np.float32([1, -1] * (tokens // 2)).reshape(tokens, 1, 1).repeat(256, 2)
    assert_agrees(replace(call, x=x, weights=(weight,), real=np.ones((tokens, 1), bool)))


@pytest.mark.parametrize("name", ["Q4_K", "BF16"])
@pytest.mark.optimised
def test_extreme_activations_behave_as_in_the_reference(name):
    call = projection([name, name], [32, 32], 256, (1, 6), gated=True)
    x = call.x.copy()
    x[0, 0], x[0, 1, 7], x[0, 2, 7], x[0, 3, 7], x[0, 4] = 0, 1e6, np.nan, np.inf, 1e-35
    call = replace(call, x=x, real=np.ones((1, 6), bool))
    (actual,), (expected,) = on_kernels(cpu.project, call), reference(call)
    np.testing.assert_array_equal(np.isfinite(actual).all(-1), [[True, True, False, False, True, True]])
    for token in (0, 1, 4, 5):
        assert relative_error(actual[0, token], expected[0, token]) < 1e-5


@pytest.mark.parametrize(("name", "tokens"), [("Q4_K", 300), ("Q8_0", 300), ("BF16", 300), ("Q8_0", 9), ("IQ4_XS", 30)])
@pytest.mark.optimised
def test_a_token_gives_the_same_bits_alone_and_among_others(name, tokens):
    call = projection([name], [72], 2304, (1, tokens), norm=True)
    alone = replace(call, x=call.x[:, :1], real=call.real[:, :1])
    np.testing.assert_array_equal(on_kernels(cpu.project, call)[0][:, :1], on_kernels(cpu.project, alone)[0])


def test_only_padding():
    call = projection(["Q8_0"], [40], 64, (1, 9))
    (result,) = on_kernels(cpu.project, replace(call, real=np.zeros((1, 9), bool)))
    np.testing.assert_array_equal(result, np.zeros((1, 9, 40)))


@pytest.mark.parametrize(("name", "least", "most"), [("Q4_K", 1e-3, 1e-2), ("BF16", 1e-4, 4e-3), ("F16", 0, 1e-6)])
def test_fast_precision_rounds_as_much_as_it_says(name, least, most):
    call = projection([name], [64], 512, (1, 4))
    assert least <= relative_error(reference(call)[0], reference(replace(call, options=Options("exact")))[0]) < most
