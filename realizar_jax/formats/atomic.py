"""Saving files so that a failure loses nothing."""

import contextlib
import os
import secrets
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from realizar_jax.errors import FileError

type Writer = Callable[[BinaryIO], object]
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def replace_files(writers: Mapping[Path, Writer | None]) -> None:
    """Write each file with its function, or remove it if that is None.

    Nothing is replaced until every new file is on disk, and a failure before then leaves no trace. An old file is
    unlinked and never written to, so a mapping of it stays valid and a symbolic link's target is left alone.
    """
    drafts = {path: path.parent / f".{secrets.token_hex(8)}.tmp" for path, write in writers.items() if write}
    # Left to themselves, these would end the process with no chance to clear up.
    fatal = [number for number in _ENDINGS if signal.getsignal(number) == signal.SIG_DFL]
    with _handling(fatal, lambda number, _: sys.exit(128 + number)), contextlib.ExitStack() as undo:
        for path, write in writers.items():
            with _blaming(path):
                if write:
                    _make_folder(path.parent, undo)
                mode = _old_mode(path)
                if write:
                    undo.callback(_quietly, drafts[path].unlink)
                    _write(drafts[path], write, mode)
        with _uninterrupted():
            # Removals come last, so that even a power cut never finds the old files gone and the new ones not there.
            for path in sorted(writers, key=lambda path: path not in drafts):
                with _blaming(path):
                    if path in drafts:
                        drafts[path].replace(path)
                    else:
                        path.unlink(missing_ok=True)
            undo.pop_all()
    for folder in {path.parent for path in writers}:
        _quietly(_sync_folder, folder)  # not every system can


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    for each in (*reversed(folder.parents), folder):
        if not each.exists():
            undo.callback(_quietly, each.rmdir)
            each.mkdir(exist_ok=True)


def _old_mode(path: Path) -> int | None:
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise FileError(f"{path} cannot be written: it exists and is not a file")
    return stat.S_IMODE(mode)


def _write(draft: Path, write: Writer, mode: int | None) -> None:
    with draft.open("xb") as file:
        if mode is not None:
            _quietly(draft.chmod, mode)  # not every file system has permissions
        write(file)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _quietly(action: Callable[..., object], *args: object) -> None:
    with contextlib.suppress(OSError):
        action(*args)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{path} cannot be written: {error.strerror or error}") from error


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off the fatal signals. Masking them would not do, since any other thread could still take them."""
    caught = []
    try:
        with _handling(_ENDINGS, lambda number, _: caught.append(number)):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)


@contextlib.contextmanager
def _handling(signals: Iterable[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Python lets only the main thread set handlers, and cannot put back one that it did not set."""
    with contextlib.ExitStack() as restore:
        for number in signals if threading.current_thread() is threading.main_thread() else ():
            if (previous := signal.getsignal(number)) is not None:
                restore.callback(signal.signal, number, previous)
                signal.signal(number, handler)
        yield
