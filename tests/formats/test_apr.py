import io
import json
import struct
import zlib

import numpy as np
import pytest

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.apr import read_apr, write_apr
from realizar_jax.formats.tensor import PendingTensor

# Worked out from the format's description, apart from this code. The other rows are zero.
EXAMPLE_ROWS = {
    0x000: "41 50 52 00 02 00 00 04 02 00 00 00 40 00 00 00",
    0x010: "00 00 00 00 15 00 00 00 80 00 00 00 00 00 00 00",
    0x020: "00 01 00 00 00 00 00 00 18 98 5f cb 00 00 00 00",
    0x040: "7b 22 6d 6f 64 65 6c 5f 74 79 70 65 22 3a 22 64",
    0x050: "65 6d 6f 22 7d 00 00 00 00 00 00 00 00 00 00 00",
    0x080: "01 00 62 81 01 03 00 00 00 00 00 00 00 00 00 00",
    0x090: "00 00 00 00 00 07 00 00 00 00 00 00 00 01 00 77",
    0x0A0: "00 02 02 00 00 00 00 00 00 00 03 00 00 00 00 00",
    0x0B0: "00 00 40 00 00 00 00 00 00 00 18 00 00 00 00 00",
    0x100: "00 00 00 3f 02 fc 7f 00 00 00 00 00 00 00 00 00",
    0x140: "00 00 80 3f 00 00 00 40 00 00 40 40 00 00 80 40",
    0x150: "00 00 a0 40 00 00 c0 40 00 00 00 00 00 00 00 00",
    0x180: "9d a5 82 e7",
}
EXAMPLE = b"".join(bytes.fromhex(EXAMPLE_ROWS.get(start, "00" * 16)) for start in range(0, 0x190, 16))
EXAMPLE_TENSORS = {
    "b": ("APR_Q8", (3,), struct.pack("<f3b", 0.5, 2, -4, 127)),
    "w": ("F32", (2, 3), struct.pack("<6f", 1, 2, 3, 4, 5, 6)),
}
CONVERTED = {"model_type": "transformer_lm_q4k"}


def padded(data):
    return data + bytes(-len(data) % 64)


def entry(type_id, shape, size, name="t", offset=0):
    return struct.pack(
        f"<H{len(name)}sBB{len(shape)}QQQ", len(name), name.encode(), type_id, len(shape), *shape, offset, size
    )


def raw_file(*entries, metadata=b"{}", size=4096, **fields):
    """`size` bytes of data follow the index. Keywords replace the header's fields."""
    text = metadata if isinstance(metadata, bytes) else json.dumps(metadata).encode()
    index = padded(b"".join(entries))
    index_start = 64 + len(padded(text))
    header = {"magic": b"APR\0", "major": 2, "minor": 0, "flags": 0, "count": len(entries), "text_start": 64}
    header |= {"text_bytes": len(text), "index_start": index_start, "data_start": index_start + len(index)} | fields
    packed = struct.pack("<4sBBHIQIQQ", *header.values())
    return padded(packed + struct.pack("<I", zlib.crc32(packed + bytes(20)))) + padded(text) + index + bytes(size)


@pytest.fixture
def read(tmp_path):
    def call(data, **options):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_bytes(data)
        return read_apr(path, **options)

    return call


@pytest.mark.parametrize("data", [EXAMPLE, EXAMPLE[:-4]], ids=["footer", "no footer"])
def test_the_example_reads(read, data):
    file = read(data, verify=True)
    assert file.metadata == {"model_type": "demo"}
    assert {name: (t.type, t.shape, t.raw.tobytes()) for name, t in file.tensors.items()} == EXAMPLE_TENSORS


def test_the_example_is_written_byte_for_byte():
    tensors = [
        PendingTensor(name, kind, shape, lambda raw=raw: np.frombuffer(raw, np.uint8))
        for name, (kind, shape, raw) in EXAMPLE_TENSORS.items()
    ]
    write_apr(file := io.BytesIO(), {"model_type": "demo"}, tensors)
    assert file.getvalue() == EXAMPLE


def test_the_index_is_sorted_by_bytes_and_the_data_keeps_its_order(read):
    names = ["blk.2.", "é", "blk.10.", "Z"]
    metadata = {"scores": np.array([0.1], np.float32), "size": np.int64(3), "text": "日本"}
    write_apr(file := io.BytesIO(), metadata, [PendingTensor(name, "F64", (1,), lambda: np.ones(1)) for name in names])
    found = read(file.getvalue(), verify=True)
    assert list(found.tensors) == ["Z", "blk.10.", "blk.2.", "é"]
    assert sorted(names, key=lambda name: found.tensors[name].offset) == names
    assert found.metadata == {"scores": [np.float32(0.1)], "size": 3, "text": "日本"}


def test_the_footer_is_checked_only_on_request(read):
    damaged = EXAMPLE[:0x140] + b"\1" + EXAMPLE[0x141:]
    assert read(damaged).tensors["w"].raw[0] == 1
    with pytest.raises(FileError, match="footer"):
        read(damaged, verify=True)


