"""Kernels trust the types and shapes that they are given, so nothing else may reach them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import realizar_jax as rj
from tests.ops.calls import normal, relative_error

X, MASK = normal(np.random.default_rng(0), 2, 3, 256), np.ones((2, 3), bool)


@pytest.fixture(scope="module")
def model():
    return rj.random_model("tiny", weights="F32", precision="exact")


@pytest.fixture(scope="module")
def context(model):
    return rj.blocks.context(model, MASK)


def test_linear_takes_other_types(model, context):
    weight, x, bias = model.layers[0].mlp.up, jnp.asarray(X, jnp.bfloat16), np.arange(512)
    expected = np.float32(x) @ np.asarray(weight).T + bias
    assert relative_error(rj.blocks.linear(weight, x, context, bias=bias), expected) < 1e-6


def test_a_mask_of_integers(model):
    mask = np.array([[0, 1, 1], [1, 0, 1]])
    np.testing.assert_array_equal(np.asarray(rj.blocks.head(model, X, mask)).any(-1), mask)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": X[:1]}, "mask must"),
        ({"x": X[0]}, "x must"),
        ({"bias": np.ones(1)}, "bias must"),
        ({"residual": X[:, :1]}, "residual must"),
    ],
)
def test_nothing_is_broadcast(model, context, arguments, cause):
    with pytest.raises(rj.RealizarError, match=cause):
        rj.blocks.linear(model.layers[0].attention.out, **{"x": X, "context": context, **arguments})


@pytest.mark.parametrize("change", [lambda x: x[:1], lambda x: x[:, :, :2], lambda x: x.astype(jnp.float16)])
def test_values_that_do_not_match_their_keys_are_refused(model, context, change):
    keys = rj.init_cache(model, 2, 8).layers[0].keys
    with pytest.raises(rj.RealizarError, match="cache"):
        rj.blocks.attention(model.layers[0].attention, X, (keys, change(keys)), context)


def test_a_model_whose_leaves_were_cast_is_the_rounded_model(model):
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), model)
    rounded = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), cast)
    assert relative_error(rj.forward(cast, [[1, 2, 3]]).logits, rj.forward(rounded, [[1, 2, 3]]).logits) < 1e-5


@pytest.mark.parametrize("change", [lambda data: data[:1], lambda data: data.astype(jnp.float32)])
def test_quantised_data_that_was_cut_or_cast_is_refused(change):
    model = rj.random_model("tiny")
    with pytest.raises(rj.RealizarError, match=r"Q6_K\[512, 256\]"):
        rj.forward(model.with_weights({"head": jax.tree.map(change, model.head)}), [[1]])
