"""Normalisation. Kernels fuse it into the operation that follows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32


def rms_norm(x: Float32[Array, "... width"], scale: Float32[Array, " width"], epsilon: float) -> jax.Array:
    """Divide by the root mean square of the last axis, then multiply by `scale`."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * scale


def layer_norm(x: Float32[Array, "... width"], scale: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    return rms_norm(x - x.mean(-1, keepdims=True), scale, epsilon) + bias
