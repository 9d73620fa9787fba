"""What the model remembers of the tokens seen so far, as an explicit value."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int32

from realizar_jax.errors import InputError
from realizar_jax.model.cache_layers import (
    SLACK,
    CacheLayout,
    LayerCache,
    Recurrent,
    layer_specs,
    layer_types,
    layer_windows,
)
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.placement import count_parts
from realizar_jax.model.rope import LongRope
from realizar_jax.model.splits import Heads
from realizar_jax.model.values import as_array, as_count, is_traced, select_rows, where_rows
from realizar_jax.ops import Options, storage
from realizar_jax.ops.mesh import laid_out, whole_specs
from realizar_jax.weights.packed import static

ENDLESS = 2**31 - 2**25
"""Where a ring ends. A little below what int32 holds, so that the tokens that would pass it can be counted."""
_SPOILT = -(2**30)  # The position of a row after a mistake under jit. Its logits are NaN from then on.


class Snapshot(NamedTuple):
    """What a cache needs to go back to an earlier moment. It holds no keys or values."""

    position: Int32[Array, " batch"]
    states: tuple[Recurrent | None, ...]
    tokens: Int32[Array, "batch length"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cache:
    """Every array has one row for each sequence. No method changes a cache: each gives a new one."""

    layers: tuple[LayerCache, ...]
    position: Int32[Array, " batch"]
    """How many tokens each row has read. Padding does not count."""
    tokens: Int32[Array, "batch length"]
    """The id in each slot, modulo `length`. It is -1 for embeddings and in empty slots."""
    peak: Int32[Array, " batch"]
    """The highest position that each row has had, which says what a ring has overwritten."""
    reach: Int32[Array, " batch"] | None
    """For LongRoPE: the original length if a row turns by the short divisors, and so must end there."""
    layout: CacheLayout = static()

    @property
    def length(self) -> int:
        """How many tokens each row has room for."""
        return self.layout.length

    @property
    def window(self) -> int | None:
        return self.layout.window

    @property
    def dtype(self) -> jnp.dtype:
        """Of the keys and values."""
        stored = (layer.keys.dtype for layer in self.layers if not isinstance(layer, Recurrent))
        return next(stored, jnp.dtype(jnp.float32))

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer, Recurrent) for layer in self.layers)

    @property
    def limit(self) -> Any:
        """The highest position that a row can reach: a number, or one for each row."""
        if self.window is not None:
            return ENDLESS
        return self.length if self.reach is None else self.reach.clip(max=self.length)

    @property
    def earliest(self) -> Int32[Array, " batch"]:
        """The lowest position that each row can roll back to without a snapshot."""
        return self.position if self.is_recurrent else _earliest_kept(self)

    def select(self, rows: Any) -> Self:
        """The rows with these indices, in any order and as often as you like, or those where a mask is true."""
        count, rows = len(self.position), as_array("rows", rows)
        if rows.dtype == bool and rows.shape == (count,) and not is_traced(rows):
            rows = np.flatnonzero(rows)
        if rows.ndim > 1 or not rows.size or not jnp.issubdtype(rows.dtype, jnp.integer):
            raise InputError(f"rows must be at least one index, or outside jit a mask for the cache's {count} rows")
        if not is_traced(rows) and not -count <= np.min(np.asarray(rows)) <= np.max(np.asarray(rows)) < count:
            raise InputError(f"the cache has {count} rows, and so not all of {np.asarray(rows).tolist()}")
        return _select(self, rows.reshape(-1))

    def fork(self, count: int) -> Self:
        """Each row `count` times in a row."""
        return self.select(np.repeat(np.arange(len(self.position)), as_count("count", count)))

    def grown(self, length: int) -> Self:
        """The same rows with room for at least `length` tokens. A ring needs no more."""
        if as_count("length", length) <= self.length or self.window is not None:
            return self
        return _grown(self, replace(self.layout, length=int(length)))

    @staticmethod
    def join(caches: Iterable["Cache"]) -> "Cache":
        """The rows of all, with the room of the longest."""
        caches = list(caches) if isinstance(caches, Iterable) else []
        if not caches or not all(isinstance(cache, Cache) for cache in caches):
            raise InputError("join takes a list of one or more caches")
        longest = max(cache.length for cache in caches)
        caches = [cache.grown(longest) for cache in caches]
        if len({_kind(cache) for cache in caches}) > 1:
            raise InputError("caches that are joined must be of one model, and alike in dtype, window, sinks and slack")
        return _joined(caches)

    def snapshot(self) -> Snapshot:
        """This moment, for `rollback`. It stays valid when the cache is donated."""
        return jax.tree.map(jnp.copy, Snapshot(self.position, _states(self), self.tokens))

    def rollback(self, back: Any) -> Self:
        """Take back a number of tokens, or one number for each row, or all since a `Snapshot`.

        Recurrent state goes back only to a snapshot, and a ring only as far as its slack. Under jit, where a row
        that cannot go back cannot raise either, its logits are NaN from then on.
        """
        possible: Any
        if isinstance(back, Snapshot):
            target, possible = back.position, _follows(self, back)
        else:
            count = as_array("the number of tokens to take back", back)
            if count.shape not in ((), self.position.shape) or not jnp.issubdtype(count.dtype, jnp.integer):
                raise InputError(
                    f"rollback takes a snapshot, or an integer for all or each of {len(self.position)} rows"
                )
            if self.is_recurrent and (is_traced(count) or count.any()):
                raise InputError("recurrent state goes back only to a snapshot: pass what `snapshot()` gave earlier")
            target, possible = self.position - count.clip(-1, ENDLESS), True
        earliest = _earliest_kept(self)
        possible &= (earliest <= target) & (target <= self.position)
        if not is_traced(possible) and not possible.all():
            row = int(jnp.argmin(possible))
            if earliest[row] <= target[row] <= self.position[row]:
                raise InputError(f"row {row} of the snapshot has other tokens than the cache")
            raise InputError(
                f"row {row} can go back from {self.position[row]} to {earliest[row]}, not to {target[row]}"
            )
        cache = self.restored(back, possible) if isinstance(back, Snapshot) else self.cut(target)
        return replace(cache, position=jnp.where(possible, cache.position, _SPOILT))

    # The methods from here on check nothing.

    def cut(self, position: Any, earlier_tokens: Any = -1) -> Self:
        """Back at that position, if the layers allow it. A ring gets overwritten ids back from `earlier_tokens`."""
        slots = storage.slot_at(jnp.arange(self.length), self.position[:, None] - 1, self.length)
        tokens = jnp.where(slots >= position[:, None], earlier_tokens, self.tokens)
        return replace(self, position=position.astype(jnp.int32), tokens=tokens)

    def restored(self, snapshot: Snapshot, rows: Bool[Array, " batch"]) -> Self:
        pairs = zip(snapshot.states, self.layers, strict=True)
        layers = tuple(now if then is None else where_rows(rows, then, now) for then, now in pairs)
        then = snapshot.position, _padded(snapshot.tokens, self.length)
        position, tokens = where_rows(rows, then, (self.position, self.tokens))
        return replace(self, layers=layers, position=position, tokens=tokens)

    def emptied(self, rows: Bool[Array, " batch"]) -> Self:
        blank = jax.tree.map(jnp.zeros_like, self.snapshot())
        return replace(self.restored(blank._replace(tokens=blank.tokens - 1), rows), peak=jnp.where(rows, 0, self.peak))

    def extended(self, layers: Iterable[LayerCache], tokens: jax.Array | None, slots: jax.Array) -> Self:
        """The cache after a pass, from each layer's result, the ids if there were any, and the context's slots."""
        position = self.position + (slots != -1).sum(-1, dtype=jnp.int32)
        kept = (slots >= 0) & (slots >= position[:, None] - self.length)
        places = jnp.arange(len(slots))[:, None], jnp.where(kept, slots % self.length, self.length)
        ids = self.tokens.at[places].set(-1 if tokens is None else tokens.astype(jnp.int32), mode="drop")
        return replace(self, layers=tuple(layers), position=position, tokens=ids, peak=jnp.maximum(self.peak, position))

    def specs(self, mesh: Mesh) -> Self:
        return replace(whole_specs(self), layers=tuple(layer_specs(layer, mesh) for layer in self.layers))

    def __repr__(self) -> str:
        room = f"room for {self.length} tokens" if self.window is None else f"a ring with a window of {self.window}"
        return f"Cache({len(self.layers)} layers, {room}, at {self.position})"


@jax.tree_util.register_static
@dataclass(frozen=True)
class DroppedCache:
    """Stands for the cache of more rows than there were slots. None would pass for an empty one, and lose the past."""

    rows: int


def init_cache(
    model: Model,
    batch: int,
    length: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    window: int | None = None,
    sinks: int = 0,
) -> Cache:
    """An empty cache beside the model, with room for `length` tokens in each of `batch` rows.

    Args:
        dtype: Of keys and values: float32, float16, bfloat16 or int8. The default follows the precision.
        window: Makes a ring that never fills, in which a token sees this many, its own included. Any `length` beyond
            the window and the sinks is slack to roll back into.
        sinks: How many of the first tokens stay in sight as well.
    """
    check_model(model)
    batch, sinks = as_count("a cache's batch", batch), as_count("sinks", sinks, least=0)
    if window is None:
        if sinks:
            raise InputError("sinks are for a ring: pass window= too")
        length = as_count("a cache's length", length)
    else:
        window = as_count("window", window)
        ring = max(0 if length is None else as_count("a cache's length", length) - sinks, window + SLACK)
        length = storage.whole_blocks(sinks) + storage.whole_blocks(ring)
    layout = CacheLayout(length, layer_windows(model.config), window, sinks, heads_of(model))
    return empty_cache(model, batch, layout, as_cache_dtype(dtype, model.options))


def as_cache_dtype(dtype: DTypeLike | None, options: Options) -> jnp.dtype:
    if dtype is None:
        return options.cache_dtype
    if found := [each for each in map(jnp.dtype, storage.CACHE_DTYPES) if each == dtype]:
        return found[0]
    raise InputError(f"a cache's dtype must be one of {', '.join(storage.CACHE_DTYPES)}, not {dtype!r}")


def empty_cache(model: Model, batch: int, layout: CacheLayout, dtype: jnp.dtype) -> Cache:
    return _zeros(jax.tree.leaves(model.embedding)[0], model.config, batch, layout, dtype, model.mesh)


def heads_of(model: Model) -> Heads | None:
    parts = count_parts(model.mesh)
    return None if parts == 1 else Heads.of(model.config, parts)


def reach_for(config: Config, needed: Any) -> Any:
    """`Cache.reach` for rows that may get that long."""
    if not isinstance(scaling := config.rope_scaling, LongRope):
        return None
    return (needed > scaling.original_length) * np.int32(ENDLESS - scaling.original_length) + np.int32(
        scaling.original_length
    )


def check_cache(model: Model, cache: Cache, batch: int) -> None:
    """Refuse a cache that was made for another model or batch."""
    if isinstance(cache, DroppedCache):
        raise InputError(f"that call ran in fewer slots than rows, and kept no cache: give it slots={cache.rows}")
    if not isinstance(cache, Cache):
        raise InputError(f"cache must come from init_cache, and is {type(cache).__name__}")
    config = model.config
    if len(cache.layers) != config.layers:
        raise InputError(f"the cache was made for another model, with {len(cache.layers)} layers")
    if cache.position.shape != (batch,):
        raise InputError(f"the cache has {cache.position.size} rows and the input has {batch}")
    if cache.layout.layer_windows != layer_windows(config) or (cache.reach is None) != (reach_for(config, 1) is None):
        raise InputError("the cache was made for another model, with other windows or another RoPE")
    if cache.layout.heads != heads_of(model) or _are_apart(cache.position, model.final_norm):
        raise InputError("the cache is on other devices than the model: use place(cache, model.device)")
    for index, (layer, shapes) in enumerate(zip(cache.layers, _shapes(config, cache.layout, batch), strict=True)):
        if (found := (layer[0].shape, layer[1].shape)) != shapes:
            raise InputError(f"the cache was made for another model: layer {index} holds {found[0]}, {found[1]}")


def _are_apart(*arrays: Any) -> bool:
    placed = [each for each in arrays if not is_traced(each) and getattr(each, "committed", False)]
    return len(placed) == 2 and placed[0].sharding.device_set != placed[1].sharding.device_set


@functools.lru_cache(maxsize=64)
def _shapes(config: Config, layout: CacheLayout, batch: int) -> list[tuple[tuple[int, ...], ...]]:
    return [tuple(array.shape for array in layer) for layer in layer_types(config, layout, batch, jnp.dtype("float32"))]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5), keep_unused=True)
def _zeros(beside: jax.Array, config: Config, batch: int, layout: CacheLayout, dtype: jnp.dtype, mesh: Any) -> Cache:
    """`beside` is there for its device, which jit gives to the results."""
    start = jnp.zeros(batch, jnp.int32)
    cache = Cache(
        layers=jax.tree.map(jnp.zeros_like, layer_types(config, layout, batch, dtype)),
        position=start,
        tokens=jnp.full((batch, layout.length), -1, jnp.int32),
        peak=start,
        reach=reach_for(config, start + (layout.length if layout.window is None else layout.sinks + layout.window)),
        layout=layout,
    )
    return laid_out(cache, mesh)


@jax.jit
def _select(cache: Cache, rows: jax.Array) -> Any:
    chosen, count = select_rows(cache, rows), len(cache.position)
    return replace(chosen, position=jnp.where((rows >= -count) & (rows < count), chosen.position, _SPOILT))


@functools.partial(jax.jit, static_argnames="layout")
def _grown(cache: Cache, layout: CacheLayout) -> Any:
    """A layer that becomes a ring has not yet reached its end, so its slots stay in their places."""

    def grow(layer: LayerCache, window: int | None) -> LayerCache:
        if isinstance(layer, Recurrent):
            return layer
        padding = ((0, 0), (0, 0), (0, layout.span(window).room - layer.keys.shape[2]), (0, 0))
        return jax.tree.map(lambda array: jnp.pad(array, padding), layer)

    tokens = _padded(cache.tokens, layout.length)
    return replace(cache, layers=tuple(map(grow, cache.layers, layout.layer_windows)), tokens=tokens, layout=layout)


@jax.jit
def _joined(caches: list[Cache]) -> Cache:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *caches)


def _kind(tree: Any) -> Any:
    """All but the number of rows and the values."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((leaf.shape[1:], leaf.dtype) for leaf in leaves)


