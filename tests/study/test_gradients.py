"""Gradients of a packed model at its sites and edits, against torch's on the dequantised one."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
import transformers

import realizar_jax as rj
from tests.ops.calls import normal
from tests.tiny_models import relative_error

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
TOKENS, PROBE = RNG.integers(3, 96, (2, 7)), normal(RNG, 2, 7, 96)
OUTPUTS = {
    "attention.norm": "input_layernorm",
    **{f"attention.{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attention.{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attention.out": "self_attn.o_proj",
    "mlp.norm": "post_attention_layernorm",
    **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up")},
    "mlp.out": "mlp",
    "output": "",
}
INPUTS = {"input": "", "attention.heads": "self_attn.o_proj", "middle": "post_attention_layernorm"}
INPUTS |= {"mlp.hidden": "mlp.down_proj"}


@pytest.fixture(scope="module")
def packed(twins, tmp_path_factory):
    """A Q4_0 model, and torch's value and gradient at each site of the same weights unpacked."""
    model = rj.quantize(twins("qwen3")[0], "Q4_0")
    folder = rj.save(model, tmp_path_factory.mktemp("unpacked"))
    reference, sites = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), {}

    def keep(name, module, pick):
        module.register_forward_hook(lambda _, inputs, output: sites.update({name: pick(inputs, output)}))

    for index, layer in enumerate(reference.model.layers):
        for names, pick in ((OUTPUTS, lambda _, output: output), (INPUTS, lambda inputs, _: inputs[0])):
            for part, module in names.items():
                keep(f"layers.{index}.{part}", layer.get_submodule(module), pick)
        keep(f"layers.{index}.attention.weights", layer.self_attn, lambda _, output: output[1])
    keep("final_norm", reference.model.norm, lambda _, output: output)
    total = (reference(torch.tensor(TOKENS)).logits * torch.tensor(PROBE)).sum()
    gradients = zip(sites, torch.autograd.grad(total, list(sites.values())), strict=True)
    # No edit can give weight to a later key, so those have no gradient.
    expected = {name: (g.tril().transpose(1, 2) if "weights" in name else g).numpy() for name, g in gradients}
    return model, total.item(), expected


def probed(logits):
    return (logits * PROBE).sum()


@pytest.mark.parametrize("remat", [False, True])
def test_gradients_at_every_site_match_torch(packed, remat):
    model, total, expected = packed
    found = rj.site_gradients(model.with_options(remat=remat), TOKENS, probed)
    assert list(found.gradients) == list(found.captured) == rj.sites(model)
    assert found.value == pytest.approx(total, rel=1e-4)
    for name, gradient in expected.items():
        assert relative_error(found.gradients[name].reshape(gradient.shape), gradient) < 1e-3, name
    # A rotation keeps a head's length, and so that of its gradient.
    for name in ("layers.0.attention.q", "layers.1.attention.k"):
        lengths = (np.linalg.norm(g, axis=-1) for g in (found.gradients[f"{name}_rope"], expected[f"{name}_norm"]))
        assert relative_error(*lengths) < 1e-3


def test_gradients_of_an_edit_match_torch(packed):
    model, _, expected = packed

    def metric(model, vector):
        edit = rj.edits.add("layers.*.mlp.out", vector, strength=2.0, layers=0, positions=[1, -1])
        return probed(rj.forward(model, TOKENS, edits=edit).logits)

    found = jax.jit(jax.grad(metric, 1))(model, np.zeros(64, np.float32))
    assert relative_error(found, 2 * expected["layers.0.mlp.out"][:, [1, -1]].sum((0, 1))) < 1e-3


def test_experts_and_deltanet_have_gradients_that_are_zero_on_padding(twins):
    model, mask = twins("qwen3-next")[0], np.arange(7) >= np.array([[0], [3]])
    found = rj.site_gradients(model, TOKENS, probed, mask=mask).gradients
    assert set(rj.sites(model)) - set(found) == set(rj.sites(model, "*.choice"))
    for name, gradient in jax.device_get(found).items():
        assert np.isfinite(gradient).all() and gradient[mask].any() and not gradient[~mask].any(), name


def test_remat_holds_less_than_half_the_memory():
    model = rj.random_model(dataclasses.replace(rj.random_model("tiny").config, layers=8))

    def scratch(model):
        def loss(vector, model):
            return rj.score(model, np.ones((8, 128), int), edits=rj.edits.add("embedding", vector)).sum()

        return jax.jit(jax.grad(loss)).lower(np.zeros(256, "f4"), model).compile().memory_analysis().temp_size_in_bytes

    assert scratch(model.with_options(remat=True)) < 0.5 * scratch(model)


def test_a_metric_of_many_numbers_is_refused(packed):
    with pytest.raises(rj.InputError, match="one number"):
        rj.site_gradients(packed[0], TOKENS, lambda logits: logits[0], sites="logits")
