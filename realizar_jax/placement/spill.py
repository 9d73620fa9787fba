"""Where a CPU's streamed layers lie: a mapped file with no name, in the layout that the kernels read."""

import contextlib
import itertools
import mmap
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np

from realizar_jax.display import size
from realizar_jax.errors import FileError
from realizar_jax.ops.cache_folder import cache_folder
from realizar_jax.ops.pages import FILE_UNIT, releasable
from realizar_jax.placement.heap import prefer_huge_pages


def _in_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


class Spill:
    """For arrays of these sizes, in this order. The disk is free again once none is held, or the process ends."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        *starts, end = itertools.accumulate(map(_in_pages, sizes.values()), initial=0)
        self._starts, self._size = dict(zip(sizes, starts, strict=True)), end + -end % FILE_UNIT
        with self._writing():
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            self._file.truncate(self._size)
            mapped = mmap.mmap(self._file.fileno(), self._size, access=mmap.ACCESS_READ)
        prefer_huge_pages(mapped)
        self._bytes = releasable(mapped)

    def keep(self, name: str, array: np.ndarray) -> np.ndarray:
        """Written and not stored through the mapping, where a full disk would kill the process."""
        start = self._starts[name]
        with self._writing():
            self._file.seek(start)
            self._file.write(np.ascontiguousarray(array).view(np.uint8).data)
            self._file.flush()
        return self._bytes[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

    def close(self) -> None:
        """The arrays stay valid."""
        with contextlib.suppress(OSError):  # A write that failed has been reported.
            self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(
                f"the streamed layers need {size(self._size)} in {cache_folder()}: {error.strerror}. "
                "REALIZAR_CACHE names another folder"
            ) from error
