"""vmap, jvp and grad, through the kernels and through the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import realizar_jax as rj
from tests.ops.calls import normal, relative_error
from tests.tiny_models import save_tiny

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
TOKENS, EMBEDDINGS, DIRECTION = RNG.integers(0, 96, (2, 7)), normal(RNG, 2, 7, 64), normal(RNG, 2, 7, 64)
PROBE = normal(RNG, 2, 7, 96)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return folder, save_tiny(folder, "qwen3")


@pytest.fixture(scope="module", params=["auto", "reference"])
def model(request, saved):
    return rj.load(saved[0], precision="exact", kernels=request.param)


def probed(model, embeddings):
    return (rj.forward(model, embeddings=embeddings).logits * PROBE).sum()


def test_grad_and_jvp_match_torch(model, saved):
    embeddings = torch.tensor(EMBEDDINGS, requires_grad=True)
    layer = saved[1].model.layers[0]
    total = (saved[1](inputs_embeds=embeddings).logits * torch.tensor(PROBE)).sum()
    expected = torch.autograd.grad(total, [embeddings, layer.self_attn.k_proj.weight, layer.self_attn.q_norm.weight])

    of_model, of_embeddings = jax.jit(jax.grad(probed, (0, 1)))(model, EMBEDDINGS)
    attention = of_model.layers[0].attention
    for ours, theirs in zip((of_embeddings, attention.k, attention.q_norm), expected, strict=True):
        assert relative_error(ours, theirs.numpy()) < 1e-4
    _, slope = jax.jvp(lambda embeddings: probed(model, embeddings), [EMBEDDINGS], [DIRECTION])
    assert relative_error(slope, (expected[0].numpy() * DIRECTION).sum()) < 1e-4


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_rounding_does_not_reach_the_derivative(kernels):
    """Rounding has no slope, and a float16 cache would flush so small a gradient to zero."""
    model, embeddings = rj.random_model("tiny", kernels=kernels), normal(np.random.default_rng(0), 1, 7, 256)
    gradient = jax.jit(jax.grad(lambda x, model: 1e-9 * rj.forward(model, embeddings=x).logits[0, -1, 3]))
    fast, exact = (gradient(embeddings, model.with_options(precision=name))[0, :-1] for name in ("fast", "exact"))
    assert relative_error(fast, exact) < 0.05


def test_reverse_mode_keeps_no_unpacked_matrix():
    model = rj.random_model("tiny")
    _, backward = jax.vjp(lambda x: rj.forward(model, embeddings=x).logits, jnp.ones((1, 2, 256)))
    kept = [leaf.size for leaf in jax.tree.leaves(backward) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    assert 0 < max(kept) < 64 * 256


def test_vmap_over_tokens_and_caches_is_a_batch(model):
    cache = rj.forward(model, TOKENS[:1, :3], rj.init_cache(model, 1, 8)).cache
    mapped = jax.vmap(lambda tokens: rj.forward(model, tokens[None], cache), in_axes=1)(TOKENS[:, 3:].T)
    whole = np.concatenate([TOKENS[[0, 0], :3], TOKENS[:, 3:]], 1)
    assert relative_error(mapped.logits[:, 0], rj.forward(model, whole).logits[:, 3:]) < 1e-5
    assert mapped.cache.position.tolist() == [[7], [7]]


def test_vmap_over_a_weight(model):
    def logits(gain):
        scaled = model.with_weights({"layers.0.mlp.norm": gain * model.layers[0].mlp.norm})
        return rj.forward(scaled, TOKENS).logits

    assert relative_error(jax.vmap(logits)(jnp.array([1.0, 3.0])), [logits(1.0), logits(3.0)]) < 1e-5


def test_vmap_of_grad_gives_a_gradient_for_each_example(model):
    gradient = jax.grad(lambda x: probed(model, x))
    both = jax.vmap(gradient)(np.stack([EMBEDDINGS, DIRECTION]))
    assert relative_error(both, [gradient(EMBEDDINGS), gradient(DIRECTION)]) < 1e-5


def test_a_derivative_crosses_a_float32_cache_and_is_refused_by_a_float16_one(model):
    def in_two_calls(embeddings, dtype):
        cache = rj.forward(model, embeddings=embeddings[:, :4], cache=rj.init_cache(model, 2, 7, dtype=dtype)).cache
        return 1e-9 * rj.forward(model, embeddings=embeddings[:, 4:], cache=cache).logits[:, -1, 3].sum()

    expected = jax.jit(jax.grad(lambda x: 1e-9 * rj.forward(model, embeddings=x).logits[:, -1, 3].sum()))(EMBEDDINGS)
    gradient = jax.jit(jax.grad(in_two_calls), static_argnums=1)
    assert relative_error(gradient(EMBEDDINGS, "float32"), expected) < 1e-5
    with pytest.raises(rj.RealizarError, match="float16 cache"):
        gradient(EMBEDDINGS, "float16")


def test_jaxs_debugging_switches(model):
    expected = rj.forward(model, TOKENS).logits
    with jax.disable_jit():
        assert relative_error(rj.forward(model, TOKENS).logits, expected) < 1e-5
    broken = model.with_weights({"layers.1.mlp.norm": np.full(64, np.inf)})
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        rj.forward(broken, TOKENS)


def test_second_derivatives_match_torch(saved):
    """Forward over reverse, and reverse over reverse."""
    model = rj.load(saved[0], precision="exact")
    embeddings = torch.tensor(EMBEDDINGS, requires_grad=True)
    total = (saved[1](inputs_embeds=embeddings).logits * torch.tensor(PROBE)).sum()
    (gradient,) = torch.autograd.grad(total, embeddings, create_graph=True)
    (expected,) = torch.autograd.grad((gradient * torch.tensor(DIRECTION)).sum(), embeddings)

    @jax.jit
    def both(model, x):
        gradient = jax.grad(lambda x: probed(model, x))
        return jax.jvp(gradient, [x], [DIRECTION])[1], jax.grad(lambda x: (gradient(x) * DIRECTION).sum())(x)

    assert relative_error(both(model, EMBEDDINGS), 2 * [expected.numpy()]) < 1e-4
