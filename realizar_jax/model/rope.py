"""The ways to stretch rotary positions. Each divides the frequencies, and may multiply the cosines and sines."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Linear:
    factor: float
    magnitude = 1.0

    def divisors(self, base: float, pairs: int) -> np.ndarray:
        return np.full(pairs, self.factor)


@dataclass(frozen=True)
class Llama3:
    """Frequencies that turn often within the original length stay, slow ones shrink by `factor`, the rest blend."""

    factor: float
    original_length: int
    slow_turns: float
    fast_turns: float
    magnitude = 1.0

    def divisors(self, base: float, pairs: int) -> np.ndarray:
        turns = self.original_length * base ** (-np.arange(pairs) / pairs) / math.tau
        return _blend(np.interp(turns, [self.slow_turns, self.fast_turns], [0, 1]), self.factor)


@dataclass(frozen=True)
class Yarn:
    """As `Llama3`, but the blend is even in a pair's index, between the pairs that make those numbers of turns."""

    factor: float
    original_length: int
    magnitude: float
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    whole_pairs: bool = True

    def divisors(self, base: float, pairs: int) -> np.ndarray:
        first, last = (
            pairs * math.log(self.original_length / (turns * math.tau), base)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return _blend(1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1), self.factor)


@dataclass(frozen=True)
class LongRope:
    """A divisor for each frequency. `long` replaces `short` in a sequence that may outgrow the original length."""

    short: tuple[float, ...] = field(repr=False)
    long: tuple[float, ...] = field(repr=False)
    original_length: int
    magnitude: float

    def divisors(self, base: float, pairs: int) -> np.ndarray:
        return np.array(self.short)


type RopeScaling = Linear | Llama3 | Yarn | LongRope


def frequencies(base: float, pairs: int, divisors: np.ndarray | tuple[float, ...] | float = 1.0) -> np.ndarray:
    """In float32 throughout, as transformers has them: far positions magnify any difference."""
    exponents = np.arange(pairs, dtype=np.float32) / pairs
    return 1 / np.float32(base) ** exponents / np.asarray(divisors, np.float32)


def _blend(kept: np.ndarray, factor: float) -> np.ndarray:
    return 1 / (kept + (1 - kept) / factor)
