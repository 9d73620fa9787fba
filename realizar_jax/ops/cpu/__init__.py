"""CPU kernels, generated from Python through LLVM and called inside jit."""

import functools
import operator
from collections import defaultdict
from dataclasses import replace

import jax
from llvmlite import ir

from realizar_jax.ops.attention import Attend, attend_unfused
from realizar_jax.ops.attention_back import Mix, attend_back_unfused
from realizar_jax.ops.backends import AttentionKind, DeltaKind
from realizar_jax.ops.cpu.attention import HEAD_SIZES, attend_blocks
from realizar_jax.ops.cpu.attention_back import attend_back_blocks
from realizar_jax.ops.cpu.delta import STATE_SIZES, recur_by_token
from realizar_jax.ops.cpu.library import instruction_set, register
from realizar_jax.ops.cpu.pages import turn_pages  # noqa: F401
from realizar_jax.ops.cpu.projection import project_panels
from realizar_jax.ops.cpu.projection_back import project_back_panels
from realizar_jax.ops.cpu.vocabulary import mass_ahead, weigh  # noqa: F401
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.delta import Recur, recur_in_chunks
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.options import Options, Rounding
from realizar_jax.ops.projection import Project, project_apart, project_unfused
from realizar_jax.ops.projection_back import ProjectBack, project_back_unfused
from realizar_jax.ops.settling import Settle
from realizar_jax.weights.packed import Weight, format_of
from realizar_jax.weights.panels import PANEL_ROWS, PanelArray


def matmul_kernel(weight: Weight, options: Options, tokens: int = 1) -> str | None:
    isa = instruction_set()
    served = isinstance(weight, PanelArray) and weight.data.dtype == weight.storage(weight.format, weight.shape).dtype
    experts_share_panels = len(weight.shape) == 3 and weight.shape[1] % PANEL_ROWS
    return isa.name if isa and served and not experts_share_panels else None


def attention_kernel(kind: AttentionKind) -> str | None:
    isa = instruction_set()
    return isa.name if isa and kind.head_size in HEAD_SIZES else None


def delta_kernel(kind: DeltaKind) -> str | None:
    isa = instruction_set()
    return isa.name if isa and kind.key_size in STATE_SIZES and kind.value_size in STATE_SIZES else None


def takes_mapped_axes(call: Attend | Recur) -> bool:
    if isinstance(call, Recur):
        return delta_kernel(call.kind) is not None
    return instruction_set() is not None and call.q.shape[-1] in HEAD_SIZES


def project(call: Project) -> Arrays:
    """One call of the kernel for each rounding among the weights."""
    isa, groups = instruction_set(), defaultdict[Rounding | None, list[int]](list)
    for index, weight in enumerate(call.weights):
        groups[call.options.rounding(format_of(weight)) if matmul_kernel(weight, call.options) else None].append(index)
    if len(groups) == 1:
        (rounding,) = groups
        return project_panels(call, isa, rounding) if isa and rounding else project_unfused(call)
    if call.gated:
        return project_apart(call, project, lambda _: True)
    results: dict[int, jax.Array] = {}
    for indices in groups.values():
        weights, biases = tuple(call.weights[i] for i in indices), tuple(call.biases[i] for i in indices)
        results.update(zip(indices, project(replace(call, weights=weights, biases=biases)), strict=True))
    return tuple(results[index] for index in sorted(results))


def project_back(call: ProjectBack) -> Arrays:
    isa = instruction_set()
    if isa and all(matmul_kernel(weight, call.options) for weight in call.weights):
        return project_back_panels(call, isa)
    if len(call.weights) == 1:
        return project_back_unfused(call)
    each = (replace(call, ys=(y,), weights=(weight,)) for y, weight in zip(call.ys, call.weights, strict=True))
    return (functools.reduce(operator.add, (project_back(one)[0] for one in each)),)


def attend(call: Attend) -> Arrays:
    isa = instruction_set()
    if isa and call.q.shape[-1] in HEAD_SIZES:
        return attend_blocks(call, isa)
    return attend_unfused(call)


def attend_back(call: Mix) -> Arrays:
    isa = instruction_set()
    return attend_back_blocks(call, isa) if isa and call.q.shape[-1] in HEAD_SIZES else attend_back_unfused(call)


def recur(call: Recur) -> Arrays:
    isa = instruction_set()
    if isa and delta_kernel(call.kind):
        return recur_by_token(call, isa)
    return recur_in_chunks(call)


def settle(call: Settle) -> Arrays:
    if (isa := instruction_set()) is None:
        return (call.x,)
    same = jax.ShapeDtypeStruct(call.x.shape, call.x.dtype)
    return (jax.ffi.ffi_call(register(write_nothing, isa), same, input_output_aliases={0: 0})(call.x),)


def write_nothing(module: ir.Module, name: str, isa: object) -> None:
    Handler(module, name).succeed()
