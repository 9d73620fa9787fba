"""What all layers of one pass share: which tokens are real, where they go, and how they turn."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.model.cache import Cache
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.model.rope import LongRope, frequencies
from realizar_jax.ops import Options
from realizar_jax.weights.packed import static


class Rotation(NamedTuple):
    cos: Float32[Array, "batch tokens pairs"] | None = None
    sin: Float32[Array, "batch tokens pairs"] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Context:
    real: Bool[Array, "batch tokens"]
    slots: Int32[Array, "batch tokens"]
    """Each token's place in the cache, and -1 on padding."""
    positions: Int32[Array, "batch tokens"]
    rotation: Rotation
    sliding_rotation: Rotation
    """For the layers with a window."""
    config: Config = static()
    options: Options = static()


def context(
    model: Model,
    mask: Bool[Array, "batch tokens"],
    cache: Cache | None = None,
    positions: Int32[Array, "batch tokens"] | None = None,
) -> Context:
    """Place the real tokens after those that the cache holds. A token's position is its slot, unless given."""
    config, counts = model.config, jnp.cumsum(mask, -1, dtype=jnp.int32)
    slots = jnp.where(mask, counts - 1 + (0 if cache is None else cache.position[:, None]), -1)
    positions = slots if positions is None else positions.astype(jnp.int32)
    reach = jnp.where(mask, positions + 1, 0).max(-1)[:, None, None] if cache is None else cache.length
    rotation = _rotation(config, positions, reach)
    base = config.sliding_rope_base
    sliding = rotation if base is None else _turn(positions, frequencies(base, config.rope_pairs))
    return Context(mask, slots, positions, rotation, sliding, config, model.options)


def _rotation(config: Config, positions: jax.Array, reach: jax.Array | int) -> Rotation:
    """`reach` is how long a row can get. It never changes for a cache, so cached keys stay valid."""
    base, pairs, scaling = config.rope_base, config.rope_pairs, config.rope_scaling
    if base is None:
        return Rotation()
    if scaling is None:
        return _turn(positions, frequencies(base, pairs))
    rates = jnp.asarray(frequencies(base, pairs, scaling.divisors(base, pairs)))
    if isinstance(scaling, LongRope):
        rates = jnp.where(reach > scaling.original_length, frequencies(base, pairs, scaling.long), rates)
    return _turn(positions, rates, scaling.magnitude)


def _turn(positions: jax.Array, rates: jax.typing.ArrayLike, magnitude: float = 1.0) -> Rotation:
    angles = positions.astype(jnp.float32)[..., None] * rates
    return Rotation(jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude)
