"""The value of a block format's weights, in NumPy or `jax.numpy`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from realizar_jax.weights.codes import Codebook, Floats, Place, Word
from realizar_jax.weights.formats import FORMATS, BlockFormat

Fields = Mapping[str, Any]
"""Each is `uint8[..., bytes]`."""

_WEIGHTS_AT_ONCE = 1 << 18
_SMALLEST_NORMAL_BITS = 1 << 23


@dataclass(frozen=True)
class ArrayBlock(ABC):
    """A `Block` whose values are arrays, with last axes for the places asked for."""

    format: BlockFormat
    xp: Any

    @abstractmethod
    def word(self, field: str, index: Place = 0) -> Word: ...

    def levels(self, codes: Any) -> Floats:
        """Of signed integers."""
        if self.format.levels:
            return self.xp.take(np.array(self.format.levels, np.float32), codes, mode="clip")
        return codes.astype(np.float32) - np.float32(self.format.zero)

    def scales(self, groups: Place) -> tuple[Floats, Floats | None]:
        """With the minima, if there are any."""
        format = self.format
        return format.scale(self, groups), format.minimum(self, groups) if format.has_minimum else None

    def values(self, codes: Any, scales: Floats, minima: Floats | None) -> Floats:
        """Products are exact where a sum follows, so a compiler may fuse them or not."""
        levels = self.levels(codes)
        values = scales * levels
        if ml_dtypes.finfo(self.format.d_type).nexp == 8:
            values = _with_subnormal_scales(values, scales, levels, self.xp)
        return values if minima is None else values - minima

    def entry(self, codebook: Codebook, number: Place) -> Word:
        ranks = codebook.spread(codebook.entries.astype(np.uint32))
        return self.xp.take(ranks, codebook.index(self, number), mode="clip")

    def multiply_halves(self, word: Word, factor: Place, *, high: bool = False) -> Word:
        lower, upper = (half * factor >> 16 * high & 0xFFFF for half in (word & 0xFFFF, word >> 16))
        return lower | upper << 16

    def where(self, condition: Any, if_true: Word, if_false: Word) -> Word:
        return self.xp.where(condition, if_true, if_false)

    def to_float(self, word: Word) -> Floats:
        return word.view(np.int32).astype(np.float32)

    def as_float16(self, word: Word) -> Floats:
        return word.astype(np.uint16).view(np.float16).astype(np.float32)

    def as_float32(self, word: Word) -> Floats:
        return word.view(np.float32)


@dataclass(frozen=True)
class _SplitBlock(ArrayBlock):
    fields: Fields

    def word(self, field: str, index: Place = 0) -> Word:
        words = self.fields[field].view(f"u{self.format.word_bytes(field)}").astype(np.uint32)
        return self.xp.take(words, np.atleast_2d(index), axis=-1, mode="clip")


def split_fields(format: BlockFormat, blocks: Any) -> Fields:
    return {name: blocks[..., span] for name, span in format.spans.items()}


def unpack_blocks(format: BlockFormat, fields: Fields, xp: Any) -> Any:
    """`float32[..., block]`."""
    block = _SplitBlock(format, xp, fields)
    firsts = np.arange(0, format.block, 4, dtype=np.uint32).reshape(-1, format.group // 4)
    values = block.values(format.codes.four(block, firsts).view(np.int8), *block.scales(firsts[:, :1] // format.group))
    return values.reshape(*values.shape[:-2], format.block)


def _with_subnormal_scales(values: Any, scales: Any, levels: Any, xp: Any) -> Any:
    """XLA takes subnormal numbers for zero. Their bits count units of 2**-149, so they can multiply as integers."""
    units = scales.view(np.uint32) & 0x7FFFFFFF
    product = units * xp.abs(levels).astype(np.uint32)
    normal = product.astype(np.float32).view(np.uint32) - (149 << 23)
    sign = (scales.view(np.uint32) ^ levels.view(np.uint32)) & np.uint32(1 << 31)
    exact = sign | xp.where(product < _SMALLEST_NORMAL_BITS, product, normal)
    return xp.where(units < _SMALLEST_NORMAL_BITS, exact, values.view(np.uint32)).view(np.float32)


def unpack_rows(type_name: str, raw: np.ndarray) -> np.ndarray:
    """A file's `uint8[rows, row_bytes]` as `float32[rows, columns]`, on the host."""
    format, raw = FORMATS[type_name], np.ascontiguousarray(raw)
    if not isinstance(format, BlockFormat):
        return raw.view(format.dtype).astype(np.float32)
    blocks, step = raw.reshape(-1, format.block_bytes), _WEIGHTS_AT_ONCE // format.block
    values = np.empty((len(blocks), format.block), np.float32)
    with np.errstate(all="ignore"):  # A file may hold any scale, and the caller then sees infinities or NaN.
        for first in range(0, len(blocks), step):
            fields = split_fields(format, format.from_file(blocks[first : first + step]))
            values[first : first + step] = unpack_blocks(format, fields, np)
    return values.reshape(len(raw), raw.shape[1] // format.block_bytes * format.block)
