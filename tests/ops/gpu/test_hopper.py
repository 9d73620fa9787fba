"""The kernels against the definitions: on the card if there is one for them, and otherwise emulated."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from realizar_jax.ops import gpu
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.delta import recur_in_chunks
from realizar_jax.ops.gpu.hopper import attention as hopper_attention
from realizar_jax.ops.gpu.hopper import delta as hopper_delta
from realizar_jax.ops.gpu.hopper import projection as hopper_projection
from realizar_jax.ops.gpu.hopper import thread
from realizar_jax.ops.projection import project_unfused
from realizar_jax.weights.formats import FORMATS, LinearFormat
from tests.ops.calls import (
    assert_close_with_the_same_nans,
    attention,
    normal,
    projection,
    recurrence,
    relative_error,
    routed,
)
from tests.ops.gpu import emulator
from tests.ops.gpu.layouts import with_gpu_weights

pytestmark = pytest.mark.slow

TYPES = [*(name for name, format in FORMATS.items() if isinstance(format, LinearFormat)), "BF16"]
ROUNDING = 2e-6


@pytest.fixture(autouse=True)
def card_or_emulator(monkeypatch):
    if not gpu.has_kernels():
        monkeypatch.setattr(thread, "launch", emulator.launch)


def assert_projects(call, tolerance=ROUNDING):
    results = hopper_projection.project(with_gpu_weights(call))
    for actual, expected in zip(results, jax.jit(project_unfused)(call), strict=True):
        assert relative_error(actual, expected) < tolerance


def assert_attends(call):
    """A new key may round to the next 16-bit value, since the two sides fuse their products differently."""
    expected = jax.jit(attend_unfused)(call)
    actual = hopper_attention.attend(call)
    assert np.isfinite(actual[0]).all()
    assert_close_with_the_same_nans(actual, expected, 5e-5)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("shape", [(1, 1), (1, 11)])
def test_each_type_agrees_with_the_definition(name, shape):
    assert_projects(projection([name], [37], 9 * 256, shape))


@pytest.mark.parametrize("name", ["F16", "F32"])
@pytest.mark.parametrize(("columns", "tokens"), [(2304, 1), (576, 2)])
def test_floats_that_round_nothing(name, columns, tokens):
    assert_projects(projection([name], [37], columns, (tokens, 1), norm=True))


@pytest.mark.parametrize(
    ("name", "columns", "shape"), [("Q5_0", 576, (2, 1)), ("Q8_0", 32, (3, 1)), ("BF16", 576, (2, 2))]
)
def test_rows_that_end_within_a_chunk(name, columns, shape):
    assert_projects(projection([name], [17], columns, shape))


@pytest.mark.parametrize("shape", [(1, 1), (5, 1)])
@pytest.mark.parametrize(
    ("types", "rows", "fused"),
    [
        (["Q4_K", "Q4_0", "Q6_K"], [70, 33, 1], {"norm": True, "bias": True}),
        (["Q4_K", "Q4_K"], [45, 45], {"norm": True, "bias": True, "gated": True, "residual": True}),
        (["BF16", "BF16"], [20, 20], {"gated": True}),
    ],
)
def test_what_is_fused_around_the_product(types, rows, fused, shape):
    assert_projects(projection(types, rows, 512, shape, **fused))


@pytest.mark.parametrize(("types", "gated"), [(["Q4_0", "Q8_0"], True), (["Q4_K", "F16"], True)])
def test_weights_that_cannot_share_a_launch_still_get_their_kernels(monkeypatch, types, gated):
    """XLA does not round to 8 bits, so only the kernel agrees this closely."""
    monkeypatch.setattr(gpu, "has_kernels", lambda: True)
    call = projection(types, [20, 20], 256, (2, 1), norm=True, bias=True, gated=gated)
    for actual, expected in zip(gpu.project(with_gpu_weights(call)), project_unfused(call), strict=True):
        assert relative_error(actual, expected) < ROUNDING


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("types", [["Q4_K"], ["Q8_0", "Q8_0"]])
def test_each_activation_with_and_without_a_gate(types, activation):
    call = projection(types, [20] * len(types), 256, (3, 1), bias=True)
    assert_projects(replace(call, x=call.x * 5, activation=activation))


@pytest.mark.parametrize(("types", "fused"), [(["Q4_K", "Q4_K"], {"norm": True}), (["Q6_K"], {}), (["BF16"], {})])
def test_each_token_reads_the_expert_that_it_chose(types, fused):
    assert_projects(routed(types, 5, 37, 512, [[4, 0, 2], [2, -3, 99]], **fused))


def test_bfloat16_rounds_before_the_norm_divides():
    """The two sides round different numbers, so each is off by up to 2**-9."""
    assert_projects(projection(["BF16"], [40], 576, (3, 1), norm=True), tolerance=2**-8)


@pytest.mark.parametrize("shape", [(1, 1), (8, 1)])
def test_blocks_of_many_tiles(monkeypatch, shape):
    monkeypatch.setattr(hopper_projection, "MULTIPROCESSORS", 2)
    assert_projects(projection(["Q8_0", "Q8_0"], [200, 200], 1280, shape, gated=True, bias=True))


def test_a_width_that_leaves_room_for_fewer_tokens():
    assert_projects(projection(["BF16"], [16], 14336, (8, 1)))


@pytest.mark.parametrize("name", ["Q4_K", "BF16"])
def test_nan_stays_in_its_token_and_padding_gives_zeros(name):
    call = with_gpu_weights(projection([name], [16], 256, (3, 1)))
    x = call.x.copy()
    x[1:, :, 77] = np.nan
    (result,) = hopper_projection.project(replace(call, x=x, real=np.array([[True], [True], [False]])))
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1]).all()
    assert not result[2].any()


@pytest.mark.parametrize(
    ("held", "heads", "kv_heads", "size", "length", "norm"),
    [
        ([700], 3, 1, 128, 1000, True),
        ([0], 2, 2, 64, 300, False),
        ([70, 0, 64, 99, 100, 3], 4, 2, 32, 100, False),
        ([130, 255], 2, 1, 256, 256, True),
    ],
)
def test_attention_agrees_with_the_definition(held, heads, kv_heads, size, length, norm):
    assert_attends(attention(held, 1, heads, kv_heads, size, length, dtype="float16", norm=norm))


@pytest.mark.parametrize(
    ("size", "made", "change"),
    [
        (80, {"pairs": 16}, {}),
        (96, {"norm": True}, {"scale": 0.3}),
        (64, {"pairs": 0}, {}),
        (256, {"pairs": 32, "norm": True}, {"cap": 3.0}),
        (64, {"window": 150}, {}),
        (64, {"window": 1}, {}),
    ],
)
def test_other_kinds_of_attention(size, made, change):
    assert_attends(replace(attention([290, 0, 149, 150], 1, 2, 1, size, 300, dtype="float16", **made), **change))


@pytest.mark.parametrize(("sinks", "size"), [(0, 64), (3, 64), (64, 256)])
def test_attention_in_a_ring(sinks, size):
    call = attention([192] * 6, 1, 2, 1, size, 192, dtype="float16")
    slots, angles = np.int32([[1], [3], [101], [103], [1000], [-1]]), normal(np.random.default_rng(1), 6, 1, size // 2)
    turn = {"sink_cos": np.cos(angles), "sink_sin": np.sin(angles)} if sinks else {}
    assert_attends(replace(call, slots=slots, ring=True, window=100, sinks=sinks, **turn))


def test_attention_skips_padding_and_a_full_cache():
    call = attention([5, 16, 9], 1, 2, 1, 64, 16, dtype="float16")
    assert_attends(replace(call, slots=np.int32([[5], [16], [-1]])))


def test_attention_with_scores_far_apart():
    call = attention([200], 1, 2, 1, 64, 256, dtype="float16")
    assert_attends(replace(call, q=call.q * 300))


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_size", "value_size", "taps"),
    [(2, 4, 128, 128, 4), (2, 6, 128, 64, 2), (3, 3, 64, 64, 4)],
)
def test_deltanet_agrees_with_the_definition(key_heads, heads, key_size, value_size, taps):
    call = recurrence([[1], [0], [1]], key_heads, heads, key_size, value_size, taps=taps, steepest=20.0)
    for actual, expected in zip(hopper_delta.recur(call), jax.jit(recur_in_chunks)(call), strict=True):
        assert relative_error(actual, expected) < ROUNDING


def test_the_emulator_sees_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(thread, "launch", emulator.launch)
    monkeypatch.setattr(emulator.EmulatedThread, "sync_cluster", emulator.EmulatedThread.sync_block)
    with pytest.raises(AssertionError, match="no barrier"):
        hopper_delta.recur(recurrence([[1]], 1, 2, 64, 64))
