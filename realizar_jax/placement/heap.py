"""The host's heap."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps what each of XLA's threads has freed apart, so a long run's peak would creep up by chance."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
