import ctypes
import re
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from benchmarks import llamacpp
from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats import gguf as ours
from realizar_jax.formats.ggml_types import GGML_TYPES
from realizar_jax.formats.gguf import read_gguf
from tests.tiny_models import write_gguf

LLAMA = {"general.architecture": "llama"}
RANDOM = np.random.default_rng(0)
TENSORS = {
    name: RANDOM.standard_normal(shape, np.float32) for name, shape in {"a": (3,), "b": (5, 7), "c": (2, 3, 5)}.items()
}
STRING, ARRAY = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY


def assert_holds_tensors(file):
    assert file.tensors.keys() == TENSORS.keys()
    for name, values in TENSORS.items():
        tensor = file.tensors[name]
        assert (tensor.type, tensor.shape, tensor.raw.tobytes()) == ("F32", values.shape, values.tobytes())


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def entry(name, dimensions, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, kind, offset)


def raw_file(keys=(), entries=(), *, version=3, counts=None):
    header = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(entries), len(keys))))
    return b"".join([header, *keys, *entries, bytes(512)])


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_tensors_read_back_wherever_the_header_ends(tmp_path, alignment):
    for length in range(1, 65):
        metadata = {**LLAMA, "general.alignment": alignment, "general.name": "n" * length}
        assert_holds_tensors(read_gguf(write_gguf(tmp_path / f"{length}.gguf", metadata, TENSORS)))


