"""Kernels for this platform."""

from jax.typing import DTypeLike

from realizar_jax.ops.attention import attend_unfused as attend
from realizar_jax.ops.options import Options
from realizar_jax.ops.projection import project_unfused as project
from realizar_jax.weights.packed import Weight

__all__ = ["attend", "attention_kernel", "matmul_kernel", "project"]


def matmul_kernel(weight: Weight, options: Options) -> str | None:
    return None


def attention_kernel(head_size: int, cache_dtype: DTypeLike) -> str | None:
    return None