def test_every_truncation_is_refused_but_the_loss_of_the_whole_footer(read):
    for length in {*range(len(EXAMPLE))} - {len(EXAMPLE) - 4}:
        with pytest.raises(FileError):
            read(EXAMPLE[:length])


@pytest.mark.parametrize(
    ("type_id", "shape", "size", "expected"),
    [
        (2, (2, 64), 72, "Q4_0"),
        (2, (2, 64), 256, "BF16"),
        (3, (2, 64), 80, "Q4_1"),
        (3, (2, 64), 1024, "F64"),
        (6, (2, 64), 88, "Q5_0"),
        (6, (2, 64), 128, "I8"),
        (7, (2, 64), 96, "Q5_1"),
        (7, (2, 64), 128, "U8"),
        (8, (2, 64), 136, "Q8_0"),
        (8, (2, 64), 72, "APR_Q4"),
        (9, (32,), 36, "APR_Q8"),
        (128, (3, 11), 36, "APR_Q4"),
        (12, (4, 300), 4 * 2 * 144, "Q4_K"),
        (12, (4, 300), 5 * 144, "Q4_K"),
        (14, (4, 300), 4 * 2 * 210, "Q6_K"),
        (14, (4, 300), 5 * 210, "Q6_K"),
    ],
)
def test_sizes_settle_types(read, type_id, shape, size, expected):
    tensor = read(raw_file(entry(type_id, shape, size))).tensors["t"]
    assert (tensor.type, tensor.shape, tensor.nbytes) == (expected, shape, size)


def test_what_the_rust_tools_leave_in_their_files(read):
    entries = entry(0, (8, 4), 0, "lm_head.weight"), entry(8, (32,), 34)
    file = read(raw_file(*entries, metadata=CONVERTED | {"name": None, "sharding": None}, flags=0x07E8))
    assert file.metadata == CONVERTED
    assert {name: tensor.type for name, tensor in file.tensors.items()} == {"t": "Q8_0"}


UNSUPPORTED = {
    "compressed with LZ4": raw_file(flags=0x0401),
    "compressed with Zstandard": raw_file(flags=0x0002),
    "encrypted": raw_file(flags=0x0004),
    "sharded": raw_file(flags=0x0010),
    "a sharded model": raw_file(metadata={"sharding": {"shard_count": 2}}),
    "column-major": raw_file(flags=0x0800),
    "no known meaning": raw_file(flags=0x4000),
    "version 3.0": raw_file(major=3),
    "weights in JSON": raw_file(b'[{"name":"weights"}]'),
    "unknown type id 31": raw_file(entry(31, (1,), 4)),
    "id 8 of 't' is ambiguous": raw_file(entry(8, (256,), 144), metadata=CONVERTED),
    "id 9 of 't' is ambiguous": raw_file(entry(9, (256,), 210), metadata=CONVERTED),
    "id 10 of 't' is ambiguous": raw_file(entry(10, (256,), 84), metadata=CONVERTED),
}
DAMAGED = {
    "classical models": raw_file(magic=b"APRN"),
    "APR1 format": raw_file(magic=b"APR1"),
    "marked APR2": raw_file(magic=b"APR2"),
    "header does not match its checksum": EXAMPLE[:50] + b"\1" + EXAMPLE[51:],
    "metadata is not between": raw_file(text_bytes=2**32 - 1),
    "index does not lie within": raw_file(data_start=2**64 - 1),
    "metadata is not a JSON object": raw_file(metadata=[1]),
    "limit of 65,536 tensors": raw_file(count=2**32 - 1),
    "too short for 9 tensors": raw_file(entry(0, (1,), 4), count=9),
    "9 dimensions": raw_file(entry(0, (1,) * 9, 4)),
    "'t' appears twice": raw_file(entry(0, (1,), 4), entry(0, (1,), 4, offset=64)),
    "not aligned": raw_file(entry(0, (1,), 4, offset=4)),
    "'t' and 'u' overlap": raw_file(entry(0, (17,), 68), entry(0, (1,), 4, "u", 64)),
    "truncated": raw_file(entry(0, (2**61,), 2**63)),
    "0 bytes, which is not F32": raw_file(entry(0, (8, 4), 0)),
    "not Q4_0 or BF16": raw_file(entry(2, (2, 16), 18)),
    "not Q5_K": raw_file(entry(13, (1, 300), 2 * 176)),
}


@pytest.mark.parametrize("message", UNSUPPORTED | DAMAGED)
def test_faults_are_named(read, message):
    with pytest.raises(UnsupportedError if message in UNSUPPORTED else FileError, match=message):
        read((UNSUPPORTED | DAMAGED)[message])


def test_metadata_size_limit(tmp_path):
    with (tmp_path / "m").open("wb") as file:
        file.write(raw_file(text_bytes=2**27, index_start=2**28, data_start=2**28))
        file.truncate(2**28)
    with pytest.raises(FileError, match="over the limit"):
        read_apr(tmp_path / "m")
