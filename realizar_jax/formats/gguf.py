"""GGUF files: metadata and memory-mapped tensors. Only the header is read, and writing holds one tensor."""

import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.formats.files import Bytes, Opener, map_file, wrong_kind
from realizar_jax.formats.ggml_types import GGML_IDS, GGML_TYPES
from realizar_jax.formats.tensor import Contents, PendingTensor, Tensor, check_apart, check_writable

MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16
"""Of metadata keys, of tensors, and of arrays within arrays."""
MAX_STRINGS = 1 << 22
"""In all of a file's arrays. The largest vocabularies, with their merges, have under a million."""
MAX_NESTING = 4
MAX_DIMENSIONS = 4

_DEFAULT_ALIGNMENT = 32
_READ_AHEAD = 1 << 20
_NAME_BYTES = 63  # llama.cpp refuses longer names
_NUMBERS = {kind: struct.Struct(f"<{code}") for kind, code in zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True)}
_KINDS = {np.dtype(layout.format): kind for kind, layout in _NUMBERS.items()}
_STRING, _ARRAY = 8, 9
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def read_gguf(path: Path, open: Opener = map_file) -> Contents:
    """Read a file, or all the parts of a split file given any one of them."""
    path = Path(path)
    given = _read_part(path, open(path))
    count = given.metadata.get("split.count", 1)
    if type(count) is not int:
        raise FileError(f"{path} is damaged: split.count is not an integer")
    if count <= 1:
        return given

    paths = tuple(path.with_name(name) for name in part_names(path.name))
    if len(paths) != count:
        raise FileError(f"{path} is one of {count} parts, which must be named like NAME-00001-of-{count:05}.gguf")
    parts = [given if other == path else _read_part(other, open(other)) for other in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if len(tensors) != sum(len(part.tensors) for part in parts):
        raise FileError(f"the parts of {path} hold the same tensor twice")
    for number, part in enumerate(parts):
        for key, found in (("split.no", number), ("split.count", count), ("split.tensors.count", len(tensors))):
            if type(claimed := part.metadata.get(key, found)) is not int or claimed != found:
                raise FileError(f"{paths[number]} does not belong with the other parts: its {key} is not {found}")
    return Contents(parts[0].metadata, tensors, paths)


def write_gguf(file: BinaryIO, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]) -> None:
    """Metadata holds strings, lists of strings, NumPy scalars and vectors, and Python's numbers.

    A float is stored in 32 bits, and so is an integer that fits, unsigned unless it is negative.
    """
    check_writable("GGUF", tensors, GGML_IDS, rank=MAX_DIMENSIONS, name_bytes=_NAME_BYTES)
    alignment = int(metadata.get("general.alignment", _DEFAULT_ALIGNMENT))
    sizes = [_size(tensor) for tensor in tensors]

    header = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += _packed_string(key) + _packed_value(key, value)
    offset = 0
    for tensor, size in zip(tensors, sizes, strict=True):
        rank = len(tensor.shape)
        header += _packed_string(tensor.name)
        header += struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], GGML_IDS[tensor.type], offset)
        offset += size + -size % alignment

    file.write(header + bytes(-len(header) % alignment))
    for tensor, size in zip(tensors, sizes, strict=True):
        file.write(tensor.checked_bytes(size))
        file.write(bytes(-size % alignment))


