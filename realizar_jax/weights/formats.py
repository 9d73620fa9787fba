"""The weight types, each described once. Layouts, unpacking and kernels are all derived from here.

A quantised weight is `d * scale * (code - zero) - dmin * minimum`. A block of weights shares the float16 `d` and
`dmin`. Each group within the block shares a small integer scale and minimum, its *factors*.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Plane:
    """Some bits of each integer. A run of bytes holds `run` integers in its lowest `bits`, the next ones above them."""

    field: str
    bits: int
    run: int

    def locate(self, index: int) -> tuple[int, int]:
        """The byte of the field and the shift at which integer `index` lies."""
        runs, byte = divmod(index, self.run)
        chunk, level = divmod(runs, 8 // self.bits)
        return chunk * self.run + byte, level * self.bits


@dataclass(frozen=True)
class Integers:
    """Small integers split over planes, least significant first. Only whole bytes can be signed."""

    planes: tuple[Plane, ...]
    signed: bool = False

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)


@dataclass(frozen=True)
class Shuffle:
    """Moves the bits of a block's bytes `start:stop` from the file's order into planes, and back."""

    start: int
    stop: int
    to_planes: Callable[[np.ndarray], np.ndarray]
    to_file: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class BlockFormat:
    name: str
    block: int = field(repr=False)
    fields: tuple[tuple[str, int], ...] = field(repr=False)
    """Each field's name and bytes, in the file's order."""
    codes: Integers = field(repr=False)
    zero: int = field(default=0, repr=False)
    group: int = field(default=32, repr=False)
    factors: Integers | None = field(default=None, repr=False)
    """A scale for each group, followed by a minimum for each if the block has `dmin`."""
    shuffle: Shuffle | None = field(default=None, repr=False)

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each field lies in a block."""
        ends = np.cumsum([size for _, size in self.fields]).tolist()
        return {name: slice(end - size, end) for (name, size), end in zip(self.fields, ends, strict=True)}

    @property
    def block_bytes(self) -> int:
        return sum(size for _, size in self.fields)

    @property
    def has_minimum(self) -> bool:
        return "dmin" in self.spans

    @property
    def minimum_sign(self) -> int:
        """With no factors, `dmin` is added."""
        return 1 if self.factors else -1

    def from_file(self, blocks: np.ndarray) -> np.ndarray:
        """A file's blocks `[..., block_bytes]`, with every integer in the planes that this format names."""
        return self._shuffled(blocks, to_file=False)

    def to_file(self, blocks: np.ndarray) -> np.ndarray:
        return self._shuffled(blocks, to_file=True)

    def _shuffled(self, blocks: np.ndarray, *, to_file: bool) -> np.ndarray:
        if self.shuffle is None:
            return blocks
        move = self.shuffle.to_file if to_file else self.shuffle.to_planes
        span = slice(self.shuffle.start, self.shuffle.stop)
        result = blocks.copy()
        result[..., span] = move(np.ascontiguousarray(blocks[..., span]).view("<u4")).view(np.uint8)
        return result


@dataclass(frozen=True)
class FloatFormat:
    name: str
    dtype: np.dtype = field(repr=False)
    block = 1

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize


Format = BlockFormat | FloatFormat

HALF_FIELDS = ("d", "dmin")
_LOW_4 = 0x0F0F0F0F


def _k_factors_to_planes(words: np.ndarray) -> np.ndarray:
    """The file has the first four scales and minima whole, and scatters the last four of each."""
    scales, minima, rest = np.moveaxis(words, -1, 0)
    low_scales = scales & _LOW_4 | (rest & _LOW_4) << 4
    low_minima = minima & _LOW_4 | rest & _LOW_4 << 4
    return np.stack([low_scales, low_minima, scales >> 4 & _LOW_4 | minima & _LOW_4 << 4], -1)


def _k_factors_to_file(words: np.ndarray) -> np.ndarray:
    low_scales, low_minima, high = np.moveaxis(words, -1, 0)
    scales = low_scales & _LOW_4 | (high & _LOW_4) << 4
    minima = low_minima & _LOW_4 | high & _LOW_4 << 4
    return np.stack([scales, minima, low_scales >> 4 & _LOW_4 | low_minima & _LOW_4 << 4], -1)


# Exchanges of two bits of a bit's index, as (mask, distance). Together they send bit 4a + b to bit 8b + a.
_FIFTH_BIT_SWAPS = ((0x22222222, 1), (0x0A0A0A0A, 3), (0x00CC00CC, 6), (0x0000F0F0, 12))


def _swap_bits(words: np.ndarray, swaps: tuple[tuple[int, int], ...]) -> np.ndarray:
    for mask, distance in swaps:
        differing = (words ^ words >> distance) & mask
        words = words ^ differing ^ differing << distance
    return words


def _fifth_bits(start: int) -> Shuffle:
    return Shuffle(
        start,
        start + 4,
        lambda words: _swap_bits(words, _FIFTH_BIT_SWAPS),
        lambda words: _swap_bits(words, _FIFTH_BIT_SWAPS[::-1]),
    )


_FORMATS: tuple[Format, ...] = (
    FloatFormat("F32", np.dtype(np.float32)),
    FloatFormat("F16", np.dtype(np.float16)),
    FloatFormat("BF16", np.dtype(ml_dtypes.bfloat16)),
    BlockFormat("Q4_0", 32, (("d", 2), ("low", 16)), Integers((Plane("low", 4, 16),)), zero=8),
    BlockFormat(
        "Q5_0",
        32,
        (("d", 2), ("high", 4), ("low", 16)),
        Integers((Plane("low", 4, 16), Plane("high", 1, 4))),
        zero=16,
        shuffle=_fifth_bits(2),
    ),
    BlockFormat("Q4_1", 32, (("d", 2), ("dmin", 2), ("low", 16)), Integers((Plane("low", 4, 16),))),
    BlockFormat(
        "Q5_1",
        32,
        (("d", 2), ("dmin", 2), ("high", 4), ("low", 16)),
        Integers((Plane("low", 4, 16), Plane("high", 1, 4))),
        shuffle=_fifth_bits(4),
    ),
    BlockFormat("Q8_0", 32, (("d", 2), ("low", 32)), Integers((Plane("low", 8, 32),), signed=True)),
    BlockFormat(
        "Q4_K",
        256,
        (("d", 2), ("dmin", 2), ("factors_low", 8), ("factors_high", 4), ("low", 128)),
        Integers((Plane("low", 4, 32),)),
        factors=Integers((Plane("factors_low", 4, 4), Plane("factors_high", 2, 4))),
        shuffle=Shuffle(4, 16, _k_factors_to_planes, _k_factors_to_file),
    ),
    BlockFormat(
        "Q5_K",
        256,
        (("d", 2), ("dmin", 2), ("factors_low", 8), ("factors_high", 4), ("high", 32), ("low", 128)),
        Integers((Plane("low", 4, 32), Plane("high", 1, 32))),
        factors=Integers((Plane("factors_low", 4, 4), Plane("factors_high", 2, 4))),
        shuffle=Shuffle(4, 16, _k_factors_to_planes, _k_factors_to_file),
    ),
    BlockFormat(
        "Q6_K",
        256,
        (("low", 128), ("high", 64), ("factors_low", 16), ("d", 2)),
        Integers((Plane("low", 4, 64), Plane("high", 2, 32))),
        zero=32,
        group=16,
        factors=Integers((Plane("factors_low", 8, 16),), signed=True),
    ),
)
FORMATS: dict[str, Format] = {format.name: format for format in _FORMATS}
