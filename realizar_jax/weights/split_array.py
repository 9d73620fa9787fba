"""A matrix of which each device along a mesh's `model` axis holds a part."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.host import Columns, HostWeight, stored_shape
from realizar_jax.weights.packed import PackedArray, Weight, WrappedArray, as_float32, static, take_rows
from realizar_jax.weights.rearranged import RearrangedArray
from realizar_jax.weights.split import Cover, Split, cover, on_every_host, taken

OUTPUTS, INPUTS = 0, -1
"""The axes that can be split. The first is also that of a stack's experts."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class SplitArray(WrappedArray):
    """`data` is a weight with the shape of one part, whose arrays hold all the parts along their first axis."""

    layout = "split"
    axis: int = static()
    split: Split = static()
    columns: Columns | None = static()

    @property
    def cover(self) -> Cover:
        return cover(self.split, self.format.block, self.columns)

    @property
    def part_shape(self) -> tuple[int, ...]:
        """As it is stored."""
        stored = stored_shape(self.shape, self.type)
        return (self.split.room, *stored[1:]) if self.axis == OUTPUTS else (*stored[:-1], self.cover.met.shape[1])

    def cut(self, whole: HostWeight, part: int) -> HostWeight:
        """One part as it is stored, with no other byte read."""
        if self.axis == OUTPUTS:
            return HostWeight(self.type, taken(whole.data, self.split.items[part], 0))
        blocks = whole.data.reshape(len(whole.data), -1, self.format.block_bytes // whole.data.itemsize)
        return HostWeight(self.type, taken(blocks, self.cover.blocks[part], 1).reshape(len(blocks), -1))

    def own(self) -> Weight:
        """Within `shard_map`, this device's part."""
        if self.axis == INPUTS and not self.cover.is_aligned:
            return RearrangedArray(self.data, self.type, (self.shape[0], self.split.room), self.cover)
        if self.axis == OUTPUTS and self.columns:
            return RearrangedArray(self.data, self.type, (self.split.room, *self.shape[1:]), self.columns)
        return self.data

    def check(self) -> None:
        """No kernel takes it whole."""

    def dequantize(self) -> Float32[Array, "*stack outputs inputs"]:
        values = jax.vmap(as_float32)(self._stacked())
        if self.axis == INPUTS:
            return self._side_by_side(values)
        return self._in_order(self.split.joined(jax.lax.collapse(values, 0, 2), 0))

    def take(self, rows: Int32[Array, " count"]) -> Float32[Array, "count inputs"]:
        if self.axis == INPUTS:
            return self._side_by_side(jax.vmap(take_rows, (0, None))(self._stacked(), rows))
        each = self.rows // self.shape[0]
        owners, places = jnp.divmod(jnp.asarray(self.split.places)[rows // each], self.split.room)

        def if_owned(weight: Weight, part: jax.Array) -> jax.Array:
            matrix = weight if isinstance(weight, PackedArray) else jax.lax.collapse(weight, 0, -1)
            return jnp.where((owners == part)[:, None], take_rows(matrix, places * each + rows % each), 0)

        return self._in_order(jax.vmap(if_owned)(self._stacked(), jnp.arange(self.split.parts)).sum(0))

    def file_bytes(self) -> np.ndarray:
        stacked = jax.tree.map(on_every_host, self.data)
        stacked = dataclasses.replace(self, data=stacked)._stacked()
        parts = [jax.tree.map(lambda array, part=part: array[part], stacked) for part in range(self.split.parts)]
        raws = [part.file_bytes() if isinstance(part, PackedArray) else part.view(np.uint8) for part in parts]
        if self.axis == OUTPUTS:
            return self.split.joined(np.stack(raws).reshape(self.split.items.size, -1), 0).reshape(self.rows, -1)
        blocks = np.hstack(raws).reshape(self.rows, -1, FORMATS[self.type].block_bytes)
        held, first = np.unique(self.cover.blocks, return_index=True)
        return blocks.take(first[held >= 0], 1).reshape(self.rows, -1)

    def _stacked(self) -> Any:
        return jax.tree.map(lambda array: array.reshape(self.split.parts, -1, *array.shape[1:]), self.data)

    def _side_by_side(self, values: Float32[Array, "parts rows held"]) -> Float32[Array, "rows inputs"]:
        return taken(jax.lax.collapse(values.swapaxes(0, 1), 1), self.cover.places, 1)

    def _in_order(self, values: jax.Array) -> jax.Array:
        return self.columns.restored(values) if self.columns else values
