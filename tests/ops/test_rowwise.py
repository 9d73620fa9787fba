import jax
import jax.numpy as jnp
import numpy as np
import pytest

from realizar_jax.ops.rowwise import one_number_each
from tests.ops.calls import normal, relative_error


@pytest.mark.parametrize("moving", [0, (0, 1)])
def test_its_derivatives_are_the_functions(moving):
    rng = np.random.default_rng(0)
    x, matrix, weights = normal(rng, 2, 3, 5), normal(rng, 5, 7), normal(rng, 2, 3, 1)

    def function(x, matrix):
        return jax.nn.logsumexp(x @ matrix, -1, keepdims=True)

    def derivatives(each):
        def total(x, matrix):
            return jnp.vdot(each(x, matrix), weights)

        return jax.tree.leaves(jax.jit(lambda *at: (jax.grad(total, moving)(*at), jax.hessian(total)(*at)))(x, matrix))

    found = derivatives(lambda x, matrix: one_number_each(function, x, matrix))
    assert max(map(relative_error, found, derivatives(function))) < 1e-5