def test_every_value_type_reads_back(tmp_path):
    numbers = {"UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -2, "UINT32": 2**32 - 1, "INT32": -3}
    numbers |= {"UINT64": 2**64 - 1, "INT64": -(2**63), "FLOAT32": 0.25, "FLOAT64": 0.1, "BOOL": True}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for name, value in numbers.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(f"{name}s", [value] * 3, ARRAY, gguf.GGUFValueType[name])
    writer.add_array("words", ["", "日本語", "a\0b"])
    writer.add_array("nested", [["x"], ["y", "z"]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    metadata = read_gguf(tmp_path / "m.gguf").metadata
    for name, value in numbers.items():
        assert (metadata[name], type(metadata[name])) == (value, type(value))
        assert metadata[f"{name}s"].tolist() == [value] * 3
    assert metadata["words"] == ["", "日本語", "a\0b"]
    assert metadata["nested"] == [["x"], ["y", "z"]]


def test_type_table_agrees_with_gguf():
    expected = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    expected[9] = ("Q8_1", 32, 36)  # the size of ggml's C struct; the Python package has an older one
    assert expected.items() <= GGML_TYPES.items()


@pytest.mark.llamacpp
def test_type_table_is_that_of_ggml():
    ggml = ctypes.CDLL(str(next(llamacpp.tool("llama-quantize").parent.glob("libggml-base.*"))))
    ggml.ggml_type_name.restype = ctypes.c_char_p
    count = int(re.search(r"GGML_TYPE_COUNT += (\d+)", (llamacpp.source() / "ggml/include/ggml.h").read_text())[1])
    theirs = {
        type_id: (ggml.ggml_type_name(type_id).decode().upper(), block, ggml.ggml_type_size(type_id))
        for type_id in range(count)
        if (block := ggml.ggml_blck_size(type_id))
    }
    assert theirs == GGML_TYPES


@pytest.mark.parametrize("read_ahead", [0, 1, 7, 8, 9, 50])
def test_a_header_that_is_read_in_pieces(tmp_path, monkeypatch, read_ahead):
    monkeypatch.setattr(ours, "_READ_AHEAD", read_ahead)
    words = ["語" * (length % 5) for length in range(60)]
    file = read_gguf(write_gguf(tmp_path / "m.gguf", LLAMA | {"words": words, "ids": [1, 2], "more": words}, TENSORS))
    assert (file.metadata["words"], file.metadata["ids"].tolist(), file.metadata["more"]) == (words, [1, 2], words)
    assert_holds_tensors(file)


def test_version_2(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", LLAMA, TENSORS)
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert_holds_tensors(read_gguf(path))


def test_big_endian_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match="big-endian"):
        read_gguf(write_gguf(tmp_path / "m.gguf", LLAMA, TENSORS, endianess=gguf.GGUFEndian.BIG))


def test_split_file_reads_from_any_part(tmp_path):
    write_gguf(tmp_path / "m.gguf", LLAMA, TENSORS, split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        file = read_gguf(part)
        assert_holds_tensors(file)
        assert (file.metadata["general.architecture"], file.paths) == ("llama", tuple(parts))

    with pytest.raises(FileError, match="one of 3 parts"):
        read_gguf(parts[1].rename(tmp_path / "renamed.gguf"))
    with pytest.raises(FileError, match=r"00002-of-00003\.gguf does not exist"):
        read_gguf(parts[0])
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(FileError, match="same tensor twice"):
        read_gguf(parts[0])


@pytest.mark.parametrize(("name", "claim"), [(b"split.no", 0), (b"split.count", 3), (b"split.tensors.count", 5)])
def test_a_part_of_another_file_is_not_joined(tmp_path, name, claim):
    first, second = (tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2))
    first.write_bytes(raw_file([key(b"split.count", 0, b"\2")], [entry(b"t", [1])]))
    second.write_bytes(raw_file([key(name, 0, bytes([claim]))], [entry(b"u", [1])]))
    with pytest.raises(FileError, match=f"00002.gguf does not belong.*{name.decode()}"):
        read_gguf(first)


FAULTS = {
    "version 1": raw_file(version=1),
    "too short for .* tensors": raw_file(counts=(2**60, 0)),
    "too short for .* metadata keys": raw_file(counts=(0, 2**60)),
    "too short for .* strings": raw_file([key(b"k", ARRAY, struct.pack("<IQ", STRING, 2**40))]),
    "too short for .* nested arrays": raw_file([key(b"k", ARRAY, struct.pack("<IQ", ARRAY, 2**40))]),
    "header runs past": raw_file([key(b"k", STRING, struct.pack("<Q", 2**64 - 1))]),
    "past its 569": raw_file([key(b"k", ARRAY, struct.pack("<IQQ", STRING, 2, 2**64 - 1))]),
    "runs past its": raw_file([key(b"k", ARRAY, struct.pack("<IQ", 6, 2**62))]),
    "limit of 4 levels": raw_file([key(b"k", ARRAY, struct.pack("<IQ", ARRAY, 1) * 5000)]),
    "limit of 65,536 tensors": raw_file(entries=[entry(b"t", [1])] * 65_537),
    "unknown type id 13": raw_file([key(b"k", 13, b"")]),
    "key 'k' appears twice": raw_file([key(b"k", 0, b"\1")] * 2),
    "alignment is not a power of two": raw_file([key(b"general.alignment", 0, b"\0")]),
    "not a power of two": raw_file([key(b"general.alignment", 0, b"\x18")]),
    "split.count": raw_file([key(b"split.count", STRING, string(b"2"))]),
    "tensor 't' appears twice": raw_file(entries=[entry(b"t", [1]), entry(b"t", [1], offset=32)]),
    "5 dimensions": raw_file(entries=[entry(b"t", [1] * 5)]),
    "'t' has the unknown type id 31": raw_file(entries=[entry(b"t", [32], kind=31)]),
    "not whole Q4_K blocks": raw_file(entries=[entry(b"t", [128, 2], kind=12)]),
    "not aligned": raw_file(entries=[entry(b"t", [1], offset=4)]),
    "truncated: 't'": raw_file(entries=[entry(b"t", [2**32, 2**32])]),
    "'t' and 'u' overlap": raw_file(entries=[entry(b"t", [9]), entry(b"u", [1], offset=32)]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(tmp_path, message):
    (tmp_path / "m").write_bytes(FAULTS[message])
    with pytest.raises((FileError, UnsupportedError), match=message):
        read_gguf(tmp_path / "m")


@pytest.mark.parametrize(
    "value",
    [(STRING, struct.pack("<Q", ours.MAX_HEADER_BYTES)), (ARRAY, struct.pack("<IQ", STRING, ours.MAX_STRINGS + 1))],
)
def test_limits_hold_in_a_file_large_enough_for_its_claims(tmp_path, value):
    with (tmp_path / "m").open("wb") as file:
        file.write(raw_file([key(b"k", *value)]))
        file.truncate(2 * ours.MAX_HEADER_BYTES)
    with pytest.raises(FileError, match="over the limit"):
        read_gguf(tmp_path / "m")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_release_gives_pages_back_and_keeps_the_bytes(tmp_path):
    values = np.ones(4 << 20, np.float32)
    path = write_gguf(tmp_path / "m.gguf", LLAMA, {"t": values})
    tensor = read_gguf(path).tensors["t"]

    def resident_bytes():
        return 1024 * int(Path("/proc/self/smaps").read_text().split(str(path))[1].split("Rss:")[1].split()[0])

    assert tensor.raw.view(np.float32).all()
    assert resident_bytes() >= values.nbytes
    tensor.release()
    assert resident_bytes() < values.nbytes // 4
    assert tensor.raw.tobytes() == values.tobytes()
