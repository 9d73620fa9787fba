import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import realizar_jax as rj
from realizar_jax.weights.converting import convert_weight
from realizar_jax.weights.host import Columns, Form, HostWeight
from tests.tiny_models import reference_logits, relative_error, save_tiny

TOKENS = np.random.default_rng(0).integers(0, 96, (1, 20))


@pytest.fixture(scope="module")
def dense():
    return rj.random_model("tiny", weights="F16", precision="exact")


def types(model):
    return {name: getattr(weight, "type", None) for name, weight in model.weights.items() if len(weight.shape) > 1}


def test_values_are_those_of_the_gguf_package(dense):
    packed, kind = rj.quantize(dense, "q8_0"), gguf.GGMLQuantizationType.Q8_0
    for name in types(dense):
        expected = gguf.dequantize(gguf.quantize(np.asarray(dense.weights[name]), kind), kind)
        np.testing.assert_array_equal(packed.weights[name], expected)


def test_the_first_rule_that_speaks_of_a_matrix_counts(dense):
    chosen = types(rj.quantize(dense, [{"layers.0.mlp.up": None, "layers.0.*": "Q5_0", "*.q": "Q8_0"}, "Q4_0"]))
    names = ("layers.0.mlp.up", "layers.0.attention.q", "layers.1.attention.q", "layers.1.mlp.up", "head")
    assert [chosen[name] for name in names] == ["F16", "Q5_0", "Q8_0", "Q4_0", "Q6_K"]


def test_a_function_chooses_and_the_rest_is_shared(dense):
    packed = rj.quantize(dense, lambda name, shape: "Q5_K" if shape == (256, 512) else None)
    assert {name for name, kind in types(packed).items() if kind == "Q5_K"} == {
        "layers.0.mlp.down",
        "layers.1.mlp.down",
    }
    assert packed.embedding is dense.embedding


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("Q9", "no recipe or type 'Q9'"),
        ("Q2_K", "cannot quantise to Q2_K"),
        ({"layers.0.atention.q": "Q8_0"}, "did you mean 'layers.0.attention.q'"),
        ({"final_norm": "Q8_0"}, "matches no matrix"),
        ({"*": 4}, "must give the name"),
        (4, "a recipe is a name"),
    ],
)
def test_a_bad_recipe_is_refused(dense, recipe, cause):
    with pytest.raises(rj.InputError, match=cause):
        rj.quantize(dense, recipe)


def test_a_weight_that_is_not_finite_is_named(dense):
    with pytest.raises(rj.InputError, match="head: cannot quantise NaN"):
        rj.quantize(dense.with_weights({"head": np.full((512, 256), np.nan)}), "Q8_0")


@pytest.mark.parametrize("select", ["layers.1.*", ["layers.1.mlp.*", "*.1.attention.*"], lambda name: ".1." in name])
def test_chosen_weights_become_plain_arrays_of_the_same_values(select):
    packed = rj.random_model("tiny")
    unpacked = rj.dequantize(packed, select)
    for name in types(packed):
        weight = unpacked.weights[name]
        assert isinstance(weight, jax.Array) if name.startswith("layers.1.") else weight is packed.weights[name]
        np.testing.assert_array_equal(weight, packed.weights[name])
    assert rj.dequantize(packed, "head", dtype=jnp.bfloat16).head.dtype == jnp.bfloat16


def test_a_packed_matrix_with_moved_columns_is_read_in_the_order_of_transformers(tmp_path):
    """Heads of 16 columns cut through blocks of 32, so undoing GGUF's order would unpack them."""
    reference = save_tiny(tmp_path / "dense", "qwen3.5")
    rule = {"*.delta.out": "Q8_0"}
    model = rj.load(rj.convert(tmp_path / "dense", tmp_path / "m.gguf", weights=rule), precision="exact")
    out, expected = model.weights["layers.0.delta.out"], reference.model.layers[0].linear_attn.out_proj.weight
    assert (out.type, out.layout) == ("Q8_0", "rearranged")
    assert relative_error(out, expected.detach().numpy()) < 0.01
    assert relative_error(rj.forward(model, TOKENS).logits, reference_logits(reference, TOKENS)) < 0.05
    assert relative_error(rj.forward(model, TOKENS).logits, rj.forward(rj.dequantize(model), TOKENS).logits) < 1e-5


def test_gradients_pass_through_packed_experts_and_recurrent_layers(tmp_path):
    save_tiny(tmp_path, "qwen3.5-moe", num_hidden_layers=1, layer_types=["linear_attention"])
    model = rj.quantize(rj.load(tmp_path, precision="exact"), "Q8_0")

    reference = transformers.AutoModelForCausalLM.from_pretrained(rj.save(model, tmp_path / "unpacked"))

    embeddings = torch.randn(1, 70, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    reference(inputs_embeds=embeddings, use_cache=False).logits.square().sum().backward()
    actual = jax.grad(lambda x: (rj.forward(model, embeddings=x).logits ** 2).sum())(embeddings.detach().numpy())
    assert relative_error(actual, embeddings.grad.numpy()) < 1e-4


@given(run=st.sampled_from([8, 32, 64]), kind=st.sampled_from(["F16", "Q8_0"]), data=st.data())
def test_moving_columns_keeps_every_value(run, kind, data):
    values = np.random.default_rng(0).standard_normal((3, 4 * run), np.float32)
    first, second = (Columns(run, tuple(data.draw(st.permutations(range(4))))) for _ in range(2))
    weight = convert_weight(HostWeight.from_values(values), Form(kind, first))
    moved = convert_weight(weight, Form(kind if weight.form.can_move_to(second) else "F32", second))
    np.testing.assert_allclose(weight.values(), values, atol=0.02)
    np.testing.assert_array_equal(moved.values(), weight.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: rj.dequantize(model, jnp.bfloat16), "dtype="),
        (lambda model: rj.dequantize(model, dtype="Q8_0"), "dtype must be"),
        (lambda model: rj.dequantize("m.gguf"), "Model is needed"),
        (lambda model: rj.quantize("m.gguf", "Q8_0"), "Model is needed"),
        (lambda model: rj.quantize(model, jnp.float16), "a recipe is"),
        (lambda model: rj.quantize(model, {"blk.*": "Q8_0"}), "names are like 'layers"),
        (jax.jit(lambda model: rj.quantize(model, "Q8_0")), "not under jit"),
    ],
)
def test_a_mistaken_call_is_explained(call, message):
    with pytest.raises(rj.InputError, match=message):
        call(rj.random_model("tiny"))
