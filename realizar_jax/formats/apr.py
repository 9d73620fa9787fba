"""APR v2, the container of realizar and aprender: a JSON object and memory-mapped tensors.

A file is a header, the metadata, an index and the tensors, each padded to 64 bytes, and perhaps a checksum of it all.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.formats.files import Bytes, Opener, map_file, wrong_kind
from realizar_jax.formats.ggml_types import GGML_IDS, GGML_TYPES
from realizar_jax.formats.json_file import MAX_JSON_BYTES, parse_object
from realizar_jax.formats.tensor import Contents, PendingTensor, Tensor, check_apart, check_writable

MAX_TENSORS = 1 << 16
MAX_DIMENSIONS = 8

_MAGIC = b"APR\0"
_ALIGNMENT = 64
_NAME_BYTES = 256  # aprender cuts longer names
_HEADER = struct.Struct("<4sBBHIQIQQI20s")
_FOOTER_BYTES = 4
_ROW_MAJOR = 0x0400
_REFUSED_FLAGS = {
    0x0001: "is compressed with LZ4",
    0x0002: "is compressed with Zstandard",
    0x0004: "is encrypted",
    0x0010: "is one file of a sharded model",
    0x0800: "is column-major",
    0xF000: "has flags with no known meaning",
}
_HEADS = ("lm_head.weight", "output.weight")

# realizar's converter gives a tensor its GGML id, and aprender gives the low ids other meanings. Sizes tell them apart.
_TYPES = {type_id: (kind.name,) for type_id, kind in GGML_TYPES.items() if kind.block > 1} | {
    0: ("F32",),
    1: ("F16",),
    2: ("Q4_0", "BF16"),
    3: ("Q4_1", "F64"),
    4: ("I32",),
    5: ("I64",),
    6: ("Q5_0", "I8"),
    7: ("Q5_1", "U8"),
    8: ("Q8_0", "APR_Q4"),
    9: ("APR_Q8",),
    30: ("BF16",),
    128: ("APR_Q4",),
    129: ("APR_Q8",),
}
_IDS = {name: type_id for type_id in sorted(_TYPES) for name in _TYPES[type_id]}  # of two ids, the higher is current


class _Header(NamedTuple):
    magic: bytes
    major: int
    minor: int
    flags: int
    tensor_count: int
    metadata_start: int
    metadata_bytes: int
    index_start: int
    data_start: int
    checksum: int = 0
    reserved: bytes = b""

    def true_checksum(self) -> int:
        packed = _HEADER.pack(*self)
        return zlib.crc32(packed[:40] + packed[44:])


class _Entry(NamedTuple):
    name: str
    type_id: int
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def read_apr(path: Path, open: Opener = map_file, *, verify: bool = False) -> Contents:
    """Only the header is read, unless `verify` asks to check the whole file against its footer, where it has one.

    Metadata that is null is left out, and so is an output head of no bytes, which stands for a tied one.
    """
    data = open(path)
    header = _read_header(path, data)
    metadata = _read_metadata(path, data, header)
    entries = _read_index(path, data, header)

    end = header.data_start + max((entry.offset + _padded(entry.nbytes) for entry in entries), default=0)
    if len(data) < end or end < len(data) < end + _FOOTER_BYTES:
        raise FileError(f"{path} is truncated or damaged: it has {len(data):,} bytes, and its tensors end at {end:,}")
    if verify and len(data) > end and not _matches_footer(data, end):
        raise FileError(f"{path} is damaged: its bytes do not match the checksum in its footer")

    tensors: dict[str, Tensor] = {}
    for entry in entries:
        if entry.name in tensors:
            raise FileError(f"{path} is damaged: the tensor {entry.name!r} appears twice")
        if entry.offset % _ALIGNMENT:
            raise FileError(f"{path} is damaged: the tensor {entry.name!r} is not aligned to {_ALIGNMENT} bytes")
        if entry.nbytes or entry.name not in _HEADS:
            kind = _type_of(path, entry, metadata)
            tensors[entry.name] = Tensor(kind, entry.shape, entry.nbytes, header.data_start + entry.offset, data)
    check_apart(path, tensors)
    return Contents(metadata, tensors, (path,))


def write_apr(file: BinaryIO, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]) -> None:
    """Metadata holds what JSON can, and NumPy scalars and arrays."""
    check_writable("APR", tensors, _IDS, rank=MAX_DIMENSIONS, name_bytes=_NAME_BYTES)
    checksum = 0
    for section in _sections(metadata, tensors):
        padding = bytes(-len(section) % _ALIGNMENT)
        file.write(section)
        file.write(padding)
        checksum = zlib.crc32(padding, zlib.crc32(section, checksum))
        del section  # or it would still be held while the next is made
    file.write(_footer(checksum))


def _sections(metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]) -> Iterator[bytes | memoryview]:
    try:
        text = json.dumps(metadata, separators=(",", ":"), ensure_ascii=False, allow_nan=False, default=_plain).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"APR metadata must be JSON: {error}") from error
    entries, offset = [], 0
    for tensor in tensors:
        if not (sizes := _sizes(tensor.type, tensor.shape)):
            raise InputError(f"the rows of {tensor.name!r} {tensor.shape} are not whole {tensor.type} blocks")
        entries.append(_Entry(tensor.name, _IDS[tensor.type], tensor.shape, offset, sizes[0]))
        offset += _padded(sizes[0])
    index = b"".join(map(_packed_entry, sorted(entries)))  # aprender insists on the order of the names

    index_start = _HEADER.size + _padded(len(text))
    data_start = index_start + _padded(len(index))
    header = _Header(_MAGIC, 2, 0, _ROW_MAJOR, len(tensors), _HEADER.size, len(text), index_start, data_start)
    yield from (_HEADER.pack(*header._replace(checksum=header.true_checksum())), text, index)
    for tensor, entry in zip(tensors, entries, strict=True):
        yield tensor.checked_bytes(entry.nbytes)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _packed_entry(entry: _Entry) -> bytes:
    name, rank = entry.name.encode(), len(entry.shape)
    layout = f"<H{len(name)}sBB{rank}QQQ"
    return struct.pack(layout, len(name), name, entry.type_id, rank, *entry.shape, entry.offset, entry.nbytes)


def _read_header(path: Path, data: Bytes) -> _Header:
    if data[:4] != _MAGIC:
        raise wrong_kind(path, data, "an APR v2 file")
    if len(data) < _HEADER.size:
        raise FileError(f"{path} is truncated: its header runs past its {len(data):,} bytes")
    header = _Header(*_HEADER.unpack(data[: _HEADER.size]))
    # These come before the checksum, since the programs that write such files do not all fill it in.
    for bits, fault in _REFUSED_FLAGS.items():
        if header.flags & bits:
            raise UnsupportedError(f"{path} {fault}, which is not supported")
    if data[header.index_start : header.index_start + 2] == b"[{":
        raise UnsupportedError(f"{path} has APR's header over an index and weights in JSON, which is not supported")
    if header.checksum != header.true_checksum():
        raise FileError(f"{path} is damaged: its header does not match its checksum")
    if header.major != 2:
        raise UnsupportedError(f"{path} has APR version {header.major}.{header.minor}; version 2 is supported")
    if not _HEADER.size <= header.metadata_start <= header.index_start - header.metadata_bytes:
        raise FileError(f"{path} is damaged: its metadata is not between its header and its index")
    if not header.index_start <= header.data_start <= len(data):
        raise FileError(f"{path} is truncated or damaged: its index does not lie within its {len(data):,} bytes")
    if header.tensor_count > MAX_TENSORS:
        raise FileError(f"{path} is over the limit of {MAX_TENSORS:,} tensors")
    if max(header.metadata_bytes, header.data_start - header.index_start) > MAX_JSON_BYTES:
        raise FileError(f"{path} has metadata or an index over the limit of {MAX_JSON_BYTES:,} bytes")
    return header


def _read_metadata(path: Path, data: Bytes, header: _Header) -> dict[str, Any]:
    try:
        metadata = parse_object(data[header.metadata_start : header.metadata_start + header.metadata_bytes])
    except ValueError as error:
        raise FileError(f"{path} is damaged: its metadata is not a JSON object ({error})") from error
    if metadata.get("sharding") is not None:
        raise UnsupportedError(f"{path} is one file of a sharded model, which is not supported")
    return {key: value for key, value in metadata.items() if value is not None}


def _read_index(path: Path, data: Bytes, header: _Header) -> list[_Entry]:
    index, position = data[header.index_start : header.data_start], 0

    def take(layout: str) -> tuple[Any, ...]:
        nonlocal position
        start, position = position, position + struct.calcsize(layout)
        if position > len(index):
            raise FileError(f"{path} is damaged: its index is too short for {header.tensor_count:,} tensors")
        return struct.unpack_from(layout, index, start)

    entries = []
    for _ in range(header.tensor_count):
        encoded, type_id, rank = take(f"<{take('<H')[0]}sBB")
        name = encoded.decode(errors="replace")
        if rank > MAX_DIMENSIONS:
            raise FileError(f"{path}: the tensor {name!r} has {rank} dimensions, over the limit of {MAX_DIMENSIONS}")
        entries.append(_Entry(name, type_id, take(f"<{rank}Q"), *take("<QQ")))
    return entries


def _type_of(path: Path, entry: _Entry, metadata: Mapping[str, Any]) -> str:
    name, type_id, shape, _, nbytes = entry
    if type_id not in _TYPES:
        raise UnsupportedError(f"{path}: the tensor {name!r} has the unknown type id {type_id}")
    kind = next((kind for kind in _TYPES[type_id] if nbytes in _sizes(kind, shape)), None)
    # This converter once wrote Q4_K, Q6_K and Q8_0 as 8, 9 and 10, and Q4_K is exactly as large as APR_Q4.
    if metadata.get("model_type") == "transformer_lm_q4k" and type_id in (8, 9, 10) and kind != "Q8_0":
        raise UnsupportedError(
            f"{path}: the type id {type_id} of {name!r} is ambiguous in files from realizar's converter; load the GGUF"
        )
    if kind is None:
        kinds = " or ".join(_TYPES[type_id])
        raise FileError(f"{path} is damaged: {name!r} has {nbytes:,} bytes, which is not {kinds} {shape}")
    return kind


def _sizes(type_name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes in bytes that a tensor may have, the usual one first."""
    count = math.prod(shape)
    match type_name:
        case "U8":
            return (count,)
        case "APR_Q8":
            return (4 + count,)
        case "APR_Q4":
            return (_padded(count, 32) // 32 * 18,)
    kind = GGML_TYPES[GGML_IDS[type_name]]
    shapes = [shape]
    if type_name in ("Q4_K", "Q6_K") and shape:  # aprender pads each row to whole blocks, or else the flattened tensor
        shapes = [(*shape[:-1], _padded(shape[-1], kind.block)), (_padded(count, kind.block),)]
    return tuple(size for size in map(kind.nbytes, shapes) if size is not None)


def _padded(size: int, multiple: int = _ALIGNMENT) -> int:
    return size + -size % multiple


def _matches_footer(data: Bytes, end: int) -> bool:
    checksum, step = 0, 1 << 20
    for start in range(0, end, step):
        checksum = zlib.crc32(data[start : min(start + step, end)], checksum)
    return data[end : end + _FOOTER_BYTES] == _footer(checksum)


def _footer(checksum: int) -> bytes:
    return checksum.to_bytes(_FOOTER_BYTES, "little")
