"""Every kernel on every instruction set, emulated if need be, at odd sizes and between guard pages."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from realizar_jax.ops import cpu
from realizar_jax.ops.cpu import library
from realizar_jax.ops.cpu.attention import SEGMENT
from realizar_jax.ops.cpu.emit import I8
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.options import Options
from realizar_jax.ops.storage import to_bytes
from realizar_jax.ops.vocabulary import BLOCK, MassAhead, Weigh
from tests.ops.calls import attention, normal, on_kernels, projection, recurrence, routed
from tests.ops.cpu import test_attention, test_derivatives, test_experts, test_projection
from tests.ops.cpu.emulation import SETS, guarded
from tests.ops.test_delta import assert_follows_the_rule, paddings

pytestmark = pytest.mark.slow
# The other two have the same code as one of these, but for one product.
DISTINCT = ["avx512-bf16", "avx2", "neon"]


def on(*names):
    return pytest.mark.parametrize("runner", names, indirect=True)


@pytest.fixture
def runner(request):
    with guarded(request.param) as runner:
        yield runner


@on(*SETS)
@pytest.mark.parametrize("tokens", [1, 67])
def test_each_arithmetic(runner, tokens):
    for types in (["Q8_0"], ["Q4_K"], ["BF16"]):
        test_projection.assert_multiplies(types, (1, tokens))


@on(*DISTINCT)
def test_each_table_and_halves(runner):
    test_projection.assert_multiplies(["IQ4_NL", "IQ3_XXS", "Q6_K"], (1, 1))
    test_projection.assert_multiplies(["F16"], (1, 1))


@on(*DISTINCT)
def test_each_number_of_tokens_with_all_that_is_fused(runner):
    call = projection(["Q4_0"] * 2, [45, 45], 96, (1, 13), norm=True, bias=True, gated=True, residual=True)
    for tokens in (1, 2, 3, 5, 7, 13):
        test_projection.assert_agrees(replace(call, real=np.arange(13)[None] >= 13 - tokens))


@on(*DISTINCT)
def test_experts_with_each_number_of_tokens(runner):
    choice = test_experts.chosen_by([*range(14), 0])
    test_experts.assert_agrees(routed(["Q4_0"], 14, 32, 96, choice - 1 + 3 * (choice > 11)))


@on(*DISTINCT)
@pytest.mark.parametrize(("tokens", "dtype"), [(1, "float16"), (1, "int8"), (13, "bfloat16")])
def test_attention_up_to_the_end_of_the_cache_and_past_it(runner, tokens, dtype):
    call = attention([0, 70], tokens, 6, 2, 48, 71, dtype="float32" if dtype == "int8" else dtype, norm=True, pairs=7)
    if dtype == "int8":
        (keys, key_scales), (values, value_scales) = to_bytes(call.keys), to_bytes(call.values)
        call = call.with_cache((keys, values, key_scales, value_scales))
    test_attention.assert_agrees(call)


@on(*DISTINCT)
def test_a_ring_with_sinks_and_a_cap(runner):
    call, rng = attention([1000, 250], 13, 2, 1, 16, 256), np.random.default_rng(1)
    ring = replace(call, ring=True, window=70, sinks=3, sink_cos=call.sin, sink_sin=call.cos, cap=5.0)
    test_attention.assert_agrees(ring.with_cache(tuple(normal(rng, *call.keys.shape) for _ in range(2))).checked())


@on(*DISTINCT)
@pytest.mark.parametrize("tokens", [1, 3])
def test_threads_share_the_segments_of_a_long_cache(runner, tokens):
    test_attention.assert_agrees(attention([2 * SEGMENT, 5], tokens, 3, 1, 16, 2 * SEGMENT + 1, dtype="float16"))
    call = attention([7 * SEGMENT + 3, 5], tokens, 3, 1, 16, SEGMENT + 128)
    cache = tuple(normal(np.random.default_rng(seed), *call.keys.shape) for seed in (1, 2))
    test_attention.assert_agrees(replace(call, ring=True, window=SEGMENT + 9).with_cache(cache).checked())


@on(*DISTINCT)
def test_recurrence(runner):
    call = recurrence(paddings(5), 1, 3, 16, 192)
    assert_follows_the_rule(on_kernels(cpu.recur, call), call)


@on(*DISTINCT)
def test_going_back(runner):
    test_derivatives.assert_goes_back_as_in_numpy(projection(["Q8_0"], [33], 96, (1, 13)))
    test_derivatives.assert_goes_back_as_in_numpy(routed(["Q8_0"], 3, 32, 96, [[2, 0, 2, 2, 1]]))
    test_derivatives.test_attention_goes_back(None, [0, 3], 35, 16, 37, {}, None)


@on(*DISTINCT)
def test_passes_over_the_vocabulary(runner):
    logits = normal(np.random.default_rng(0), 3, 277)
    best, *_, weights = on_kernels(cpu.weigh, Weigh(logits, np.ones(3, np.float32), Options()))
    np.testing.assert_array_equal(best, logits.argmax(-1))
    np.testing.assert_allclose(weights, np.exp(logits - logits.max(-1, keepdims=True)), rtol=1e-6)
    (masses,) = on_kernels(cpu.mass_ahead, MassAhead(weights, np.full(3, 277, np.int32), weights.max(-1), Options()))
    np.testing.assert_array_equal(masses, np.eye(3)[logits.argmax(-1) // BLOCK])


def write_copy(module, name, isa, source, target):
    code = Handler(module, name)
    given, result = code.next_argument().data, code.next_result().data
    (result + target).store((given + source).load(I8))
    code.succeed()


@on("avx2", "neon")
def test_a_single_byte_out_of_bounds_is_caught(runner):
    def copy(source, target):
        name = library.register(write_copy, cpu.instruction_set(), source, target)
        x = np.arange(5, dtype=np.uint8)
        return np.asarray(jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))(x))

    assert copy(4, 0)[0] == 4
    for offsets in ((5, 0), (-1, 0), (0, 5), (0, -1)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="SIGSEGV"):
            copy(*offsets)


def test_neon_compiles_for_macos_and_needs_only_the_c_library(monkeypatch):
    """Each undefined symbol must be found when a kernel is loaded, and helpers for atomics or stacks would not be."""
    library._version()
    library.llvm.initialize_all_targets()
    library.llvm.initialize_all_asmprinters()
    monkeypatch.setattr(library.llvm, "get_process_triple", lambda: "arm64-apple-darwin24.0.0")
    monkeypatch.setattr(library.llvm.TargetMachine, "emit_object", library.llvm.TargetMachine.emit_assembly)
    text = []

    def link(generator, isa, *parameters):
        text.append(library._compile(generator, "kernel", isa, parameters))
        return f"linked{len(text)}"

    for name in ("link", "register"):
        monkeypatch.setattr(library, name, link)
    monkeypatch.setattr(cpu, "instruction_set", lambda: SETS["neon"])
    jax.eval_shape(lambda call: cpu.project(call), projection(["IQ4_NL"], [32], 32, (1, 67)))
    jax.eval_shape(lambda call: cpu.attend(call), attention([0], 9, 1, 1, 64, 9, dtype="float16"))
    assembly = "".join(text)
    outside = set(re.findall(r"\b_(?!linked)(\w+)(?:@|$)", assembly, re.M)) - set(
        re.findall(r"^_(\w+):", assembly, re.M)
    )
    assert {"sched_yield"} <= outside <= {"state", "sched_yield", "bzero", "memset", "memset_pattern16", "memcpy"}
    assert re.search(r"sdot.*\[3\]", assembly)
