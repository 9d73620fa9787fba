"""SafeTensors files, single or sharded, as memory-mapped tensors, and a writer. Only the headers are read."""

import json
import math
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.files import Bytes, Opener, map_file, wrong_kind
from realizar_jax.formats.json_file import MAX_JSON_BYTES, parse_object, read_json
from realizar_jax.formats.tensor import PendingTensor, Tensor, check_writable

MAX_DIMENSIONS = 8

_TYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
_BITS = {name: bits for bits, names in _TYPES_BY_BITS.items() for name in names.split()}


def read_safetensors(path: Path, open: Opener = map_file) -> dict[str, Tensor]:
    data = open(path)
    if not data[8:512].lstrip().startswith(b"{"):
        raise wrong_kind(path, data, "a SafeTensors file")
    length = int.from_bytes(data[:8], "little")
    start = 8 + length
    if start > len(data):
        raise FileError(f"{path} is truncated or damaged: its header runs past its {len(data):,} bytes")
    if length > MAX_JSON_BYTES:
        raise FileError(f"{path} has a header over the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        header = parse_object(data[8:start])
    except ValueError as error:
        raise FileError(f"{path} is damaged: its header is not a JSON object ({error})") from error
    header.pop("__metadata__", None)
    tensors = {name: _tensor(path, name, entry, data, start) for name, entry in header.items()}

    # The format has the tensors fill the data exactly, which also exposes a wrong header length.
    end = start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != end:
            fault = "overlaps another" if tensor.offset < end else "follows a gap"
            raise FileError(f"{path} is damaged: the tensor {name!r} {fault}")
        end += tensor.nbytes
    if end != len(data):
        raise FileError(f"{path} is damaged: {len(data) - end:,} bytes follow its last tensor")
    return tensors


def read_index(path: Path) -> dict[str, list[str]]:
    """The shards that an index lists, each with the names of its tensors."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise FileError(f"{path} has no weight_map")
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        # Names are judged, not resolved paths: in the hub's cache every file is a link out of its folder.
        if not isinstance(shard, str) or not _stays_inside(shard):
            raise FileError(f"{path} names the shard {shard!r}, which is not a file inside its folder")
        shards.setdefault(shard, []).append(name)
    return dict(sorted(shards.items()))


def read_shards(folder: Path, shards: dict[str, list[str]], open: Opener = map_file) -> dict[str, Tensor]:
    """The tensors of all shards, which must be where `read_index` said they are."""
    tensors: dict[str, Tensor] = {}
    for shard, listed in shards.items():
        found = read_safetensors(folder / shard, open)
        if missing := set(listed) - found.keys():
            raise FileError(f"{folder / shard} lacks the tensor {min(missing)!r}, which the index lists in it")
        if extra := found.keys() - set(listed):
            raise FileError(f"{folder / shard} holds the tensor {min(extra)!r}, which the index does not list in it")
        tensors |= found
    return tensors


def write_safetensors(file: BinaryIO, tensors: Sequence[PendingTensor]) -> None:
    check_writable("SafeTensors", tensors, _BITS, rank=MAX_DIMENSIONS)
    # The format allows no padding between tensors, so the widest types go first to keep every one aligned.
    tensors = sorted(tensors, key=lambda tensor: -_BITS[tensor.type])
    sizes = [math.prod(tensor.shape) * _BITS[tensor.type] // 8 for tensor in tensors]
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # transformers looks for this
    offset = 0
    for tensor, size in zip(tensors, sizes, strict=True):
        header[tensor.name] = {"dtype": tensor.type, "shape": tensor.shape, "data_offsets": (offset, offset + size)}
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for tensor, size in zip(tensors, sizes, strict=True):
        file.write(tensor.checked_bytes(size))


def _stays_inside(name: str) -> bool:
    path = PureWindowsPath(name)  # splits at both kinds of slash, and knows drives
    return name.isprintable() and bool(path.parts) and not path.anchor and ".." not in path.parts


def _tensor(path: Path, name: str, entry: Any, data: Bytes, start: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [first, last]} if all(
            type(number) is int and 0 <= number < 1 << 64 for number in (*shape, first, last)
        ):
            pass
        case _:
            raise FileError(f"{path} is damaged: the entry for {name!r} is malformed")
    if dtype not in _BITS:
        raise UnsupportedError(f"{path}: the tensor {name!r} has the unknown type {dtype!r}")
    if len(shape) > MAX_DIMENSIONS:
        raise FileError(f"{path}: the tensor {name!r} has {len(shape)} dimensions, over the limit of {MAX_DIMENSIONS}")
    if math.prod(shape) * _BITS[dtype] != (last - first) * 8:
        raise FileError(f"{path} is damaged: {name!r} has {last - first:,} bytes, which is not {dtype} {tuple(shape)}")
    if start + last > len(data):
        raise FileError(f"{path} is truncated: {name!r} ends at byte {start + last:,} of {len(data):,}")
    return Tensor(dtype, tuple(shape), last - first, start + first, data)
