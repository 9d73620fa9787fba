"""NVIDIA cards: generated kernels for decoding on Hopper, and code that XLA fuses well for everything else."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp

from realizar_jax.ops.attention import Attend
from realizar_jax.ops.backends import AttentionKind, DeltaKind
from realizar_jax.ops.delta import Recur, recur_in_chunks
from realizar_jax.ops.gpu import attention as xla_attention
from realizar_jax.ops.gpu import experts, fused
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.options import Options
from realizar_jax.ops.projection import Project, normed, project_apart
from realizar_jax.weights.packed import Weight


@functools.cache
def has_kernels() -> bool:
    """Only where they have been measured. Mosaic GPU can abort the process on a card that it lacks."""
    return {getattr(device, "compute_capability", None) for device in jax.local_devices()} == {"9.0"}


def _may_use_kernels(options: Options) -> bool:
    return options.kernels == "auto" and has_kernels()


def matmul_kernel(weight: Weight, options: Options, tokens: int = 1) -> str:
    if _may_use_kernels(options) and options.precision == "fast":
        from realizar_jax.ops.gpu.hopper import projection

        if projection.reads(weight, tokens):
            return "hopper"
    return "xla"


def attention_kernel(kind: AttentionKind) -> str:
    if _may_use_kernels(kind.options) and kind.cache_dtype == jnp.float16:
        from realizar_jax.ops.gpu.hopper import attention

        if attention.serves(kind.head_size, kind.pairs):
            return "hopper"
    return "xla"


def delta_kernel(kind: DeltaKind) -> str:
    if _may_use_kernels(kind.options) and kind.options.precision == "fast":
        from realizar_jax.ops.gpu.hopper import delta

        if delta.serves(kind.key_size, kind.value_size, kind.sharing):
            return "hopper"
    return "xla"


def takes_mapped_axes(call: Attend | Recur) -> bool:
    return False


def recur(call: Recur) -> Arrays:
    if call.real.shape[1] == 1 and delta_kernel(call.kind) == "hopper":
        from realizar_jax.ops.gpu.hopper import delta

        return delta.recur(call)
    return recur_in_chunks(call)


def project(call: Project) -> Arrays:
    def serves(weight: Weight) -> bool:
        return matmul_kernel(weight, call.options, call.real.size) == "hopper"

    def with_stack(bare: Project) -> Arrays:
        return project(bare) if serves(*bare.weights) else experts.multiply(bare)

    if all(map(serves, call.weights)):
        from realizar_jax.ops.gpu.hopper import projection

        if call.norm_bias is not None:
            call = replace(call, x=normed(call), norm=None, norm_bias=None)
        if projection.fuses(call):
            return projection.project(call)
    if call.choice is not None:
        return project_apart(call, with_stack, lambda _: True)
    return project_apart(call, project, serves, fused.matmul)


def attend(call: Attend) -> Arrays:
    if call.slots.shape[1] == 1 and attention_kernel(call.kind) == "hopper":
        from realizar_jax.ops.gpu.hopper import attention

        return attention.attend(call)
    return xla_attention.attend(call)
