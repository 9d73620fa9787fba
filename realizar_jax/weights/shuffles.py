"""Moves of bits, made once on loading, that put a file's scattered integers into planes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from realizar_jax.weights.codes import swap_bits

_LOW_4 = 0x0F0F0F0F
# Each exchanges two bits of a bit's index. All four send bit 4a + b to 8b + a, and the last two pair 4a + b to 4b + a.
_SWAPS = ((0x22222222, 1), (0x0A0A0A0A, 3), (0x00CC00CC, 6), (0x0000F0F0, 12))


@dataclass(frozen=True)
class Shuffle:
    """Moves the bits of a block's bytes `start:stop` from the file's order into planes, and back."""

    start: int
    stop: int
    to_planes: Callable[[np.ndarray], np.ndarray]
    to_file: Callable[[np.ndarray], np.ndarray]


def consecutive(bits: int, start: int, stop: int) -> Shuffle:
    """For integers of one or two bits that follow one another in the file. They become a plane with runs of four."""
    swaps = _SWAPS if bits == 1 else _SWAPS[2:]
    return Shuffle(start, stop, lambda words: swap_bits(words, *swaps), lambda words: swap_bits(words, *swaps[::-1]))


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


K_FACTORS = Shuffle(4, 16, _k_factors_to_planes, _k_factors_to_file)
