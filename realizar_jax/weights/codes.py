"""The ways in which a block stores its small integers, as expressions that arrays and CPU registers both evaluate.

An expression works on unsigned 32-bit words with Python's operators and the few methods of `Block`. A kernel asks it
for one place at a time. Arrays pass a NumPy array of all places at once, so it must not branch on its place.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Word = Any
Floats = Any
Place = Any

EACH_BYTE = 0x01010101


class Block(Protocol):
    """The same block of many rows."""

    def word(self, field: str, index: Place = 0) -> Word:
        """Four bytes of a field, or all of a shorter one."""

    def entry(self, codebook: "Codebook", number: Place) -> Word:
        """The entry that the block's index of this number stands for, spread out."""

    def multiply_halves(self, word: Word, factor: Place, *, high: bool = False) -> Word:
        """In each half of a word, the low or high 16 bits of its product with `factor`."""

    def where(self, condition: Any, if_true: Word, if_false: Word) -> Word: ...

    def to_float(self, word: Word) -> Floats:
        """The value of a signed integer."""

    def as_float16(self, word: Word) -> Floats: ...

    def as_float32(self, word: Word) -> Floats: ...


Expression = Callable[[Block, Place], Any]


def bits(block: Block, field: str, start: Place, count: int) -> Word:
    """Bits of a field that lie within one word."""
    return block.word(field, start // 32) >> start % 32 & (1 << count) - 1


def byte_of(word: Word, byte: Place, *, signed: bool) -> Word:
    value = word >> 8 * byte & 0xFF
    return (value ^ 0x80) - 0x80 if signed else value


def swap_bits(words: Word, *swaps: tuple[int, int]) -> Word:
    """Each swap is a mask, and how far above those bits their partners lie."""
    for mask, distance in swaps:
        differing = (words ^ words >> distance) & mask
        words = words ^ differing ^ differing << distance
    return words


class Codes(Protocol):
    @property
    def bits(self) -> int: ...

    @property
    def signed(self) -> bool: ...

    def four(self, block: Block, first: Place) -> Word:
        """Four codes from a multiple of four on, one in each byte."""


@dataclass(frozen=True)
class Plane:
    """Some bits of each integer. A run of bytes holds `run` integers in its lowest `bits`, the next ones above them."""

    field: str
    bits: int
    run: int

    def locate(self, index: Place) -> tuple[Place, Place]:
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

    def four(self, block: Block, first: Place) -> Word:
        result, filled = 0, 0
        for plane in self.planes:
            byte, shift = plane.locate(first)
            down = np.maximum(shift, filled)
            moved = block.word(plane.field, byte // 4) >> down - filled << down - shift
            result |= moved & np.uint32(((1 << plane.bits) - 1 << filled) * EACH_BYTE)
            filled += plane.bits
        return result

    def one(self, block: Block, index: Place) -> Word:
        return byte_of(self.four(block, index - index % 4), index % 4, signed=self.signed)


@dataclass(frozen=True)
class Trits:
    """Each byte is a fraction of 256, and its first digits in base 3 are codes."""

    runs: tuple[tuple[int, int], ...]
    """Each run's bytes and digits. A run gives the first digit of all its bytes, then the second, and so on."""
    bits = 2
    signed = False

    @functools.cached_property
    def _places(self) -> np.ndarray:
        """For each four codes, their word and the power of 3 that brings their digit to the front."""
        places, start = [], 0
        for size, digits in self.runs:
            places += [(start + word, 3**digit) for digit in range(digits) for word in range(size // 4)]
            start += size // 4
        return np.array(places, np.uint32)

    def four(self, block: Block, first: Place) -> Word:
        index, power = self._places.T[:, first // 4]
        word = block.word("low", index)
        fractions = block.multiply_halves(word, power << 8), block.multiply_halves(word & np.uint32(0xFF00FF00), power)
        even, odd = (block.multiply_halves(fraction, 3, high=True) for fraction in fractions)
        return even | odd << 8


@dataclass(frozen=True)
class Codebook:
    """Each index stands for several weights. A code is the rank of its value in the codebook, plus 8 if flipped."""

    source: str
    """The type of the `gguf` package that has the codebook."""
    width: int
    """The weights of an entry: 8 or 4."""
    index: Expression
    """The block's indices, by number."""
    signs: Expression
    """The bits that flip each eight weights."""
    flip: Callable[[Word], Word]
    """Spreads those over the top bits of eight codes."""
    bits = 4
    signed = False

    @functools.cached_property
    def entries(self) -> np.ndarray:
        """Each in 16 bits, its ranks in the order that takes `spread` the fewest steps."""
        from gguf import quants

        reference = getattr(quants, self.source)
        reference.init_grid()
        ranks = np.searchsorted(reference.grid_map, reference.grid.reshape(-1, self.width))
        shifts = (0, 8, 2, 10, 4, 12, 6, 14) if self.width == 8 else (0, 8, 4, 12)
        return (ranks << shifts).sum(1).astype(np.uint16)

    def spread(self, entry: Word) -> Word:
        """Four ranks in the low halves of the bytes, and any next four above them."""
        return (entry | entry << 14) & 0x33 * EACH_BYTE if self.width == 8 else (entry | entry << 12) & 7 * EACH_BYTE

    def four(self, block: Block, first: Place) -> Word:
        ranks, flips = block.entry(self, first // self.width), self.flip(self.signs(block, first // 8))
        if self.width == 8:
            return (ranks | flips) >> first % 8 & 0x0F * EACH_BYTE
        return ranks | flips >> first % 8 & 8 * EACH_BYTE


def flip_each(signs: Word) -> Word:
    """Eight flips from eight bits."""
    return _flip_seven(signs & 0x7F) | signs >> 7 << 31


def flip_evenly(signs: Word) -> Word:
    """Seven flips from seven bits, and an eighth that makes their count even."""
    flips = _flip_seven(signs)
    return flips | flips * 0x11111111 & np.uint32(1 << 31)  # The product adds them up in its top bit.


def flip_all(sign: Word) -> Word:
    return (0 - sign) & np.uint32(0x88888888)


def _flip_seven(signs: Word) -> Word:
    """The product is four copies, seven bits apart, and each brings two bits to the places that the mask keeps."""
    return signs * 0x01020408 & np.uint32(0x88888888)
