"""The kernels of reverse mode, against NumPy and against JAX's own derivative of the definitions."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from realizar_jax.ops import attend, project
from realizar_jax.ops.attention import attend_unfused
from realizar_jax.ops.projection import project_unfused
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.unpack import unpack_rows
from tests.ops.calls import attention, normal, projection, relative_error, routed

RNG = np.random.default_rng(0)


def pulled_back(operation, call, fields, cotangents, *, kernel=None):
    """Compiled afresh, so that the instruction set now chosen is the one that runs."""

    def gradient(call, cotangents):
        moving = {name: getattr(call, name) for name in fields}
        return jax.vjp(lambda moving: operation(replace(call, **moving))[: len(cotangents)], moving)[1](cotangents)[0]

    compiled = jax.jit(gradient).lower(call, cotangents).compile()
    assert kernel is None or f'custom_call_target="realizar_{kernel}_' in compiled.as_text()
    return compiled(call, cotangents)


def assert_goes_back_as_in_numpy(call):
    """Padding holds NaN, which must reach nothing."""
    real = call.real[..., None]
    ys = tuple(np.where(real, normal(RNG, *call.real.shape, w.shape[-2]), np.nan) for w in call.weights)
    matrices = [unpack_rows(w.type, w.file_bytes()).reshape(w.shape).astype(np.float64) for w in call.weights]
    chosen = matrices if call.choice is None else [matrix[call.choice] for matrix in matrices]
    expected = sum(np.einsum("...o,...oi->...i", y, matrix) for y, matrix in zip(ys, chosen, strict=True))
    found = pulled_back(project, call, ["x"], ys, kernel="project_back")["x"]
    assert relative_error(found, np.where(real, expected, 0)) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_goes_back(name):
    assert_goes_back_as_in_numpy(projection([name], [45], 512, (2, 5), precision="exact"))


@pytest.mark.parametrize(("rows", "columns", "shape"), [((1, 33), 32, (1, 1)), ((417, 192), 160, (3, 131))])
def test_odd_sizes_go_back(each_isa, rows, columns, shape):
    assert_goes_back_as_in_numpy(projection(["Q8_0", "BF16"], rows, columns, shape))


@pytest.mark.slow
def test_experts_go_back(each_isa):
    assert_goes_back_as_in_numpy(routed(["Q4_K"], 5, 224, 512, RNG.integers(0, 4, (2, 19))))


@pytest.mark.slow
@pytest.mark.parametrize("experts", [False, True])
def test_everything_around_the_products_has_its_derivative(experts):
    fused = {"precision": "exact", "norm": True, "bias": True, "residual": True}
    if experts:
        call = routed(["Q8_0", "Q8_0"], 3, 64, 96, RNG.integers(0, 3, (2, 5)), **fused)
    else:
        call = projection(["Q8_0", "F16"], [64, 64], 96, (2, 5), gated=True, **fused)
        call = replace(call, weights=(call.weights[0], jnp.asarray(call.weights[1])), norm_bias=normal(RNG, 96))
    ys = (normal(RNG, 2, 5, 64),)
    for fields in (["x", "norm", "norm_bias", "biases", "residual"], ["biases"]):
        found, expected = (pulled_back(function, call, fields, ys) for function in (project, project_unfused))
        assert max(jax.tree.leaves(jax.tree.map(relative_error, found, expected))) < 1e-5


@pytest.mark.parametrize(
    ("held", "tokens", "size", "length", "more", "cap"),
    [
        ([0, 3], 70, 16, 75, {}, None),
        pytest.param([90, 0, 17], 37, 80, 131, {"window": 9, "norm": True, "pairs": 8}, 1.5, marks=pytest.mark.slow),
        pytest.param([4, 5], 1, 16, 5, {}, None, marks=pytest.mark.slow),
    ],
)
def test_attention_goes_back(each_isa, held, tokens, size, length, more, cap):
    call = replace(attention(held, tokens, 6, 2, size, length, **more), cap=cap)
    fields, ys = ["q", "k", "v", "keys", "values", "q_norm", "k_norm"], (normal(RNG, *call.q.shape),)
    found = pulled_back(attend, call, fields, ys, kernel="attend_back")
    expected = pulled_back(lambda call: attend_unfused(call.exact()), call, fields, ys)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, found, expected))) < 1e-5


@pytest.mark.slow
def test_the_work_of_a_gradient_grows_with_the_depth_and_no_faster():
    call = projection(["Q8_0"], [32], 32, (1, 5), norm=True)

    def work(depth):
        def last(x, call):
            for _ in range(depth):
                (x,) = project(replace(call, x=x, residual=x))
            return (x * x).sum()

        return jax.jit(jax.grad(last)).lower(call.x, call).compile().cost_analysis()["flops"]

    assert work(12) < 2.2 * work(6)
