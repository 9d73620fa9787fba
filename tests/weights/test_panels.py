import gguf
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realizar_jax.placement.upload import Uploader
from realizar_jax.weights.formats import FORMATS, HALF_FIELDS, BlockFormat

CPU = jax.devices("cpu")[0]


def any_finite_bytes(format, rows, columns, seed):
    """Random bytes, which include subnormal and negative scales. Only infinities and NaN are left out."""
    rng = np.random.default_rng(seed)
    if not isinstance(format, BlockFormat):
        return rng.standard_normal((rows, columns)).astype(format.dtype).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // format.block, format.block_bytes), np.uint8)
    for name in set(HALF_FIELDS) & set(format.spans):
        blocks[..., format.spans[name].stop - 1] &= rng.choice([0xBF, 0x83], blocks.shape[:2]).astype(np.uint8)
    return blocks.reshape(rows, -1)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=4)
@given(rows=st.sampled_from([1, 33, 64]), seed=st.integers(0, 2**32))
def test_panels_hold_the_bits_that_gguf_reads(name, rows, seed):
    raw = any_finite_bytes(FORMATS[name], rows, 512, seed)
    expected = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[name]).view(np.uint32)
    weight = Uploader(CPU).put(name, (rows, 512), raw)
    chosen = np.int32([rows - 1, 0, rows // 2])

    np.testing.assert_array_equal(np.asarray(weight).view(np.uint32), expected)
    np.testing.assert_array_equal(jax.jit(type(weight).take)(weight, chosen).view(np.uint32), expected[chosen])
    np.testing.assert_array_equal(weight.file_bytes(), raw)


def test_a_matrix_takes_the_bytes_of_its_file_and_keeps_no_view_of_it():
    raw = any_finite_bytes(FORMATS["Q4_K"], 4096, 512, 0)
    original = raw.copy()
    weight = Uploader(CPU).put("Q4_K", (4096, 512), raw)
    raw[...] = 0
    assert weight.nbytes == raw.nbytes
    np.testing.assert_array_equal(weight.file_bytes(), original)


@pytest.mark.parametrize("name", ["BF16", "Q8_0"])
def test_vectors_become_float32(name):
    raw = any_finite_bytes(FORMATS[name], 1, 64, 0)
    vector = Uploader(CPU).put(name, (64,), raw.ravel())
    assert vector.dtype == np.float32
    np.testing.assert_array_equal(vector, gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[name])[0])
