import io
import math
import weakref
from functools import partial

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.formats.apr import read_apr, write_apr
from realizar_jax.formats.ggml_types import GGML_IDS
from realizar_jax.formats.gguf import read_gguf, write_gguf
from realizar_jax.formats.safetensors import write_safetensors
from realizar_jax.formats.tensor import PendingTensor

WRITERS = {
    "gguf": lambda file, tensors: write_gguf(file, {}, tensors),
    "apr": lambda file, tensors: write_apr(file, {}, tensors),
    "safetensors": write_safetensors,
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def random_tensor(name, type_name, blocks_shape):
    """Its last dimension is counted in blocks."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    raw = np.random.default_rng(list(name.encode())).integers(256, size=math.prod(blocks_shape) * block_bytes)
    return PendingTensor(name, type_name, (*blocks_shape[:-1], blocks_shape[-1] * block), partial(raw.astype, np.uint8))


def tensor_lists(types):
    shapes = st.lists(st.integers(1, 3), min_size=1, max_size=3)
    tensor = st.builds(random_tensor, st.text(min_size=1, max_size=15), st.sampled_from(types), shapes)
    return st.lists(tensor, min_size=1, max_size=8, unique_by=lambda tensor: tensor.name)


def summary(tensors):
    return {tensor.name: (tensor.type, tensor.shape, tensor.read().tobytes()) for tensor in tensors}


def pending(contents):
    return [PendingTensor(name, t.type, t.shape, lambda t=t: t.raw) for name, t in contents.tensors.items()]


def saved(path, write, *args):
    with path.open("wb") as file:
        write(file, *args)
    return path


WEIGHT_TYPES = [kind.name for kind in gguf.GGMLQuantizationType if kind.name in GGML_IDS and kind.name != "Q8_1"]


@given(tensors=tensor_lists(WEIGHT_TYPES), alignment=st.sampled_from([None, 1, 8, 64, 4096]))
def test_gguf_reads_our_tensors(tmp_path_factory, tensors, alignment):
    metadata = {"general.alignment": alignment} if alignment else {}
    path = saved(tmp_path_factory.mktemp("gguf") / "m", write_gguf, metadata, tensors)
    theirs = gguf.GGUFReader(path).tensors
    assert [tensor.name for tensor in theirs] == [tensor.name for tensor in tensors]
    assert {t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data.tobytes()) for t in theirs} == summary(tensors)
    assert summary(pending(read_gguf(path))) == summary(tensors)


def test_gguf_reads_our_metadata(tmp_path):
    values = [
        (True, "BOOL"),
        (7, "UINT32"),
        (-7, "INT32"),
        (2**32, "UINT64"),
        (-(2**31) - 1, "INT64"),
        (0.25, "FLOAT32"),
        ("日本\0語", "STRING"),
        (np.uint16(3), "UINT16"),
        (np.float64(0.1), "FLOAT64"),
        (["", "é"], "ARRAY STRING"),
        (np.arange(6, dtype=np.int32)[::2], "ARRAY INT32"),
        (np.array([True, False]), "ARRAY BOOL"),
        (np.array([0.5, -np.inf], np.float32), "ARRAY FLOAT32"),
    ]
    metadata = {f"key {index}": value for index, (value, _) in enumerate(values)}
    reader = gguf.GGUFReader(saved(tmp_path / "m", write_gguf, metadata, []))
    for key, (value, types) in zip(metadata, values, strict=True):
        assert [kind.name for kind in reader.fields[key].types] == types.split()
        assert reader.fields[key].contents() == (value.tolist() if isinstance(value, np.ndarray) else value)


@pytest.mark.parametrize("value", [None, 2**64, [1], {}, np.float16(1), np.zeros((2, 2), np.float32)], ids=repr)
def test_metadata_that_gguf_has_no_type_for(value):
    with pytest.raises(InputError, match="'k'"):
        write_gguf(io.BytesIO(), {"k": value}, [])


@pytest.mark.parametrize("value", [math.nan, np.float32("inf"), b"", "\ud800"], ids=ascii)
def test_metadata_that_json_has_no_type_for(value):
    with pytest.raises(InputError, match="must be JSON"):
        write_apr(io.BytesIO(), {"k": value}, [])


def test_safetensors_reads_our_files_and_every_tensor_is_aligned(tmp_path):
    types = {"BF16": ml_dtypes.bfloat16, "U8": np.uint8, "F32": np.float32, "F16": np.float16}
    values = np.arange(15).reshape(5, 3).T
    tensors = [PendingTensor(f"é {name}", name, (3, 5), partial(values.astype, dtype)) for name, dtype in types.items()]
    tensors.append(PendingTensor("scalar", "F64", (), lambda: np.array(0.5)))
    path = saved(tmp_path / "m", write_safetensors, tensors)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert file.get_tensor("scalar").tolist() == 0.5
        for name, dtype in zip(types, (torch.bfloat16, torch.uint8, torch.float32, torch.float16), strict=True):
            assert torch.equal(file.get_tensor(f"é {name}"), torch.tensor(values, dtype=dtype))
    for tensor in tensors:
        assert path.read_bytes().index(tensor.read().tobytes()) % tensor.read().itemsize == 0


def test_every_block_type_survives_gguf_to_apr_to_gguf(tmp_path):
    types = [name for name in WEIGHT_TYPES if name != "I16"]
    shapes = [(1,), (3, 2), (2, 3, 1)]
    tensors = [random_tensor(f"{name} {shape}", name, shape) for name in types for shape in shapes]
    first = saved(tmp_path / "first", write_gguf, {}, tensors)
    apr = read_apr(saved(tmp_path / "apr", write_apr, {}, pending(read_gguf(first))), verify=True)
    assert summary(pending(read_gguf(saved(tmp_path / "last", write_gguf, {}, pending(apr))))) == summary(tensors)


@each_writer
def test_one_tensor_is_held_at_a_time(write):
    made = []

    def read():
        assert not any(earlier() is not None for earlier in made)
        made.append(weakref.ref(values := np.ones(5, np.float32)))
        return values

    write(io.BytesIO(), [PendingTensor(name, "F32", (5,), read) for name in "cab"])
    assert len(made) == 3


@each_writer
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([("a", "F32", (2, 3))], r"'a' has 16 bytes, but F32 \(2, 3\) takes 24"),
        ([("a", "F16", (4,))], "takes 8"),
        ([("a", "F32", (4,))] * 2, "2 tensors are named 'a'"),
        ([("a", "F128", (1,))], "cannot hold 'a', which is F128"),
        ([("a", "F32", (1,) * 8 + (4,))], "cannot hold 'a'"),
        ([("a", "Q4_0", (2, 16))], "not whole Q4_0 blocks|SafeTensors cannot hold"),
    ],
)
def test_tensors_that_are_not_what_they_say(write, tensors, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        write(io.BytesIO(), [PendingTensor(*tensor, lambda: np.zeros(4, np.float32)) for tensor in tensors])


@pytest.mark.parametrize(("format", "length"), [("gguf", 64), ("apr", 257)])
def test_names_that_other_programs_would_refuse_or_cut(format, length):
    WRITERS[format](io.BytesIO(), [random_tensor("n" * (length - 1), "F32", (1,))])
    with pytest.raises(UnsupportedError, match=f"over {length - 1} bytes"):
        WRITERS[format](io.BytesIO(), [random_tensor("n" * length, "F32", (1,))])
