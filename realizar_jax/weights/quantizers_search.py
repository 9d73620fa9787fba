"""The search for the scales and minima of the K types.

Each group tries several grids of levels and refits each by least squares. The block's `d` and `dmin` are set by
the largest of the winners. Each group then tries the integer factors around its winner, on the values they decode to.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from realizar_jax.weights.formats import Integers, LinearFormat

SLICE = 2**16
"""The most weights in one search, so that it compiles once a type and works within a core's cache."""

type PerGroup = Float32[Array, "groups blocks"]
type Candidates = Float32[Array, "candidates groups blocks"]

# Grids with a minimum: how many levels more than there are span a group, and how far below it the lowest lies.
_GRIDS = (
    *((extra, 0.0) for extra in (0.0, -1.0, -0.8, -0.6, -0.45, -0.3, -0.15, 0.15, 0.3, 0.45, 0.6, 0.8, 1.0)),
    (-0.3, 0.3),
    (-0.6, 0.3),
)
# Grids with none: how many levels short of the lowest the value of greatest magnitude lies.
_SHORTFALLS = (0.0, -0.6, -0.3, 0.3, 0.6, 1.0, 1.4, 1.8, 2.2, 2.6, 3.0, 3.5)
_NEIGHBOURS = (0.0, -1.0, 1.0)
_LEAST_HALF, _LEAST_NORMAL_HALF = 2.0**-24, 2.0**-14
# Overflows the `d` of any type, but not the float32 sums that lead to it.
_TOO_LARGE = 2.0**29


class Blocks(NamedTuple):
    """What blocks hold before their bits are packed. The last axis counts blocks, which keeps inner loops long."""

    codes: np.ndarray
    halves: dict[str, np.ndarray]
    factors: np.ndarray | None = None


