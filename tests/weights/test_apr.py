import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from realizar_jax.weights.apr import from_apr
from realizar_jax.weights.host import Columns
from tests.weights.references import any_finite_bytes, assert_same_bits, dequantize

shapes = st.builds(
    lambda rows, columns: (*rows, columns),
    st.lists(st.integers(1, 4), max_size=2),
    st.integers(1, 100) | st.sampled_from([32, 96]),
)


@given(shape=shapes)
@example(shape=(3, 64))
@example(shape=(2, 60))
def test_q4_has_neighbours_in_each_byte_and_ignores_row_ends(shape):
    count = math.prod(shape)
    blocks = any_finite_bytes("Q4_0", -(-count // 32), 32, count)
    expected = np.empty(count, np.float32)
    for index in range(count):
        block, place = blocks[index // 32], index % 32
        nibble = int(block[2 + place // 2]) >> 4 * (place % 2) & 15
        expected[index] = np.float32(block[:2].view("<f2")[0]) * (nibble - 8)

    weight = from_apr("APR_Q4", shape, np.frombuffer(blocks.tobytes(), np.uint8))
    assert_same_bits(weight.values(), expected.reshape(shape))
    assert weight.type == ("Q4_0" if len(shape) > 1 and shape[-1] % 32 == 0 else "F32")


@given(shape=shapes, scale=st.floats(-(2.0**100), 2.0**100, width=32))
def test_q8_has_one_scale_and_stays_in_bytes(shape, scale):
    codes = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    weight = from_apr("APR_Q8", shape, np.frombuffer(np.float32(scale).tobytes() + codes.tobytes(), np.uint8))
    assert weight.type == ("APR_Q8" if len(shape) > 1 else "F32")
    assert_same_bits(weight.values(), np.float32(scale) * codes)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_padded_rows_stay_packed(name):
    raw = any_finite_bytes(name, 5, 512, 0)
    weight = from_apr(name, (5, 300), raw.ravel())
    assert (weight.type, weight.shape, weight.columns) == (name, (5, 300), Columns(run=300, order=(0,)))
    assert_same_bits(weight.values(), dequantize(name, raw)[:, :300])


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize("shape", [(5, 300), (1500,)])
def test_flattened_blocks_become_float32(name, shape):
    raw = any_finite_bytes(name, 1, 1536, 0)
    weight = from_apr(name, shape, raw.ravel())
    assert weight.type == "F32"
    assert_same_bits(weight.values(), dequantize(name, raw)[0, :1500].reshape(shape))


@pytest.mark.parametrize("name", ["BF16", "Q8_0", "Q4_K"])
def test_other_matrices_pass_through(name):
    raw = any_finite_bytes(name, 6, 256, 0)
    weight = from_apr(name, (2, 3, 256), raw.ravel())
    assert (weight.type, weight.shape, weight.columns) == (name, (2, 3, 256), None)
    np.testing.assert_array_equal(weight.raw, raw)
