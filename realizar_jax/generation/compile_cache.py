"""Keeping what XLA compiles on disk, for the next process."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from realizar_jax.errors import FileError
from realizar_jax.ops.cache_folder import cache_folder, read_entry, write_entry

_MOST_BYTES = 1 << 30
_jaxs_own = compilation_cache.get_file_cache


class CheckedCache:
    """JAX's own has no checksum and never replaces an entry, so it would run damaged code or warn of it for ever."""

    def __init__(self, folder: Path, most_bytes: int = _MOST_BYTES) -> None:
        self._path, self._most_bytes = folder, most_bytes

    def get(self, key: str) -> bytes | None:
        if (found := read_entry(self._path / key)) is not None:
            with contextlib.suppress(OSError):
                os.utime(self._path / key)
        return found

    def put(self, key: str, value: bytes) -> None:
        """Then drops what has gone unused for longest."""
        write_entry(self._path / key, value)
        with contextlib.suppress(OSError):  # Another process is doing the same.
            entries, held = {path: path.stat() for path in self._path.iterdir() if path.is_file()}, 0
            for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
                if (held := held + entries[path].st_size) > self._most_bytes:
                    path.unlink()


def use_compile_cache(folder: str | os.PathLike[str] | None = None) -> None:
    """Keep what XLA compiles on disk, for later processes. This sets JAX's own cache, and so covers all JAX programs.

    The default is up to 1 GiB in `xla` within REALIZAR_CACHE, unless JAX has been given a folder already.
    """
    if folder is not None:
        _use(Path(folder).expanduser())
    elif not jax.config.values["jax_compilation_cache_dir"]:
        own = cache_folder() / "xla"

        def cache_at(path: str) -> Any:
            return (CheckedCache(own), path) if path == str(own) else _jaxs_own(path)

        with contextlib.suppress(FileError):  # The cache only saves time.
            _use(own)
            compilation_cache.get_file_cache = cache_at  # JAX has no public way to choose another.


def _use(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"{folder} cannot be a folder for compiled programs: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise FileError(f"{folder} cannot be written")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
