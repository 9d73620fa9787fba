import jax.numpy as jnp
import numpy as np
import pytest

from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.planes import PlaneArray, pack_planes
from realizar_jax.weights.random import random_matrix
from tests.weights.references import BLOCK_TYPES, any_finite_bytes
from tests.weights.test_panels import assert_holds


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_planes_hold_the_bits_of_the_reference(name):
    """With small blocks, the rows end within a chunk."""
    shape = (3, 11, 11 * FORMATS[name].block)
    raw = any_finite_bytes(name, 33, shape[-1], 0)
    assert_holds(PlaneArray(jnp.asarray(pack_planes(FORMATS[name], shape, raw)), name, shape), raw)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_large_matrix_takes_the_bytes_of_its_file(name):
    shape = (300, 4096)
    raw = random_matrix(FORMATS[name], shape, np.random.default_rng(0))
    weight = PlaneArray(pack_planes(FORMATS[name], shape, raw), name, shape)
    assert weight.nbytes == raw.nbytes
    np.testing.assert_array_equal(weight.file_bytes(), raw)
