"""Mapping a file, and saying what it is when it is not what was expected."""

import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Protocol

from realizar_jax.errors import FileError

type Format = Literal["gguf", "safetensors", "apr"]

_FORMATS: dict[Format, bytes] = {"gguf": rb"GGUF", "apr": rb"APR[\0N12]", "safetensors": rb'(?s).{4}\0{4}\s*\{\s*["}]'}
_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer (run `git lfs pull` to fetch the real file)",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html)": "an HTML page (the download saved a web page in place of the file)",
    rb"(?s)PK\x03\x04.*data\.pkl|\x80\x02\x8a\x0a": "a PyTorch pickle (convert it to SafeTensors)",
    rb"PK\x03\x04": "a zip archive",
    rb"lmgg|fmgg|tjgg": "in the GGML format that GGUF replaced",
    _FORMATS["gguf"]: "a GGUF file",
    rb"APR\0": "an APR file",
    rb"APRN": "in aprender's APRN format, for classical models",
    rb"APR1": "in the APR1 format, which APR v2 replaced",
    rb"APR2": "marked APR2, which the format's own tools disagree about",
    _FORMATS["safetensors"]: "a SafeTensors file",
}


class Bytes(Protocol):
    """All that the readers ask of a file, so that one on the hub can stand in for a mapped one."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> bytes: ...


type Opener = Callable[[Path], Bytes]


def map_file(path: Path) -> mmap.mmap:
    """The file's bytes, read-only. The mapping lasts as long as anything refers to it."""
    try:
        if not path.is_file():
            raise FileError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
        if not path.stat().st_size:
            raise FileError(f"{path} is empty")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from error


def format_by_content(path: Path) -> Format | None:
    with map_file(path) as data:
        return next((format for format, signature in _FORMATS.items() if re.match(signature, data[:512])), None)


def wrong_kind(path: Path, data: Bytes, expected: str) -> FileError:
    """The error for a file that is not `expected`, naming what it is if its first bytes tell."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, data[:512]):
            return FileError(f"{path} is not {expected}: it is {kind}")
    return FileError(f"{path} is not {expected}")
