"""The host's heap and pages."""

import contextlib
import ctypes
import mmap
import platform


def release_freed_memory() -> None:
    """glibc keeps what each of XLA's threads has freed apart, so a long run's peak would creep up by chance."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
        memory.madvise(mmap.MADV_HUGEPAGE)
