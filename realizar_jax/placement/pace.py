"""How work is cut into calls, and sizes into buckets, on each kind of device."""

from dataclasses import dataclass

import numpy as np

from realizar_jax.model.values import bucket

_LONG_PROMPT, _MANY_ROWS = 256, 8
SHORTEST_CACHE = 256
_SMALL_CACHE = 4096  # In tokens over all rows. Below this, compiling costs more than spare room does.


@dataclass(frozen=True, kw_only=True)
class Pace:
    chunks: tuple[int, ...]
    """The lengths that a piece of a prompt is padded to."""
    chunk_tokens: int
    """The most tokens in a piece over all rows, unless even the shortest has more."""
    steps: int
    """The most passes of the model in a call."""
    fixed: bool
    """Whether every call without a draft runs that many, whatever happens to the rows."""
    slots: int
    """How many prompts of a list run at once on a device, if they fit."""
    staged: int
    """How many prompts are read at once to refill slots."""

    def stragglers(self, lengths: list[int]) -> np.ndarray:
        """Which prompts of a batch are better read apart, since the other rows would be all padding meanwhile."""
        return (np.array(lengths) > max(_LONG_PROMPT, 3 * np.median(lengths))) & (len(lengths) >= _MANY_ROWS)

    def chunk(self, rows: int, longest: int) -> int:
        fitting = [width for width in self.chunks if rows * width <= self.chunk_tokens] or [self.chunks[0]]
        return next((width for width in fitting if width >= longest), fitting[-1])


_CPU = Pace(chunks=(32, 128, 512), chunk_tokens=1024, steps=32, fixed=False, slots=32, staged=1)
_ACCELERATOR = Pace(chunks=(32, 128, 512, 2048), chunk_tokens=8192, steps=8, fixed=True, slots=32, staged=4)


def pace_of(platform: str) -> Pace:
    return _CPU if platform == "cpu" else _ACCELERATOR


def cache_length(needed: int, rows: int, context_length: int) -> int:
    """A power of two, and of four while that is small."""
    length = bucket(needed, SHORTEST_CACHE)
    if length.bit_length() % 2 == 0 and 2 * length * rows <= _SMALL_CACHE:
        length *= 2
    return min(length, context_length)
