"""Tensors as files store them: those that are read, and those that are to be written."""

import itertools
import mmap
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.formats.files import Bytes

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Tensor:
    type: str
    """The file format's name for the element or block type, such as "BF16" or "Q4_K"."""
    shape: tuple[int, ...]
    """In elements and in NumPy's order."""
    nbytes: int
    offset: int
    """From the start of the file."""
    file: Bytes = field(repr=False)

    @property
    def raw(self) -> np.ndarray:
        """The bytes, flat and read-only: a view, if the file is mapped. They may start at any address."""
        if isinstance(self.file, mmap.mmap):
            return np.frombuffer(self.file, np.uint8, self.nbytes, self.offset)
        return np.frombuffer(self.file[self.offset : self.offset + self.nbytes], np.uint8)

    def same_as(self, other: "Tensor") -> bool:
        """Whether two tensors are equal. In a file that has not been downloaded, only their starts are compared."""
        if (self.type, self.shape, self.nbytes) != (other.type, other.shape, other.nbytes):
            return False
        starts = range(0, self.nbytes, _CHUNK_BYTES)[: None if isinstance(self.file, mmap.mmap) else 1]
        return all(self._chunk(start) == other._chunk(start) for start in starts)

    def release(self) -> None:
        """Stop the pages read through `raw` from counting as resident. Views stay valid and fault them in again."""
        if sys.platform != "win32" and self.nbytes and isinstance(self.file, mmap.mmap):
            slack = self.offset % mmap.PAGESIZE
            self.file.madvise(mmap.MADV_DONTNEED, self.offset - slack, self.nbytes + slack)

    def _chunk(self, start: int) -> bytes:
        part = replace(self, offset=self.offset + start, nbytes=min(_CHUNK_BYTES, self.nbytes - start))
        chunk = part.raw.tobytes()
        part.release()
        return chunk


@dataclass(frozen=True)
class Contents:
    """What a file holds, or all the parts of a split one."""

    metadata: dict[str, Any]
    """From GGUF, arrays of strings are lists and arrays of numbers are NumPy arrays."""
    tensors: dict[str, Tensor]
    paths: tuple[Path, ...]


@dataclass(frozen=True)
class PendingTensor:
    """A tensor whose bytes are made only when their turn comes, so that a writer holds one at a time."""

    name: str
    type: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray] = field(repr=False)
    """Called once. The array may have any dtype and shape: only its bytes count."""

    def checked_bytes(self, nbytes: int) -> memoryview:
        raw = np.ascontiguousarray(self.read()).reshape(-1).view(np.uint8)
        if raw.size != nbytes:
            raise InputError(f"{self.name!r} has {raw.size:,} bytes, but {self.type} {self.shape} takes {nbytes:,}")
        return raw.data


def check_apart(path: Path, tensors: Mapping[str, Tensor]) -> None:
    in_order = sorted((name for name in tensors if tensors[name].nbytes), key=lambda name: tensors[name].offset)
    for first, second in itertools.pairwise(in_order):
        if tensors[first].offset + tensors[first].nbytes > tensors[second].offset:
            raise FileError(f"{path} is damaged: the tensors {first!r} and {second!r} overlap")


def check_writable(
    format: str, tensors: Sequence[PendingTensor], types: Collection[str], *, rank: int, name_bytes: int = sys.maxsize
) -> None:
    """Refuse what the format, or the programs that read it, cannot hold."""
    for name, count in Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            raise InputError(f"{count} tensors are named {name!r}")
        if len(name.encode()) > name_bytes:
            raise UnsupportedError(f"{format} cannot hold the name {name!r}, which is over {name_bytes} bytes")
    for tensor in tensors:
        if tensor.type not in types or len(tensor.shape) > rank:
            raise UnsupportedError(f"{format} cannot hold {tensor.name!r}, which is {tensor.type} {tensor.shape}")
