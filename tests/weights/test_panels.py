import jax
import numpy as np
import pytest

from benchmarks.shapes import uploaded
from realizar_jax.weights.formats import FORMATS
from tests.weights.references import any_finite_bytes, assert_same_bits, dequantize

CPU = jax.devices("cpu")[0]


def assert_holds(weight, raw):
    """The whole, some rows, and the file's bytes."""
    expected, chosen = dequantize(weight.type, raw), np.int32([len(raw) - 1, 0, len(raw) // 2])
    weight.check()
    whole, rows = jax.jit(lambda weight, chosen: (weight.dequantize(), weight.take(chosen)))(weight, chosen)
    assert_same_bits(whole, expected.reshape(weight.shape))
    assert_same_bits(rows, expected[chosen])
    np.testing.assert_array_equal(weight.file_bytes(), raw)


@pytest.mark.parametrize(
    ("name", "shape"), [*((name, (3, 11, 1024)) for name in FORMATS), ("Q5_0", (1, 32)), ("F16", (64, 96))]
)
def test_panels_hold_the_bits_of_the_reference(name, shape):
    raw = any_finite_bytes(name, np.prod(shape[:-1]), shape[-1], 0)
    assert_holds(uploaded(name, shape, raw, CPU), raw)


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_takes_the_bytes_of_its_file_and_keeps_no_view_of_it(name):
    raw = np.random.default_rng(0).integers(
        0, 256, (1024, 4096 // FORMATS[name].block * FORMATS[name].block_bytes), "B"
    )
    original = raw.copy()
    weight = uploaded(name, (1024, 4096), raw, CPU)
    raw[...] = 0
    assert weight.nbytes == raw.nbytes
    assert np.array_equal(weight.file_bytes(), original)


@pytest.mark.parametrize("name", ["BF16", "Q8_0", "MXFP4"])
def test_vectors_become_float32(name):
    raw = any_finite_bytes(name, 1, 64, 0)
    assert_same_bits(uploaded(name, (64,), raw.ravel(), CPU), dequantize(name, raw)[0])
