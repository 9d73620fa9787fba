import io

import pytest
import safetensors.torch
import torch

from realizar_jax.errors import FileError
from realizar_jax.formats.gguf import read_gguf
from realizar_jax.formats.json_file import MAX_JSON_BYTES, read_json
from realizar_jax.formats.safetensors import read_safetensors

READERS = [read_gguf, read_safetensors, read_json]


def pickled(**options):
    torch.save({"a": torch.zeros(2)}, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("is empty", b""),
        ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"),
        ("HTML page", b"\n<!DOCTYPE html>\n<html></html>"),
        ("PyTorch pickle", pickled()),
        ("PyTorch pickle", pickled(_use_new_zipfile_serialization=False)),
        ("is not a", b"some notes"),
    ],
    ids=["empty", "lfs", "html", "torch", "old torch", "text"],
)
def test_a_wrong_file_is_called_what_it_is(tmp_path, read, kind, content):
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(FileError, match=kind):
        read(tmp_path / "m")


def test_each_format_recognises_the_other(tmp_path):
    (tmp_path / "a").write_bytes(safetensors.torch.save({"a": torch.zeros(2)}))
    with pytest.raises(FileError, match="it is a SafeTensors file"):
        read_gguf(tmp_path / "a")
    (tmp_path / "b").write_bytes(b"GGUF\3" + bytes(19))
    with pytest.raises(FileError, match="it is a GGUF file"):
        read_safetensors(tmp_path / "b")


@pytest.mark.parametrize("read", READERS)
def test_a_path_that_is_no_file(tmp_path, read):
    with pytest.raises(FileError, match="does not exist"):
        read(tmp_path / "m")
    with pytest.raises(FileError, match="is not a file"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "c").write_bytes('{\r\n"é": 1\r\n}\r\n'.encode(encoding))
    assert read_json(tmp_path / "c") == {"é": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [("[1]", "found list"), ('{"a": 1\n"b": 2}', "line 2"), ("[" * 10**6, "too deeply"), ("1" * 10**5, "digits")],
    ids=["list", "syntax", "deep", "long number"],
)
def test_bad_json(tmp_path, text, message):
    (tmp_path / "c").write_text(text)
    with pytest.raises(FileError, match=message):
        read_json(tmp_path / "c")


def test_json_size_limit(tmp_path):
    with (tmp_path / "c").open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(FileError, match="over the limit"):
        read_json(tmp_path / "c")
