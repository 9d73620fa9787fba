import ctypes
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import llamacpp
from realizar_jax.errors import UnsupportedError
from realizar_jax.formats.ggml_types import GGML_TYPES
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.random import random_matrix
from realizar_jax.weights.unpack import unpack_rows
from tests.weights.references import BLOCK_TYPES, any_finite_bytes, assert_same_bits, dequantize


def test_every_type_that_gguf_reads_is_known():
    assert {kind.name for kind in gguf.quants._type_traits} <= set(FORMATS)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("IQ2_XS", {"block": 96}, "multiple of 64"),
        ("Q4_0", {"group": 8}, "16 or 32"),
        ("IQ4_NL", {"levels": (-128, 5)}, "from -127"),
        ("Q8_0", {"codes": replace(FORMATS["Q8_0"].codes, signed=False)}, "must be signed"),
        ("Q8_0", {"zero": 3}, "its zero"),
        ("IQ4_NL", {"fields": {"d": 2, "dmin": 2, "low": 16}}, "has minima"),
    ],
)
def test_a_type_that_the_kernels_would_get_wrong_is_refused(name, change, message):
    with pytest.raises(UnsupportedError, match=message):
        replace(FORMATS[name], **change)


def test_the_types_that_ggml_has_are_as_large_as_there():
    sizes = {(name, format.block, format.block_bytes) for name, format in FORMATS.items() if name != "APR_Q8"}
    assert sizes <= set(GGML_TYPES.values())


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=3)
@given(rows=st.integers(1, 300), seed=st.integers(0, 2**32))
def test_any_bytes_give_the_bits_of_the_reference(name, rows, seed):
    raw = any_finite_bytes(name, rows, 1024, seed)
    assert_same_bits(unpack_rows(name, raw), dequantize(name, raw))


def test_rows_need_not_be_contiguous_and_may_be_many():
    raw = any_finite_bytes("Q5_K", 1100, 512, 0)[::-1]
    assert_same_bits(unpack_rows("Q5_K", raw), dequantize("Q5_K", raw.copy()))


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_keep_the_size_of_what_they_multiply(name):
    raw = random_matrix(FORMATS[name], (2, 32, 1024), np.random.default_rng(0))
    values = dequantize(name, raw)
    assert values.shape == (64, 1024)
    assert 0.8 < values.std() * 1024**0.5 < 1.2
    assert abs(values.mean()) < 0.1 * values.std()


@pytest.mark.llamacpp
@pytest.mark.parametrize("name", [name for name in BLOCK_TYPES if name != "APR_Q8"])
def test_any_bytes_give_the_bits_of_ggml(name):
    library = ctypes.CDLL(next(llamacpp.tool("llama-quantize").parent.glob("libggml-base.*")))
    raw, expected = any_finite_bytes(name, 256, 2048, 0), np.empty((256, 2048), np.float32)
    function = library["dequantize_row_" + name.lower().replace("_k", "_K")]
    function(raw.ctypes, expected.ctypes, ctypes.c_int64(expected.size))
    assert_same_bits(unpack_rows(name, raw), expected)
