"""A weight in host memory, in the bytes that a file holds: what loading, quantising and saving pass around."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from realizar_jax.weights.formats import FORMATS, FloatFormat
from realizar_jax.weights.unpack import unpack_rows

_FLOAT_TYPES = {format.dtype: name for name, format in FORMATS.items() if isinstance(format, FloatFormat)}


@dataclass(frozen=True)
class Columns:
    """Where a matrix's columns are stored, when moving them to their places would cut through its blocks.

    They come in runs of `run`. Stored run `i` is the matrix's run `order[i]`. Stored columns past those are unused.
    """

    run: int
    order: tuple[int, ...]

    @property
    def count(self) -> int:
        return self.run * len(self.order)

    def stored(self, values: Any) -> Any:
        """From the matrix's order to the stored one, for NumPy and JAX arrays alike."""
        return self._moved(values, np.asarray(self.order))

    def restored(self, values: Any) -> Any:
        return self._moved(values[..., : self.count], np.argsort(self.order))

    def _moved(self, values: Any, order: np.ndarray) -> Any:
        return values.reshape(*values.shape[:-1], len(order), self.run)[..., order, :].reshape(values.shape)


class Form(NamedTuple):
    """How a weight is held."""

    type: str
    columns: Columns | None = None

    @property
    def is_float(self) -> bool:
        return isinstance(FORMATS[self.type], FloatFormat)

    def can_move_to(self, columns: Columns | None) -> bool:
        """Whether it can take that order of columns with no block cut."""
        runs = [each.run for each in (self.columns, columns) if each]
        return columns == self.columns or all(run % FORMATS[self.type].block == 0 for run in runs)


def stored_shape(shape: tuple[int, ...], type: str) -> tuple[int, ...]:
    """With each row filled up to whole blocks."""
    return (*shape[:-1], shape[-1] + -shape[-1] % FORMATS[type].block)


@dataclass(frozen=True, eq=False)
class HostWeight:
    type: str
    data: np.ndarray
    """Floats of the weight's shape, or `uint8[..., row_bytes]` of blocks. Either way, rows move as NumPy moves them."""
    columns: Columns | None = None

    @classmethod
    def from_bytes(cls, type: str, shape: tuple[int, ...], raw: np.ndarray) -> Self:
        format = FORMATS[type]
        rows = raw.reshape(*shape[:-1], shape[-1] // format.block * format.block_bytes)
        return cls(type, rows.view(format.dtype) if isinstance(format, FloatFormat) else rows)

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        return cls(_FLOAT_TYPES[values.dtype], values)

    @property
    def form(self) -> Form:
        return Form(self.type, self.columns)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        format = FORMATS[self.type]
        return (*self.data.shape[:-1], self.data.shape[-1] * self.data.itemsize // format.block_bytes * format.block)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.columns.count) if self.columns else self.stored_shape

    @property
    def raw(self) -> np.ndarray:
        """`uint8[rows, row_bytes]`."""
        return np.ascontiguousarray(self.data).view(np.uint8).reshape(math.prod(self.data.shape[:-1]), -1)

    def values(self) -> np.ndarray:
        """As floats: its own if it holds floats, and otherwise float32."""
        values = self.data if self.form.is_float else unpack_rows(self.type, self.raw).reshape(self.stored_shape)
        return self.columns.restored(values) if self.columns else values
