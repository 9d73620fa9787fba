"""A tensor as a file stores it."""

import mmap
import sys
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Tensor:
    type: str
    """The file format's name for the element or block type, such as "BF16" or "Q4_K"."""
    shape: tuple[int, ...]
    """In elements and in NumPy's order."""
    nbytes: int
    offset: int
    """From the start of the file."""
    mapping: mmap.mmap = field(repr=False)

    @property
    def raw(self) -> np.ndarray:
        """The bytes, as a flat read-only view of the file. They may start at any address."""
        return np.frombuffer(self.mapping, np.uint8, self.nbytes, self.offset)

    def release(self) -> None:
        """Stop the pages read through `raw` from counting as resident. Views stay valid and fault them in again."""
        if sys.platform != "win32" and self.nbytes:
            slack = self.offset % mmap.PAGESIZE
            self.mapping.madvise(mmap.MADV_DONTNEED, self.offset - slack, self.nbytes + slack)
