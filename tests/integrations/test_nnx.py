import jax
import numpy as np
import optax
import pytest
from flax import nnx

import realizar_jax as rj
from realizar_jax.integrations.nnx import Module
from tests.ops.calls import relative_error

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 9))


@pytest.fixture(scope="module")
def model(twins):
    return rj.quantize(twins("qwen3")[0], "Q8_0")


def test_only_the_factors_are_parameters(model):
    adapter = rj.lora.init(model, jax.random.key(0), targets="*.attention.q")
    parameters = jax.tree.leaves(nnx.state(Module(model, adapter), nnx.Param))
    assert [each.shape for each in parameters] == 2 * [(8, 64), (128, 8)]
    assert not jax.tree.leaves(nnx.state(Module(model), nnx.Param))


@pytest.mark.slow
def test_an_nnx_optimizer_takes_the_steps_that_optax_takes(model):
    adapter = rj.lora.init(model, jax.random.key(0), targets="*.mlp.down")
    module = Module(model, adapter)
    optimizer = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.LoRAParam)

    @nnx.jit(graph_updates=False)
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda module: -module.score(TOKENS).mean())(module))

    gradient = jax.jit(jax.grad(lambda adapter, model: -rj.score(rj.lora.attach(model, adapter), TOKENS).mean()))
    for _ in range(3):
        step(module, optimizer)
        adapter = jax.tree.map(lambda factor, slope: factor - 0.1 * slope, adapter, gradient(adapter, model))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, module.adapter, adapter))) < 1e-5
    assert relative_error(module(TOKENS).logits, rj.forward(rj.lora.attach(model, adapter), TOKENS).logits) < 1e-5
    # A step that gave the frozen weights back would copy them all.
    before, after = (jax.tree.leaves(each)[0] for each in (model, module.base.get_value()))
    assert after.unsafe_buffer_pointer() == before.unsafe_buffer_pointer()
