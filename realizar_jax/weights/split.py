"""How a length, such as that of the heads or of an MLP, is shared among the devices of a mesh's `model` axis."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.weights.host import Columns

DATA, MODEL = "data", "model"


@dataclass(frozen=True)
class Split:
    """Each device has the same room, and zeros fill what it has no use for. Several may hold the same items."""

    length: int
    spans: tuple[tuple[range, ...], ...]
    """For each device, its items in each of the `rooms`."""
    rooms: tuple[int, ...]

    @classmethod
    def evenly(cls, length: int, parts: int, unit: int = 1) -> "Split":
        room = -(-length // (unit * parts)) * unit
        return cls(length, tuple((range(length)[part * room :][:room],) for part in range(parts)), (room,))

    def times(self, size: int) -> "Split":
        """Of items that are each `size` numbers."""
        spans = tuple(tuple(range(span.start * size, span.stop * size) for span in own) for own in self.spans)
        return Split(self.length * size, spans, tuple(room * size for room in self.rooms))

    def then(self, other: "Split") -> "Split":
        """Of this length followed by another."""
        moved = [[range(span.start + self.length, span.stop + self.length) for span in own] for own in other.spans]
        spans = tuple((*first, *second) for first, second in zip(self.spans, moved, strict=True))
        return Split(self.length + other.length, spans, self.rooms + other.rooms)

    @property
    def parts(self) -> int:
        return len(self.spans)

    @property
    def room(self) -> int:
        return sum(self.rooms)

    @functools.cached_property
    def items(self) -> np.ndarray:
        """`[parts, room]`, with -1 for zeros."""
        items, starts = np.full((self.parts, self.room), -1, np.int32), np.cumsum([0, *self.rooms])
        for row, own in zip(items, self.spans, strict=True):
            for start, span in zip(starts, own, strict=False):
                row[start : start + len(span)] = np.arange(span.start, span.stop)
        return items

    @functools.cached_property
    def places(self) -> np.ndarray:
        """Where each item first lies, counted through all the parts."""
        return np.unique(self.items, return_index=True)[1][-self.length :].astype(np.int32)

    def spread(self, x: Any, axis: int) -> Any:
        """From the whole length to all the parts, one after another."""
        return taken(x, self.items.ravel(), axis)

    def joined(self, x: Any, axis: int) -> Any:
        """The way back."""
        return taken(x, self.places, axis)

    def own(self, x: jax.Array, axis: int) -> jax.Array:
        """Within `shard_map`, this device's part of the whole length."""
        return jax.lax.dynamic_slice_in_dim(
            self.spread(x, axis), jax.lax.axis_index(MODEL) * self.room, self.room, axis
        )


@dataclass(frozen=True)
class Cover:
    """For a split of a matrix's columns: the blocks that each device holds, since none can be cut.

    A block that two devices share is held by both, and each meets the other's columns with zeros.
    """

    split: Split
    block: int
    columns: Columns | None

    @functools.cached_property
    def _stored(self) -> np.ndarray:
        """The stored column of each of the split's items."""
        order = np.arange(self.split.length)
        return taken(self.columns.restored(order) if self.columns else order, self.split.items, 0, fill=-1)

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        """`[parts, count]`, with -1 for blocks of zeros."""
        if self.block == 1:
            return self._stored
        held = [np.unique(own[own >= 0] // self.block) for own in self._stored]
        count = max(map(len, held))
        return np.stack([np.pad(own, (0, count - len(own)), constant_values=-1) for own in held])

    @functools.cached_property
    def met(self) -> np.ndarray:
        """For each column that a device holds, which of its activations meets it, or -1."""
        met = np.full((self.split.parts, self.blocks.shape[1] * self.block), -1, np.int32)
        for row, own, blocks in zip(met, self._stored, self.blocks, strict=True):
            (real,), place_of_block = np.nonzero(own >= 0), np.zeros(self.split.length, np.int32)
            place_of_block[blocks[blocks >= 0]] = np.flatnonzero(blocks >= 0)
            row[place_of_block[own[real] // self.block] * self.block + own[real] % self.block] = real
        return met

    @property
    def is_aligned(self) -> bool:
        """Whether each device's activations can meet its blocks as they are."""
        held = np.repeat(self.blocks >= 0, self.block, 1)
        as_they_are = np.where(held, np.arange(held.shape[1]), -1)
        return held.shape[1] == self.split.room and np.array_equal(self.met, as_they_are)

    @property
    def places(self) -> np.ndarray:
        """Where each of the matrix's columns lies, counted through what all the parts hold."""
        columns = np.where(self.met >= 0, np.take_along_axis(self.split.items, self.met.clip(0), 1), -1)
        return np.unique(columns, return_index=True)[1][-self.split.length :]

    def stored(self, values: Any) -> Any:
        """Within `shard_map`, this device's activations in the order of its columns."""
        return taken(values, jnp.asarray(self.met)[jax.lax.axis_index(MODEL)], -1)


cover = functools.lru_cache(maxsize=256)(Cover)


def taken(x: Any, indices: Any, axis: int, fill: int = 0) -> Any:
    """For NumPy and JAX arrays alike. An index of -1 gives `fill`."""
    if isinstance(indices, np.ndarray) and np.array_equal(indices, np.arange(len(indices))):
        return x if len(indices) == x.shape[axis] else x[(slice(None),) * (axis % x.ndim) + (slice(len(indices)),)]
    if not isinstance(x, np.ndarray):
        return jnp.take(x, jnp.where(indices < 0, x.shape[axis], indices), axis, fill_value=fill)
    before = (slice(None),) * (axis % x.ndim)
    found = x[*before, indices.clip(0)]
    found[*before, indices < 0] = fill
    return found


def on_every_host(array: Any, dtype: Any = None) -> np.ndarray:
    """If several hosts hold parts of it, all must call this."""
    if not getattr(array, "is_fully_addressable", True):
        array = jax.device_put(array, jax.NamedSharding(array.sharding.mesh, jax.P()))
    return np.asarray(array, dtype)
