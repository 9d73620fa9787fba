"""Normalisation. Kernels fuse it into the operation that follows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from realizar_jax.ops.sums import ordered_sum


def rms_norm(
    x: Float32[Array, "... width"], scale: Float32[Array, " width"], epsilon: float, *, ordered: bool = False
) -> jax.Array:
    """Divide by the root mean square of the last axis, then multiply by `scale`. `ordered` is as in `ordered_sum`."""
    squares = ordered_sum(x * x) if ordered else jnp.sum(x * x, -1, keepdims=True)
    return x * jax.lax.rsqrt(squares / x.shape[-1] + epsilon) * scale


def layer_norm(x: Float32[Array, "... width"], scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    return rms_norm(x - x.mean(-1, keepdims=True), scale, epsilon) + bias
