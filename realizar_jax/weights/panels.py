"""The CPU layout: 32 rows interleaved, so that one vector load gives the same few columns of many rows.

A panel holds its rows' blocks in order. Within a block each field is cut into words of four bytes (fewer if it is
shorter), and every word is stored for all 32 rows before the next. A kernel reads a panel once, front to back, with
one row in each lane, and never has to sum across lanes.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from realizar_jax.weights.formats import BlockFormat, FloatFormat, Format
from realizar_jax.weights.packed import PACKING_BYTES, PackedArray, count_rows
from realizar_jax.weights.unpack import split_fields, unpack_blocks

PANEL_ROWS = 32
WORD_BYTES = 4
_FEW_ROWS = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class PanelArray(PackedArray):
    """`data` is `uint8[panels, blocks, 32 * block_bytes]`, or floats `[panels, words, 32, values_per_word]`."""

    layout = "panels"

    @classmethod
    def storage(cls, format: Format, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        panels, columns = -(-count_rows(shape) // PANEL_ROWS), shape[-1]
        if isinstance(format, FloatFormat):
            per_word = _float_word_bytes(format) // format.block_bytes
            return jax.ShapeDtypeStruct((panels, columns // per_word, PANEL_ROWS, per_word), format.dtype)
        return jax.ShapeDtypeStruct((panels, columns // format.block, PANEL_ROWS * format.block_bytes), np.uint8)

    def dequantize(self) -> Float32[Array, "*stack outputs inputs"]:
        return self._values(self._rows(jnp)).reshape(self.shape)

    def take(self, rows: Int32[Array, " count"]) -> Float32[Array, "count inputs"]:
        panels, lanes = jnp.divmod(rows, PANEL_ROWS)
        if isinstance(self.format, FloatFormat):
            return self._values(self.data[panels, :, lanes])
        offsets = jnp.asarray(_byte_offsets(self.format))[lanes]
        if len(rows) <= _FEW_ROWS:  # XLA would wake a thread for the other gather, at every step of a user's loop.
            return self._values(jnp.take_along_axis(self.data[panels], offsets[:, None], 2, mode="promise_in_bounds"))
        return self._values(self.data[panels[:, None], :, offsets].swapaxes(1, 2))

    def file_bytes(self) -> np.ndarray:
        rows = self._rows(np)
        if isinstance(self.format, BlockFormat):
            rows = self.format.to_file(rows)
        return np.ascontiguousarray(rows).reshape(self.rows, -1).view(np.uint8)

    def _rows(self, xp: Any) -> Any:
        data = xp.asarray(self.data)
        rows = data.swapaxes(1, 2) if isinstance(self.format, FloatFormat) else _deinterleave(self.format, data, xp)
        return rows.reshape(-1, *rows.shape[2:])[: self.rows]

    def _values(self, rows: jax.Array) -> jax.Array:
        if isinstance(self.format, BlockFormat):
            rows = unpack_blocks(self.format, split_fields(self.format, rows), jnp)
        return rows.reshape(len(rows), self.shape[-1]).astype(jnp.float32)


def pack_panels(
    format: Format, shape: tuple[int, ...], raw: np.ndarray, allocate_zeros: Callable[[int], np.ndarray]
) -> np.ndarray:
    """A matrix's file bytes as the `data` of a `PanelArray`. Rows of zeros fill up the last panel."""
    rows = raw.reshape(count_rows(shape), -1)
    panel_bytes = PANEL_ROWS * rows.shape[1]
    panels = allocate_zeros(-(-count_rows(shape) // PANEL_ROWS) * panel_bytes).reshape(-1, panel_bytes)
    step = max(1, PACKING_BYTES // panel_bytes)
    for first in range(0, len(panels), step):
        source = rows[first * PANEL_ROWS : (first + step) * PANEL_ROWS]
        if spare := -len(source) % PANEL_ROWS:
            source = np.pad(source, ((0, spare), (0, 0)))
        _interleave(format, source.reshape(-1, PANEL_ROWS, rows.shape[1]), panels[first : first + step])
    storage = PanelArray.storage(format, shape)
    return panels.view(storage.dtype).reshape(storage.shape)


def _float_word_bytes(format: FloatFormat) -> int:
    """Processors widen a run of float16 in one step, and take bfloat16 in pairs."""
    return format.block_bytes if format.name == "F16" else WORD_BYTES


def _in_panel(span: slice) -> slice:
    return slice(span.start * PANEL_ROWS, span.stop * PANEL_ROWS)


def _interleave(format: Format, source: np.ndarray, panels: np.ndarray) -> None:
    count = len(panels)
    if isinstance(format, FloatFormat):
        word = f"u{_float_word_bytes(format)}"
        panels.view(word).reshape(count, -1, PANEL_ROWS)[...] = source.view(word).swapaxes(1, 2)
        return
    blocks = format.from_file(source.reshape(count, PANEL_ROWS, -1, format.block_bytes))
    panels = panels.reshape(count, -1, PANEL_ROWS * format.block_bytes)
    for name, span in format.spans.items():
        word = f"u{format.word_bytes(name)}"
        target = panels[..., _in_panel(span)].view(word)
        target.reshape(*target.shape[:2], -1, PANEL_ROWS)[...] = blocks[..., span].view(word).transpose(0, 2, 3, 1)


def _deinterleave(format: BlockFormat, data: Any, xp: Any) -> Any:
    """`[panels, blocks, 32 * block_bytes]` to `[panels, 32, blocks, block_bytes]`."""
    panels, blocks, _ = data.shape
    fields = [
        data[..., _in_panel(span)]
        .reshape(panels, blocks, -1, PANEL_ROWS, format.word_bytes(name))
        .transpose(0, 3, 1, 2, 4)
        for name, span in format.spans.items()
    ]
    return xp.concatenate([field.reshape(panels, PANEL_ROWS, blocks, -1) for field in fields], -1)


@functools.cache
def _byte_offsets(format: BlockFormat) -> np.ndarray:
    """Where each row's bytes lie within one block of a panel."""
    offsets = np.arange(PANEL_ROWS * format.block_bytes, dtype=np.int32)
    return _deinterleave(format, offsets[None, None], np)[0, :, 0]