def search(format: LinearFormat, blocks: np.ndarray) -> Blocks:
    """For `float32[blocks, format.block]`, at most `SLICE` values in all."""
    padded = np.pad(blocks, ((0, SLICE // format.block - len(blocks)), (0, 0)))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        found = _search(format, padded)
    return Blocks(*jax.tree.map(lambda part: np.asarray(part)[..., : len(blocks)], found))


@dataclass(frozen=True)
class _Groups:
    """Weights that decode as `scale * level - minimum`. Each vector lane works on a group of its own."""

    values: Float32[Array, "group groups blocks"]
    importance: Float32[Array, "group groups blocks"]
    lowest: int
    highest: int

    def levels(self, values: Array, scale: Array, minimum: Array | int) -> Array:
        return jnp.clip(jnp.round((values + minimum) * _divided(1, scale)), self.lowest, self.highest)

    def sums(self, terms: Callable[[Array], tuple[Array, ...]]) -> tuple[Array, ...]:
        """Each term's weighted sum over a group. XLA runs this loop several times faster than a reduction."""

        def add(totals: tuple[Array, ...], item: tuple[Array, Array]) -> tuple[tuple[Array, ...], None]:
            value, importance = item
            return tuple(total + importance * term for total, term in zip(totals, terms(value), strict=True)), None

        zeros = tuple(map(jnp.zeros_like, terms(self.values[0])))
        return jax.lax.scan(add, zeros, (self.values, self.importance))[0]

    def error(self, scale: Candidates, minimum: Candidates | int) -> Candidates:
        return self.sums(lambda x: ((scale * self.levels(x, scale, minimum) - minimum - x) ** 2,))[0]


@functools.partial(jax.jit, static_argnames="format")
def _search(format: LinearFormat, values: Float32[Array, "blocks block"]) -> tuple[Array, dict[str, Array], Array]:
    assert format.factors
    x = values.clip(-_TOO_LARGE, _TOO_LARGE).reshape(len(values), -1, format.group).T
    lowest, highest = (limit - format.zero for limit in _limits(format.codes))
    groups = _Groups(x, _importance(format, x), lowest, highest)
    choose = _with_minima if format.has_minimum else _without_minima
    halves, factors, levels = choose(groups, *_limits(format.factors))
    codes = (levels + format.zero).astype(jnp.uint8).swapaxes(0, 1).reshape(format.block, -1)
    return codes, halves, factors.astype(jnp.int8).view(jnp.uint8)


def _importance(format: LinearFormat, x: Array) -> Array:
    """Errors in large weights cost a model more. Plain squared error diverges further on real models."""
    mean_square = jnp.mean(x * x, 0)
    return jnp.abs(x) + jnp.sqrt(mean_square) if format.has_minimum else x * x + 0.05 * mean_square


def _with_minima(groups: _Groups, least: int, most: int) -> tuple[dict[str, Array], Array, Array]:
    scale, minimum = _fit_scale_and_minimum(groups)
    d, dmin = _unit(scale.max(0), most), _unit(minimum.max(0), most)
    scale_move, minimum_move = _as_candidates(tuple(itertools.product(_NEIGHBOURS, repeat=2)))
    scales = jnp.clip(jnp.round(_divided(scale, d)) + scale_move, least, most)
    # Moving the minimum with the scale keeps the middle of the grid in place.
    centred = minimum + (d * scales - scale) * groups.highest / 2
    minima = jnp.clip(jnp.round(_divided(centred, dmin)) + minimum_move, least, most)
    scales, minima = _best(groups.error(d * scales, dmin * minima), scales, minima)
    levels = groups.levels(groups.values, d * scales, dmin * minima)
    return {"d": d, "dmin": dmin}, jnp.concatenate([scales, minima]), levels


def _without_minima(groups: _Groups, least: int, most: int) -> tuple[dict[str, Array], Array, Array]:
    scale = _fit_scale(groups)
    d = _unit(_extreme(scale), least)
    scales = jnp.clip(jnp.round(_divided(scale, d)) + _as_candidates(_NEIGHBOURS), least, most)
    (scales,) = _best(groups.error(d * scales, 0), scales)
    return {"d": d}, scales, groups.levels(groups.values, d * scales, 0)


def _fit_scale_and_minimum(groups: _Groups) -> tuple[PerGroup, ...]:
    """Neither can be negative, since a block's factors are unsigned."""
    low, high = jnp.minimum(groups.values.min(0), 0), groups.values.max(0)
    extra, below = _as_candidates(_GRIDS)
    step = (high - low) / (groups.highest + extra)

    def moments(x: Array) -> tuple[Array, ...]:
        q = groups.levels(x, step, below * step - low)
        return q, q * q, q * (x - low)

    # Fit `x - low` as `scale * q + shift`. Measuring from `low` keeps the sums from cancelling.
    q, qq, qx = groups.sums(moments)
    n, x = groups.sums(lambda x: (jnp.ones_like(x), x - low))
    # With every weight on one level, the determinant is only rounding noise.
    determinant = qq * n - q * q
    shift = jnp.minimum(jnp.where(determinant > 1e-5 * qq * n, (qq * x - q * qx) / determinant, 0), -low)
    scale = _divided(qx - shift * q, qq)
    explained = scale * scale * qq + shift * (2 * x - shift * n)
    # The first grid spans the group exactly. Another must beat it by more than rounding noise.
    return _best(-explained.at[0].multiply(1 + 2e-6), scale, -low - shift)


def _fit_scale(groups: _Groups) -> PerGroup:
    step = _extreme(groups.values) / (groups.lowest + _as_candidates(_SHORTFALLS))

    def moments(x: Array) -> tuple[Array, ...]:
        q = groups.levels(x, step, 0)
        return q * q, q * x

    qq, qx = groups.sums(moments)
    scale = _divided(qx, qq)
    return _best(-scale * qx, scale)[0]


def _unit(largest: Array, factor: int) -> Array:
    """The float16 that `factor` multiplies to `largest`, or infinity if there is none."""
    size = jnp.abs(largest / factor)
    # Subnormals are coarse: round up where the nearest would need a larger factor than there is.
    quanta = size / _LEAST_HALF
    quanta = jnp.maximum(jnp.round(quanta), jnp.ceil(quanta * abs(factor) / (abs(factor) + 0.5)))
    # XLA may drop a conversion to float16 and back, and `reduce_precision` has no subnormals.
    half = jnp.where(size < _LEAST_NORMAL_HALF, quanta * _LEAST_HALF, jax.lax.reduce_precision(size, 5, 10))
    return jnp.copysign(half, largest * factor)


def _best(error: Candidates, *candidates: Candidates) -> tuple[PerGroup, ...]:
    """The candidates of least error, and the first of those that tie."""

    def keep(best: tuple[Array, ...], other: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
        return tuple(jnp.where(other[0] < best[0], new, old) for new, old in zip(other, best, strict=True)), None

    stacks = (error, *candidates)
    return jax.lax.scan(keep, tuple(stack[0] for stack in stacks), stacks)[0][1:]


def _as_candidates(table: tuple) -> Array:
    return jnp.asarray(table, jnp.float32).T[..., None, None]


def _limits(integers: Integers) -> tuple[int, int]:
    least = -(2 ** (integers.bits - 1)) if integers.signed else 0
    return least, least + 2**integers.bits - 1


def _extreme(x: Array) -> Array:
    """The value of greatest magnitude along the first axis."""
    low, high = x.min(0), x.max(0)
    return jnp.where(high > -low, high, low)


def _divided(numerator: Array | int, denominator: Array) -> Array:
    return jnp.where(denominator == 0, 0, numerator / denominator)
