"""A damaged file gives a one-line refusal or a whole model: never a crash, and never a large allocation."""

import contextlib
import functools
import json
import struct
import tracemalloc
import zlib

import gguf
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import realizar_jax as rj
from tests.tiny_models import save_tiny

VARIANTS = ["llama3", "qwen3-next"]
GGUF, APR, SAFETENSORS, CONFIG = "m.gguf", "m.apr", "model.safetensors", "config.json"
MOST_BYTES = 32 << 20

EXTREMES = [0, 1, 2, 3, 255, 65_535, 2**20, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
NUMBERS = st.sampled_from(EXTREMES) | st.integers(-2, 130)
JSON = NUMBERS | st.recursive(
    st.none() | st.booleans() | NUMBERS | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def gguf_fields(path):
    """The offset and size of each number in the header, and of the start of each string and array."""
    reader = gguf.GGUFReader(path)
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors)):
        offset = field.offset
        for part in field.parts[:8]:
            yield from ((offset + index * part.itemsize, part.itemsize) for index in range(min(part.size, 3)))
            offset += part.nbytes


def apr_fields(path):
    data = path.read_bytes()
    yield from [(0, 4), (4, 1), (5, 1), (6, 2), (8, 4), (12, 8), (20, 4), (24, 8), (32, 8)]
    count, _, _, offset = struct.unpack_from("<IQIQ", data, 8)
    for _ in range(count):
        after_name = offset + 2 + struct.unpack_from("<H", data, offset)[0]
        numbers = data[after_name + 1] + 2
        yield from [(offset, 2), (offset + 2, 1), (after_name, 1), (after_name + 1, 1)]
        yield from ((after_name + 2 + 8 * index, 8) for index in range(numbers))
        offset = after_name + 2 + 8 * numbers


def safetensors_fields(path):
    """The header's length, and each byte of its text."""
    yield 0, 8
    yield from ((8 + index, 1) for index in range(struct.unpack_from("<Q", path.read_bytes())[0]))


FIELDS = {GGUF: gguf_fields, APR: apr_fields, SAFETENSORS: safetensors_fields}


def sealed(apr):
    """With the checksum that its header calls for, so that damage gets past that."""
    return apr[:40] + struct.pack("<I", zlib.crc32(apr[:40] + apr[44:64])) + apr[44:]


def split_json(name, data):
    """The JSON in a file, and a function that gives the file with other text in its place."""
    if name == CONFIG:
        return data, lambda text: text
    if name == SAFETENSORS:
        end = 8 + struct.unpack_from("<Q", data)[0]
        return data[8:end], lambda text: struct.pack("<Q", len(text)) + text + data[end:]
    size, index, tensors = struct.unpack_from("<IQQ", data, 20)

    def join(text):
        room = len(text) + -len(text) % 64
        fields = struct.pack("<IQQ", len(text), 64 + room, 64 + room + tensors - index)
        return sealed(data[:20] + fields + data[40:64]) + text.ljust(room, b"\0") + data[index:]

    return data[64 : 64 + size], join


def places(value):
    """Every container within a JSON value, with each of its keys or its first two indices."""
    for key in value if isinstance(value, dict) else range(min(len(value), 2)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@functools.cache
def fields_of(path):
    return list(FIELDS[path.name](path))


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    """One model in all three formats."""
    folder = tmp_path_factory.mktemp("originals")
    save_tiny(folder, request.param)
    for name in (GGUF, APR):
        rj.convert(folder, folder / name, weights="Q8_0")
        rj.load(folder / name)
    return folder


@contextlib.contextmanager
def in_place_of(original, content):
    """A source that is the original's, but for this one file."""
    spare = original.rename(original.with_name(".spare"))
    original.write_bytes(content)
    try:
        yield original
    finally:
        spare.replace(original)


def outcome(call, source):
    tracemalloc.start()
    try:
        return call(source)
    except rj.RealizarError as error:
        assert str(error).isprintable()
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MOST_BYTES


@jax.jit
def first_logits(model):
    return rj.forward(model, np.zeros((1, 1), int)).logits


def loads(original, content):
    """Whether a whole model loads. If not it was refused, and `describe` agrees either way."""
    with in_place_of(original, content) as source:
        description, model = outcome(rj.describe, source), outcome(rj.load, source)
    assert (description and description.config) == (model and model.config)
    if model:
        assert {name: weight.shape for name, weight in model.weights.items()} == model.config.weight_shapes()
        assert first_logits.eval_shape(model).shape == (1, 1, model.config.vocab_size)
    return model is not None


@pytest.mark.parametrize("name", [GGUF, APR, SAFETENSORS])
@settings(max_examples=15)
@given(data=st.data())
def test_a_truncated_file_is_refused(folder, name, data):
    content = (folder / name).read_bytes()
    header_end = max(fields_of(folder / name))[0]
    length = data.draw(st.integers(0, header_end) | st.integers(0, len(content) - 33))  # GGUF's last padding is spare
    assert not loads(folder / name, content[:length])


@pytest.mark.parametrize("name", [GGUF, APR, SAFETENSORS])
@settings(max_examples=40)
@given(data=st.data())
def test_any_value_in_a_field_of_the_header(folder, name, data):
    content = bytearray((folder / name).read_bytes())
    for offset, size in data.draw(st.lists(st.sampled_from(fields_of(folder / name)), min_size=1, max_size=2)):
        old = int.from_bytes(content[offset : offset + size], "little")
        near = st.sampled_from([old + step for step in (-64, -1, 1, 64, old)] + [old // 2])
        content[offset : offset + size] = (data.draw(NUMBERS | near) % 256**size).to_bytes(size, "little")
    loads(folder / name, sealed(content) if name == APR else content)


@pytest.mark.parametrize(
    ("name", "without"), [(APR, None), (APR, "realizar_jax"), (SAFETENSORS, None), (CONFIG, None)], ids=str
)
@settings(max_examples=30)
@given(data=st.data(), value=JSON, remove=st.sampled_from([False, False, False, True]))
def test_any_value_in_the_json(folder, name, without, data, value, remove):
    """Without our own key, an APR file is read as one from the Rust tools."""
    text, join = split_json(name, (folder / name).read_bytes())
    document = {key: item for key, item in json.loads(text).items() if key != without}
    found = list(places(document))
    container, key = found[data.draw(st.integers(0, len(found) - 1))]
    if remove:
        del container[key]
    else:
        container[key] = value
    loads(folder / name, join(json.dumps(document).encode()))


@pytest.mark.parametrize("name", [APR, SAFETENSORS, CONFIG])
def test_the_same_json_written_again_still_loads(folder, name):
    """Or the test above would see only the damage that it does itself."""
    text, join = split_json(name, (folder / name).read_bytes())
    assert loads(folder / name, join(json.dumps(json.loads(text), indent=1).encode()))