def part_names(name: str) -> list[str]:
    """The names of all the parts of the file that `name` belongs to: itself alone, unless it is split."""
    match = _PART_NAME.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def _read_part(path: Path, data: Bytes) -> Contents:
    header = _Header(path, data)
    header.check_version()
    tensor_count, key_count = header.number(_U64), header.number(_U64)
    header.check_count("tensors", tensor_count, least_bytes=24, limit=MAX_ENTRIES)
    header.check_count("metadata keys", key_count, least_bytes=13, limit=MAX_ENTRIES)

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = header.string()
        if key in metadata:
            raise header.damaged(f"the key {key!r} appears twice")
        metadata[key] = header.value(header.number(_U32))
    table = [header.tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise header.damaged("general.alignment is not a power of two")
    start = header.position + -header.position % alignment

    tensors: dict[str, Tensor] = {}
    for name, type_name, shape, nbytes, offset in table:
        if name in tensors:
            raise header.damaged(f"the tensor {name!r} appears twice")
        if offset % alignment:
            raise header.damaged(f"the tensor {name!r} is not aligned to {alignment} bytes")
        if (end := start + offset + nbytes) > len(data):
            raise FileError(f"{path} is truncated: {name!r} ends at byte {end:,} of {len(data):,}")
        tensors[name] = Tensor(type_name, shape, nbytes, start + offset, data)
    check_apart(path, tensors)
    return Contents(metadata, tensors, (path,))


class _Header:
    """A cursor that checks each length and count against the file's size before acting on it."""

    def __init__(self, path: Path, data: Bytes) -> None:
        self.path = path
        self.data = data
        self.position = 0
        self._head = b""  # as much of the file as has been read
        self._seen: Counter[str] = Counter()

    def damaged(self, fault: str) -> FileError:
        return FileError(f"{self.path} is damaged: {fault}")

    def check_version(self) -> None:
        if self.data[:4] != b"GGUF":
            raise wrong_kind(self.path, self.data, "a GGUF file")
        self._take(4)
        version = self.number(_U32)
        if version and not version & 0xFFFF:
            raise UnsupportedError(f"{self.path} is a big-endian GGUF file; only little-endian files are supported")
        if version not in (2, 3):
            raise UnsupportedError(f"{self.path} has GGUF version {version}; versions 2 and 3 are supported")

    def check_count(self, what: str, count: int, *, least_bytes: int, limit: int) -> None:
        if count * least_bytes > len(self.data) - self.position:
            raise FileError(f"{self.path} is truncated or damaged: it is too short for the {count:,} {what} it claims")
        self._seen[what] += count
        if self._seen[what] > limit:
            raise FileError(f"{self.path} is over the limit of {limit:,} {what}")

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack(self._take(layout.size))[0]

    def string(self) -> str:
        return self._take(self.number(_U64)).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """A vocabulary has some 300,000, so those that have been read already skip the calls of `string`."""
        strings, length_at = [], _U64.unpack_from
        head, end, safe = self._head, self.position, len(self._head) - 8
        for _ in range(count):
            start = end + 8
            if end <= safe and (end := start + length_at(head, end)[0]) <= safe:
                strings.append(head[start:end].decode("utf-8", "replace"))
            else:
                self.position = start - 8
                strings.append(self.string())
                head, end, safe = self._head, self.position, len(self._head) - 8
        self.position = end
        return strings

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(self._layout(kind))
        if depth == MAX_NESTING:
            raise FileError(f"{self.path} nests arrays past the limit of {MAX_NESTING} levels")
        kind, count = self.number(_U32), self.number(_U64)
        if kind == _STRING:
            self.check_count("strings", count, least_bytes=8, limit=MAX_STRINGS)
            return self.strings(count)
        if kind == _ARRAY:
            self.check_count("nested arrays", count, least_bytes=12, limit=MAX_ENTRIES)
            return [self.value(kind, depth + 1) for _ in range(count)]
        layout = self._layout(kind)
        return np.frombuffer(self._take(count * layout.size), layout.format).copy()

    def tensor_entry(self) -> tuple[str, str, tuple[int, ...], int, int]:
        """A tensor's name, type, shape, size in bytes and offset in the data section."""
        name, rank = self.string(), self.number(_U32)
        if rank > MAX_DIMENSIONS:
            raise self.damaged(f"the tensor {name!r} has {rank} dimensions, over the limit of {MAX_DIMENSIONS}")
        shape = tuple(self.number(_U64) for _ in range(rank))[::-1]  # the file lists the fastest dimension first
        type_id, offset = self.number(_U32), self.number(_U64)
        if type_id not in GGML_TYPES:
            raise UnsupportedError(f"{self.path}: the tensor {name!r} has the unknown type id {type_id}")
        kind = GGML_TYPES[type_id]
        if (nbytes := kind.nbytes(shape)) is None:
            raise self.damaged(f"the rows of {name!r} {shape} are not whole {kind.name} blocks of {kind.block}")
        return name, kind.name, shape, nbytes, offset

    def _layout(self, kind: int) -> struct.Struct:
        if kind not in _NUMBERS:
            raise self.damaged(f"a metadata value has the unknown type id {kind}")
        return _NUMBERS[kind]

    def _take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self._head):
            self._read_on()
        return self._head[start : self.position]

    def _read_on(self) -> None:
        if self.position > len(self.data):
            raise FileError(f"{self.path} is truncated or damaged: its header runs past its {len(self.data):,} bytes")
        if self.position > MAX_HEADER_BYTES:
            raise FileError(f"{self.path} has a header over the limit of {MAX_HEADER_BYTES:,} bytes")
        wanted = self.position + max(self.position // 2, _READ_AHEAD)
        self._head += self.data[len(self._head) : min(wanted, MAX_HEADER_BYTES)]


def _size(tensor: PendingTensor) -> int:
    size = GGML_TYPES[GGML_IDS[tensor.type]].nbytes(tensor.shape)
    if size is None:
        raise InputError(f"the rows of {tensor.name!r} {tensor.shape} are not whole {tensor.type} blocks")
    return size


def _packed_string(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(8, "little") + encoded


def _packed_value(key: str, value: Any) -> bytes:
    """A value, after the id of its type."""
    match value:
        case str():
            return struct.pack("<I", _STRING) + _packed_string(value)
        case list() if all(isinstance(item, str) for item in value):
            return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_packed_string, value))
        case np.ndarray(ndim=1) if value.dtype in _KINDS:
            return struct.pack("<IIQ", _ARRAY, _KINDS[value.dtype], len(value)) + value.tobytes()
        case np.generic() if value.dtype in _KINDS:
            return struct.pack("<I", _KINDS[value.dtype]) + value.tobytes()
        case bool():
            return _packed_value(key, np.bool_(value))
        case float():
            return _packed_value(key, np.float32(value))
        case int():
            for dtype in (np.uint32, np.int32, np.uint64, np.int64):
                if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                    return _packed_value(key, dtype(value))
    raise InputError(f"GGUF metadata cannot hold the {type(value).__name__} given for {key!r}")
