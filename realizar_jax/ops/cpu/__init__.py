"""CPU kernels, generated from Python through LLVM and called inside jit."""

from jax.typing import DTypeLike

from realizar_jax.ops.attention import Attend, attend_unfused
from realizar_jax.ops.cpu.attention import HEAD_SIZES, attend_blocks
from realizar_jax.ops.cpu.library import instruction_set
from realizar_jax.ops.cpu.projection import project_panels
from realizar_jax.ops.delta import Recur, recur_in_chunks
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.options import Options
from realizar_jax.ops.projection import Project, project_apart, project_unfused
from realizar_jax.weights.packed import Weight, format_of
from realizar_jax.weights.panels import PanelArray


def matmul_kernel(weight: Weight, options: Options) -> str | None:
    isa = instruction_set()
    served = isinstance(weight, PanelArray) and weight.data.dtype == weight.storage(weight.format, weight.shape).dtype
    return isa.name if isa and served else None


def attention_kernel(head_size: int, cache_dtype: DTypeLike) -> str | None:
    isa = instruction_set()
    return isa.name if isa and head_size in HEAD_SIZES else None


def delta_kernel(key_size: int, value_size: int) -> str | None:
    return None


def recur(call: Recur) -> Arrays:
    return recur_in_chunks(call)


def project(call: Project) -> Arrays:
    usual = call.activation is None or (call.gated and call.activation == "silu")
    if not usual or call.norm_bias is not None or call.choice is not None:
        return project_unfused(call)

    def serves(weight: Weight) -> bool:
        return matmul_kernel(weight, call.options) is not None

    isa = instruction_set()
    roundings = {call.options.rounding(format_of(weight)) for weight in call.weights}
    if isa and all(map(serves, call.weights)) and len(roundings) == 1:
        return project_panels(call, isa, roundings.pop())
    return project_apart(call, project, serves)


def attend(call: Attend) -> Arrays:
    size = call.q.shape[-1]
    if call.cos is None or 2 * call.cos.shape[-1] != size or call.scale != size**-0.5 or call.cap or call.window:
        return attend_unfused(call)
    isa = instruction_set()
    if isa and attention_kernel(call.q.shape[-1], call.keys.dtype):
        return attend_blocks(call, isa)
    return attend_unfused(call)
