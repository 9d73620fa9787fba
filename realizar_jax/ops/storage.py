"""Where attention keeps keys and values: in a line or a ring, as floats or as bytes with scales."""

import math
from typing import Any

import jax
import jax.numpy as jnp

CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8")
BLOCK = 64
"""A ring, and the room for the sinks before it, are whole blocks of this many slots."""
SCALE_DTYPE = jnp.dtype(jnp.bfloat16)
SMALLEST_SCALE = 1e-30


def whole_blocks(slots: int) -> int:
    return -(-slots // BLOCK) * BLOCK


def place_of(slots: jax.Array, length: int, sinks: int) -> jax.Array:
    """Where a ring of `length` places keeps each slot. The first blocks, which hold the sinks, are never reused."""
    fixed = whole_blocks(sinks)
    return jnp.where(slots < fixed, slots, fixed + (slots - fixed) % (length - fixed))


def slot_at(places: jax.Array, last: Any, length: int, sinks: int = 0) -> jax.Array:
    """The latest slot up to `last` that each place has held, or -1."""
    fixed = whole_blocks(sinks)
    return jnp.where(places > last, -1, jnp.where(places < fixed, places, last - (last - places) % (length - fixed)))


def byte_group(head_size: int) -> int:
    """How many of a head's bytes share a scale."""
    return math.gcd(head_size, 32)


def to_bytes(heads: jax.Array) -> tuple[jax.Array, jax.Array]:
    groups = heads.reshape(*heads.shape[:-1], -1, byte_group(heads.shape[-1]))
    scales = jax.lax.reduce_precision(jnp.abs(groups).max(-1) * (1 / 127), exponent_bits=8, mantissa_bits=7)
    codes = jnp.round(groups / jnp.maximum(scales, SMALLEST_SCALE)[..., None])
    return codes.reshape(heads.shape).astype(jnp.int8), scales.astype(SCALE_DTYPE)


def from_bytes(codes: jax.Array, scales: jax.Array) -> jax.Array:
    return codes * jnp.repeat(scales.astype(jnp.float32), byte_group(codes.shape[-1]), -1)