def _earliest_kept(cache: Cache) -> jax.Array:
    """The lowest position whose window every ring still holds."""
    layers = zip(cache.layers, cache.layout.layer_windows, strict=True)
    earliest = jnp.zeros_like(cache.peak)
    for span in {cache.layout.span(window) for layer, window in layers if not isinstance(layer, Recurrent)}:
        if span.ring and span.window:
            slack = span.room - storage.whole_blocks(span.sinks) - span.window + 1
            earliest = jnp.maximum(earliest, jnp.where(cache.peak > span.room, cache.peak - slack, 0))
    return earliest


def _follows(cache: Cache, snapshot: Snapshot) -> jax.Array:
    """For each row, whether the cache still has the tokens that led to the snapshot."""
    shape, alike = snapshot.tokens.shape, _kind(snapshot.states) == _kind(_states(cache))
    if not alike or shape[0] != len(cache.position) or shape[1] > cache.length:
        raise InputError("the snapshot is of another cache")
    kept = cache.cut(snapshot.position).tokens
    return ((kept == _padded(snapshot.tokens, cache.length)) | (kept < 0)).all(-1)


def _states(cache: Cache) -> tuple[Recurrent | None, ...]:
    return tuple(layer if isinstance(layer, Recurrent) else None for layer in cache.layers)


def _padded(tokens: jax.Array, length: int) -> jax.Array:
    return jnp.pad(tokens, ((0, 0), (0, length - tokens.shape[1])), constant_values=-1)
