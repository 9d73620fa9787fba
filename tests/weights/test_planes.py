import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realizar_jax.weights.formats import FORMATS, BlockFormat
from realizar_jax.weights.planes import PlaneArray, pack_planes
from tests.weights.test_panels import any_finite_bytes

BLOCK_TYPES = [name for name, format in FORMATS.items() if isinstance(format, BlockFormat)]


@pytest.mark.parametrize("name", BLOCK_TYPES)
@settings(max_examples=3)
@given(rows=st.sampled_from([1, 33]), blocks=st.sampled_from([3, 18]), seed=st.integers(0, 2**32))
def test_planes_hold_the_bits_that_gguf_reads(name, rows, blocks, seed):
    shape = (rows, blocks * FORMATS[name].block)
    raw = any_finite_bytes(FORMATS[name], *shape, seed)
    expected = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[name]).view(np.uint32)
    weight = PlaneArray(jnp.asarray(pack_planes(FORMATS[name], shape, raw)), name, shape)
    chosen = np.int32([rows - 1, 0, rows // 2])

    np.testing.assert_array_equal(np.asarray(weight).view(np.uint32), expected)
    np.testing.assert_array_equal(jax.jit(PlaneArray.take)(weight, chosen).view(np.uint32), expected[chosen])
    np.testing.assert_array_equal(weight.file_bytes(), raw)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_large_matrix_takes_the_bytes_of_its_file(name):
    shape = (300, 4096)
    raw = any_finite_bytes(FORMATS[name], *shape, 0)
    weight = PlaneArray(pack_planes(FORMATS[name], shape, raw), name, shape)
    assert weight.nbytes == raw.nbytes
    np.testing.assert_array_equal(weight.file_bytes(), raw)
