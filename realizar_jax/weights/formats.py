"""The weight types, each described once. Layouts, unpacking and kernels are all derived from here.

A quantised weight is `scale * level - minimum`. Its level is `code - zero`, or the code's entry in a table of
`levels`. The weights of a group share a scale and a minimum, which come from the block's `d` and `dmin`, and in most
types from a small integer for each group, its *factor*.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from realizar_jax.errors import UnsupportedError
from realizar_jax.weights.codes import (
    Block,
    Codebook,
    Codes,
    Expression,
    Floats,
    Integers,
    Place,
    Plane,
    Trits,
    Word,
    bits,
    flip_all,
    flip_each,
    flip_evenly,
)
from realizar_jax.weights.shuffles import K_FACTORS, Shuffle, consecutive


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat(ABC):
    name: str
    block: int
    fields: dict[str, int]
    """Each field's bytes, in the file's order."""
    codes: Codes
    _: KW_ONLY
    zero: int = 0
    levels: tuple[int, ...] = ()
    group: int = 32
    d_type: Any = np.float16
    shuffle: Shuffle | None = None

    def __post_init__(self) -> None:
        """What the kernels take for granted."""
        block_multiple = 64 if isinstance(self.codes, Codebook) else 32
        rules = {
            f"its block must be a multiple of {block_multiple}": self.block % block_multiple == 0,
            "its group must be 16 or 32": self.group in (16, 32),
            "its levels must lie from -127 to 127": all(abs(level) < 128 for level in self.levels),
            "it may have at most 16 levels": len(self.levels) <= 16,
            "its codes must be signed if they fill a byte, and only then": self.codes.signed == (self.codes.bits == 8),
            "its zero must be one of its unsigned codes": 0 <= self.zero < (1 if self.signed else 2**self.codes.bits),
            "only a LinearFormat has minima": isinstance(self, LinearFormat) or not self.has_minimum,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UnsupportedError(f"{self.name} cannot be a weight type: {'; '.join(broken)}")

    def __repr__(self) -> str:
        return f"BlockFormat({self.name!r})"

    @property
    @abstractmethod
    def has_factors(self) -> bool: ...

    @abstractmethod
    def d(self, block: Block, group: Place) -> Floats:
        """The scale, before any factor. With factors, all groups of a block have the same."""

    @abstractmethod
    def factor(self, block: Block, group: Place) -> Word: ...

    def scale(self, block: Block, group: Place) -> Floats:
        d = self.d(block, group)
        return d * block.to_float(self.factor(block, group)) if self.has_factors else d

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Where each field lies in a block."""
        ends = np.cumsum(list(self.fields.values())).tolist()
        return {name: slice(end - size, end) for (name, size), end in zip(self.fields.items(), ends, strict=True)}

    @property
    def block_bytes(self) -> int:
        return sum(self.fields.values())

    def word_bytes(self, field: str) -> int:
        return math.gcd(self.fields[field], 4)

    @property
    def signed(self) -> bool:
        """Whether levels are signed bytes, and not counted from `zero`."""
        return bool(self.levels) or self.codes.signed

    @property
    def level_bits(self) -> int:
        return 1 + self.largest_level.bit_length() if self.levels else self.codes.bits

    @property
    def largest_level(self) -> int:
        """By magnitude."""
        zero = 2 ** (self.codes.bits - 1) if self.codes.signed else self.zero
        return max(map(abs, self.levels or (zero, 2**self.codes.bits - 1 - zero)))

    @property
    def has_minimum(self) -> bool:
        return "dmin" in self.fields

    def minimum(self, block: Block, group: Place) -> Floats:
        raise TypeError(f"{self.name} has no minima")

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


