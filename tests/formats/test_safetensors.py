import json

import pytest
import safetensors.numpy
import torch
from safetensors.torch import save_file

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.files import format_by_content
from realizar_jax.formats.safetensors import read_index, read_safetensors, read_shards


def write(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(first, last, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, last]}


@pytest.mark.parametrize("padding", range(4))
def test_tensors_read_back_at_any_alignment(tmp_path, padding):
    types = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
    tensors = {name: torch.arange(15).reshape(3, 5).to(dtype) for name, dtype in types.items()}
    save_file({**tensors, "empty": torch.zeros(0, 2), "scalar": torch.tensor(1.0)}, tmp_path / "a", {"format": "pt"})
    saved = (tmp_path / "a").read_bytes()
    start = 8 + int.from_bytes(saved[:8], "little")

    found = read_safetensors(write(tmp_path / "b", saved[8:start] + b" " * padding, saved[start:]))
    assert (found.pop("empty").shape, found.pop("scalar").shape) == ((0, 2), ())
    assert {name: (tensor.type, tensor.shape, tensor.raw.tobytes()) for name, tensor in found.items()} == {
        name: (name, (3, 5), tensor.view(torch.uint8).numpy().tobytes()) for name, tensor in tensors.items()
    }


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, 12, "'b' overlaps"),
        ({"a": entry(0, 8), "b": entry(12, 20)}, 20, "'b' follows a gap"),
        ({"a": entry(0, 8)}, 9, "1 bytes follow"),
        ({"a": entry(0, 8)}, 7, "truncated: 'a'"),
        ({"a": entry(0, 8, shape=[3])}, 8, r"8 bytes, which is not F32 \(3,\)"),
        ({"a": entry(0, 8, shape=[2**62, 2**62])}, 8, "8 bytes, which is not"),
        ({"a": entry(8, 0)}, 8, "-8 bytes"),
        ({"a": entry(-8, 0)}, 8, "malformed"),
        ({"a": entry(0, 8, shape=[-1, -2])}, 8, "malformed"),
        ({"a": entry(0, 8, shape=[2.0])}, 8, "malformed"),
        ({"a": [1]}, 8, "malformed"),
        ({"a": entry(0, 4, shape=[1] * 9)}, 4, "9 dimensions"),
        ({"a": entry(0, 8, dtype="F128")}, 8, "unknown type 'F128'"),
        (b'{"a": ', 0, "not a JSON object"),
        (b'{"a": "\xff"}', 0, "not a JSON object"),
    ],
)
def test_faults_are_named(tmp_path, header, size, message):
    with pytest.raises((FileError, UnsupportedError), match=message):
        read_safetensors(write(tmp_path / "m", header, bytes(size)))


@pytest.mark.parametrize(("length", "message"), [(2**63, "header runs past"), (150_000_000, "over the limit")])
def test_header_length_is_checked(tmp_path, length, message):
    with (tmp_path / "m").open("wb") as file:
        file.write(length.to_bytes(8, "little") + b"{}")
        file.truncate(200_000_000)
    with pytest.raises(FileError, match=message):
        read_safetensors(tmp_path / "m")


@pytest.mark.parametrize("shard", ["../m", "a/../../m", "/m", "..\\m", "C:m", "", "a\0", 3])
def test_shards_stay_inside_the_folder(tmp_path, shard):
    (tmp_path / "index").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(FileError, match="not a file inside its folder"):
        read_index(tmp_path / "index")


@pytest.mark.parametrize(
    ("shards", "message"),
    [({"m": ["a", "b", "c"]}, "lacks the tensor 'c'"), ({"m": ["a"]}, "holds the tensor 'b'"), ({"n": []}, "exist")],
)
def test_shards_must_agree_with_the_index(tmp_path, shards, message):
    write(tmp_path / "m", {"a": entry(0, 8), "b": entry(8, 16)}, bytes(16))
    with pytest.raises(FileError, match=message):
        read_shards(tmp_path, shards)


def test_a_header_may_begin_with_spaces_as_it_may_for_the_library(tmp_path):
    header = b'  {"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    (path := tmp_path / "padded").write_bytes(len(header).to_bytes(8, "little") + header + b"\7")
    assert format_by_content(path) == "safetensors"
    assert read_safetensors(path)["a"].raw == safetensors.numpy.load_file(path)["a"] == 7
