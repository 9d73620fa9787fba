"""NVIDIA cards: generated kernels for decoding on Hopper, and code that XLA fuses well for everything else."""

import functools

import jax
import jax.numpy as jnp

from realizar_jax.ops.attention import Attend, attend_unfused
from realizar_jax.ops.backends import AttentionKind
from realizar_jax.ops.delta import Recur, recur_in_chunks
from realizar_jax.ops.gpu import experts, fused
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.options import Options
from realizar_jax.ops.projection import Project, project_apart
from realizar_jax.weights.packed import Weight, format_of

_MOST_KERNEL_TOKENS = 32


@functools.cache
def has_kernels() -> bool:
    """Only where they have been measured. Mosaic GPU can abort the process on a card or version that it lacks."""
    cards = {getattr(device, "compute_capability", None) for device in jax.local_devices()}
    return cards == {"9.0"} and jax.__version_info__ >= (0, 11, 2)


def matmul_kernel(weight: Weight, options: Options, tokens: int = 1) -> str:
    if has_kernels() and tokens <= _MOST_KERNEL_TOKENS and options.precision == "fast" and len(weight.shape) == 2:
        from realizar_jax.ops.gpu.hopper import projection

        if projection.reads(weight):
            return "hopper"
    return "xla"


def attention_kernel(kind: AttentionKind) -> str | None:
    if kind.cache_dtype != jnp.float16:
        return None
    size = kind.head_size
    if has_kernels() and (2 * kind.pairs, kind.scale, kind.cap, kind.window) == (size, size**-0.5, None, None):
        from realizar_jax.ops.gpu.hopper import attention

        if size in attention.HEAD_SIZES:
            return "hopper"
    return "xla"


def delta_kernel(key_size: int, value_size: int) -> str | None:
    return None


def takes_mapped_axes(call: Attend | Recur) -> bool:
    return False


def recur(call: Recur) -> Arrays:
    return recur_in_chunks(call)


def project(call: Project) -> Arrays:
    if call.choice is not None:
        return project_apart(call, experts.multiply, lambda _: True)

    def serves(weight: Weight) -> bool:
        return matmul_kernel(weight, call.options, call.real.size) == "hopper"

    fused_gate = call.gated and call.activation == "silu" and len(set(map(format_of, call.weights))) == 1
    if all(map(serves, call.weights)) and call.norm_bias is None and (call.activation is None or fused_gate):
        from realizar_jax.ops.gpu.hopper import projection

        return projection.project(call)
    return project_apart(call, project, serves, fused.matmul)


def attend(call: Attend) -> Arrays:
    pairs = 0 if call.cos is None else call.cos.shape[-1]
    kernel = attention_kernel(
        AttentionKind(call.q.shape[-1], call.keys.dtype, pairs, call.scale, call.cap, call.window)
    )
    if kernel == "hopper" and call.q.shape[1] == 1:
        from realizar_jax.ops.gpu.hopper import attention

        return attention.attend(call)
    # Products in float16, like the cache, never widen it.
    return attend_unfused(call, jnp.float16 if kernel and call.options.precision == "fast" else jnp.float32)
