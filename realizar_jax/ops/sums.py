"""A sum whose bits do not depend on the other rows."""

import functools
import operator

import jax
import jax.numpy as jnp

_PARTS = 8


def ordered_sum(x: jax.Array) -> jax.Array:
    """Over the last axis, which is kept. On a CPU, XLA's own sum picks its order by the size of the whole array."""
    return jax.lax.platform_dependent(x, cpu=_by_parts, default=lambda x: x.sum(-1, keepdims=True))


def _by_parts(x: jax.Array) -> jax.Array:
    while (size := x.shape[-1]) > 1:
        parts = min(size, _PARTS)
        x = functools.reduce(
            operator.add, jnp.split(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -size % parts)]), parts, -1)
        )
    return x
