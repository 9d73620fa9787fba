"""What all layers of one pass share: which tokens are real, where they go, and how they turn."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.model.cache import Cache, heads_of
from realizar_jax.model.cache_layers import CacheLayout
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.model.rope import LongRope, RopeScaling, frequencies
from realizar_jax.ops import Options
from realizar_jax.weights.packed import static
from realizar_jax.weights.split import MODEL


class Rotation(NamedTuple):
    cos: Float32[Array, "batch tokens pairs"] | None = None
    sin: Float32[Array, "batch tokens pairs"] | None = None
    sink_cos: Float32[Array, "batch tokens pairs"] | None = None
    sink_sin: Float32[Array, "batch tokens pairs"] | None = None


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
    layout: CacheLayout = static()
    mesh: Mesh | None = static(default=None)
    parts: int = static(default=1)
    """Within a half that runs on a mesh, how many devices share its weights."""

    def summed(self, x: jax.Array) -> jax.Array:
        """Over the devices that each have a part of a product."""
        return x if self.parts == 1 else jax.lax.psum(x, MODEL)

    def routed(self, chosen: Int32[Array, "batch tokens active"], experts: int) -> dict[str, Any]:
        """Each token once for each of its experts. It is padding for those that are not among the `experts` here."""
        choice, real = jax.lax.collapse(chosen, 1), jnp.repeat(self.real, chosen.shape[-1], 1)
        if self.parts > 1:
            owners, choice = jnp.divmod(choice.clip(0, self.config.experts - 1), experts)
            real &= owners == jax.lax.axis_index(MODEL)
        return {"real": real, "choice": choice}


def context(
    model: Model,
    mask: Bool[Array, "batch tokens"],
    cache: Cache | None = None,
    positions: Int32[Array, "batch tokens"] | None = None,
) -> Context:
    """Place the real tokens after those that the cache holds. A token's position is its slot, unless given."""
    config, counts = model.config, jnp.cumsum(mask, -1, dtype=jnp.int32)
    layout = (
        CacheLayout(mask.shape[1], (None,) * config.layers, heads=heads_of(model)) if cache is None else cache.layout
    )
    slots = jnp.where(mask, counts - 1 + (0 if cache is None else cache.position[:, None]), -1)
    positions = slots if positions is None else positions.astype(jnp.int32)
    reach = jnp.where(mask, positions + 1, 0).max(-1) if cache is None else cache.reach
    rotation = _rotation(config, config.rope_base, config.rope_scaling, layout, positions, reach)
    base = config.sliding_rope_base
    sliding = rotation if base is None else _rotation(config, base, None, layout, positions, reach)
    return Context(mask, slots, positions, rotation, sliding, config, model.options, layout, model.mesh)


def _rotation(
    config: Config,
    base: float | None,
    scaling: RopeScaling | None,
    layout: CacheLayout,
    positions: jax.Array,
    reach: Any,
) -> Rotation:
    """`reach` is how long each row can get. It never changes for a cache, so cached keys stay valid."""
    if base is None:
        return Rotation()
    pairs, magnitude = config.rope_pairs, scaling.magnitude if scaling else 1.0

    def angles(positions: jax.Array, rates: np.ndarray) -> jax.Array:
        if layout.window is None:
            return positions.astype(jnp.float32)[..., None] * rates
        # Counted in integer fractions of a turn, which wrap, so a ring's angles are as exact far on as at the start.
        steps = np.round(rates.astype(np.float64) / math.tau * 2**32).astype(np.int64).astype(np.int32)
        return (positions[..., None] * steps).astype(jnp.float32) * (math.tau / 2**32)

    def turn(positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        turned = angles(positions, frequencies(base, pairs, scaling.divisors(base, pairs) if scaling else 1.0))
        if isinstance(scaling, LongRope):
            is_long = (reach > scaling.original_length)[:, None, None]
            turned = jnp.where(is_long, angles(positions, frequencies(base, pairs, scaling.long)), turned)
        return jnp.cos(turned) * magnitude, jnp.sin(turned) * magnitude

    if layout.window is None or not layout.sinks:
        return Rotation(*turn(positions))
    # The sinks seem to lie just before the window, and so at a distance that the model was trained on.
    return Rotation(*turn(positions), *turn(jnp.minimum(positions, layout.sinks + layout.window - 1)))