@dataclass(frozen=True, eq=False, repr=False)
class LinearFormat(BlockFormat):
    """Nothing but float16 scales and planes of integers, which a GPU can deal out among its threads."""

    codes: Integers
    _: KW_ONLY
    factors: Integers | None = None
    """A scale for each group, followed by a minimum for each if the block has `dmin`."""
    factor_zero: int = 0

    @property
    def has_factors(self) -> bool:
        return self.factors is not None

    def d(self, block: Block, group: Place) -> Floats:
        return _half(block, "d")

    def factor(self, block: Block, group: Place) -> Word:
        assert self.factors
        return self.factors.one(block, group) - self.factor_zero

    def minimum(self, block: Block, group: Place) -> Floats:
        if not self.factors:
            return -_half(block, "dmin")  # With no factors, it is added.
        return _half(block, "dmin") * block.to_float(self.factors.one(block, self.block // self.group + group))


@dataclass(frozen=True, eq=False, repr=False)
class CodedFormat(BlockFormat):
    """Any other type: it brings an expression for its scales, and one for their factors if it has them."""

    scales: Expression
    factors: Expression | None = None

    @property
    def has_factors(self) -> bool:
        return self.factors is not None

    def d(self, block: Block, group: Place) -> Floats:
        return self.scales(block, group)

    def factor(self, block: Block, group: Place) -> Word:
        assert self.factors
        return self.factors(block, group)


@dataclass(frozen=True)
class FloatFormat:
    name: str
    dtype: np.dtype = field(repr=False)
    block = 1

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize


type Format = BlockFormat | FloatFormat


def _half(block: Block, field: str) -> Floats:
    return block.as_float16(block.word(field))


def _d_alone(block: Block, group: Place) -> Floats:
    return _half(block, "d")


def _d_over(divisor: int, d: Expression = _d_alone) -> Expression:
    return lambda block, group: d(block, group) * (1 / divisor)


def _odd(rank: Expression) -> Expression:
    return lambda block, group: 2 * rank(block, group) + 1


def _iq4_xs_factor(block: Block, group: Place) -> Word:
    return (bits(block, "factors_low", 4 * group, 4) | bits(block, "factors_high", 2 * group, 2) << 4) - 32


def _half_e8m0(block: Block, group: Place) -> Floats:
    """Half of a power of two, since the levels are doubled. The two smallest are subnormal."""
    exponent = block.word("d")
    return block.as_float32(block.where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23))


def _half_e4m3(block: Block, group: Place) -> Floats:
    """These bits are the top of a float16 whose exponent is 8 too small. All ones would be NaN, and count as zero."""
    byte = bits(block, "d", 8 * group, 8)
    return block.as_float16(block.where((byte ^ 0x7F) < 1, 0, byte & 0x7F) << 7) * 128.0


def _iq1_m_d(block: Block, group: Place) -> Floats:
    """The top four bits of each 16 hold a quarter of it."""
    return block.as_float16(sum(bits(block, "factors", 16 * part + 12, 4) << 4 * part for part in range(4)))


def _in_fours(field: str, stride: int, count: int, start: int = 0) -> Expression:
    """Integers of `count` bits, four of which begin at bit `start` of every `stride`."""
    return lambda block, number: bits(block, field, number // 4 * stride + start + number % 4 * count, count)


def _every(field: str, stride: int, count: int, start: int = 0) -> Expression:
    """Integers of `count` bits, one at bit `start` of every `stride`."""
    return lambda block, number: bits(block, field, number * stride + start, count)


def _byte_under(high: Expression) -> Expression:
    return lambda block, number: bits(block, "low", 8 * number, 8) | high(block, number) << 8


def _mirrored(*magnitudes: int) -> tuple[int, ...]:
    """Levels whose fourth bit is a sign."""
    padded = magnitudes + (0,) * (8 - len(magnitudes))
    return (*padded, *(-level for level in padded))


_NIBBLES = Integers((Plane("low", 4, 16),))
_FIVE_BITS = Integers((Plane("low", 4, 16), Plane("high", 1, 4)))
_CRUMBS = Integers((Plane("low", 2, 32),))
_BYTES = Integers((Plane("low", 8, 32),), signed=True)
_K_FIELDS = {"d": 2, "dmin": 2, "factors_low": 8, "factors_high": 4}
_K_FACTORS = Integers((Plane("factors_low", 4, 4), Plane("factors_high", 2, 4)))

_E2M1_LEVELS = _mirrored(0, 1, 2, 3, 4, 6, 8, 12)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ2_LEVELS = _mirrored(8, 25, 43)
_IQ1_LEVELS = tuple(8 * trit + offset for offset in (1, -1) for trit in (-1, 0, 1, 0, 0, 0, 0, 0))
"""Eighths. A flip moves the three values down by one of those, in place of up."""

_FLOATS = (
    FloatFormat("F32", np.dtype(np.float32)),
    FloatFormat("F16", np.dtype(np.float16)),
    FloatFormat("BF16", np.dtype(ml_dtypes.bfloat16)),
)
_LINEAR = (
    LinearFormat(
        "Q2_0", 64, {"d": 2, "low": 16}, Integers((Plane("low", 2, 4),)), zero=1, shuffle=consecutive(2, 2, 18)
    ),
    LinearFormat("Q4_0", 32, {"d": 2, "low": 16}, _NIBBLES, zero=8),
    LinearFormat("Q4_1", 32, {"d": 2, "dmin": 2, "low": 16}, _NIBBLES),
    LinearFormat("Q5_0", 32, {"d": 2, "high": 4, "low": 16}, _FIVE_BITS, zero=16, shuffle=consecutive(1, 2, 6)),
    LinearFormat("Q5_1", 32, {"d": 2, "dmin": 2, "high": 4, "low": 16}, _FIVE_BITS, shuffle=consecutive(1, 4, 8)),
    LinearFormat("Q8_0", 32, {"d": 2, "low": 32}, _BYTES),
    LinearFormat(
        "Q2_K",
        256,
        {"factors_low": 16, "low": 64, "d": 2, "dmin": 2},
        _CRUMBS,
        group=16,
        factors=Integers((Plane("factors_low", 4, 16),)),
    ),
    LinearFormat(
        "Q3_K",
        256,
        {"high": 32, "low": 64, "factors_low": 8, "factors_high": 4, "d": 2},
        Integers((Plane("low", 2, 32), Plane("high", 1, 32))),
        zero=4,
        group=16,
        factors=Integers((Plane("factors_low", 4, 8), Plane("factors_high", 2, 4))),
        factor_zero=32,
    ),
    LinearFormat(
        "Q4_K", 256, _K_FIELDS | {"low": 128}, Integers((Plane("low", 4, 32),)), factors=_K_FACTORS, shuffle=K_FACTORS
    ),
    LinearFormat(
        "Q5_K",
        256,
        _K_FIELDS | {"high": 32, "low": 128},
        Integers((Plane("low", 4, 32), Plane("high", 1, 32))),
        factors=_K_FACTORS,
        shuffle=K_FACTORS,
    ),
    LinearFormat(
        "Q6_K",
        256,
        {"low": 128, "high": 64, "factors_low": 16, "d": 2},
        Integers((Plane("low", 4, 64), Plane("high", 2, 32))),
        zero=32,
        group=16,
        factors=Integers((Plane("factors_low", 8, 16),), signed=True),
    ),
    LinearFormat("TQ2_0", 256, {"low": 64, "d": 2}, _CRUMBS, zero=1),
)
_CODED = (
    CodedFormat(
        "Q1_0",
        128,
        {"d": 2, "low": 16},
        Integers((Plane("low", 1, 4),)),
        _d_alone,
        levels=(-1, 1),
        shuffle=consecutive(1, 2, 18),
    ),
    CodedFormat("TQ1_0", 256, {"low": 52, "d": 2}, Trits(((32, 5), (16, 5), (4, 4))), _d_alone, zero=1),
    CodedFormat(
        "MXFP4", 32, {"d": 1, "low": 16}, _NIBBLES, _half_e8m0, levels=_E2M1_LEVELS, d_type=ml_dtypes.float8_e8m0fnu
    ),
    CodedFormat(
        "NVFP4",
        64,
        {"d": 4, "low": 32},
        Integers((Plane("low", 4, 8),)),
        _half_e4m3,
        levels=_E2M1_LEVELS,
        group=16,
        d_type=ml_dtypes.float8_e4m3fn,
    ),
    CodedFormat("IQ4_NL", 32, {"d": 2, "low": 16}, _NIBBLES, _d_alone, levels=_IQ4_LEVELS),
    CodedFormat(
        "IQ4_XS",
        256,
        {"d": 2, "factors_high": 2, "factors_low": 4, "low": 128},
        _NIBBLES,
        _d_alone,
        _iq4_xs_factor,
        levels=_IQ4_LEVELS,
    ),
    CodedFormat(
        "IQ3_S",
        256,
        {"d": 2, "low": 64, "high": 8, "signs": 32, "factors": 4},
        Codebook("IQ3_S", 4, _byte_under(_every("high", 1, 1)), _every("signs", 8, 8), flip_each),
        _d_alone,
        _odd(_every("factors", 4, 4)),
        levels=_mirrored(1, 3, 5, 7, 9, 11, 13, 15),
    ),
    CodedFormat(
        "IQ3_XXS",
        256,
        {"d": 2, "low": 64, "groups": 32},
        Codebook("IQ3_XXS", 4, _every("low", 8, 8), _in_fours("groups", 32, 7), flip_evenly),
        _d_over(4),
        _odd(_every("groups", 32, 4, start=28)),
        levels=_mirrored(4, 12, 20, 28, 36, 44, 52, 62),
    ),
    CodedFormat(
        "IQ2_S",
        256,
        {"d": 2, "low": 32, "signs": 32, "high": 8, "factors": 8},
        Codebook("IQ2_S", 8, _byte_under(_every("high", 2, 2)), _every("signs", 8, 8), flip_each),
        _d_over(8),
        _odd(_every("factors", 4, 4)),
        levels=_IQ2_LEVELS,
        group=16,
    ),
    CodedFormat(
        "IQ2_XS",
        256,
        {"d": 2, "low": 64, "factors": 8},
        Codebook("IQ2_XS", 8, _every("low", 16, 9), _every("low", 16, 7, start=9), flip_evenly),
        _d_over(8),
        _odd(_every("factors", 4, 4)),
        levels=_IQ2_LEVELS,
        group=16,
    ),
    CodedFormat(
        "IQ2_XXS",
        256,
        {"d": 2, "groups": 64},
        Codebook("IQ2_XXS", 8, _in_fours("groups", 64, 8), _in_fours("groups", 64, 7, start=32), flip_evenly),
        _d_over(8),
        _odd(_every("groups", 64, 4, start=60)),
        levels=_IQ2_LEVELS,
    ),
    CodedFormat(
        "IQ1_M",
        256,
        {"low": 32, "high": 16, "factors": 8},
        Codebook("IQ1_M", 8, _byte_under(_every("high", 4, 3)), _every("high", 4, 1, start=3), flip_all),
        _d_over(8, _iq1_m_d),
        _odd(_in_fours("factors", 16, 3)),
        levels=_IQ1_LEVELS,
        group=16,
    ),
    CodedFormat(
        "IQ1_S",
        256,
        {"d": 2, "low": 32, "groups": 16},
        Codebook(
            "IQ1_S",
            8,
            _byte_under(_in_fours("groups", 16, 3)),
            lambda block, number: bits(block, "groups", number // 4 * 16 + 15, 1),
            flip_all,
        ),
        _d_over(8),
        _odd(_every("groups", 16, 3, start=12)),
        levels=_IQ1_LEVELS,
    ),
    # An APR file has one scale for the whole tensor. Every block repeats it, so that rows can move like any others.
    CodedFormat(
        "APR_Q8",
        32,
        {"d": 4, "low": 32},
        _BYTES,
        lambda block, group: block.as_float32(block.word("d")),
        d_type=np.float32,
    ),
)
FORMATS: dict[str, Format] = {format.name: format for format in (*_FLOATS, *_LINEAR, *_CODED)}
