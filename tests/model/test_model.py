import dataclasses

import jax
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.placement.devices import resolve_device
from tests.ops.calls import relative_error

TOKENS = [[5, 6, 7]]


@pytest.fixture(scope="module")
def model():
    return rj.random_model("tiny", precision="exact")


def test_weights_are_named_as_the_config_says(model):
    assert {name: weight.shape for name, weight in model.weights.items()} == model.config.weight_shapes()


def test_a_dense_array_can_replace_a_packed_weight(model):
    name, expected = "layers.1.attention.k", rj.forward(model, TOKENS).logits
    dense = np.asarray(model.weights[name])
    assert relative_error(rj.forward(model.with_weights({name: dense}), TOKENS).logits, expected) < 1e-5
    assert relative_error(rj.forward(model.with_weights({name: 2 * dense}), TOKENS).logits, expected) > 1e-2
    assert isinstance(model.weights[name], rj.PackedArray)


def test_a_wrong_replacement_is_refused(model):
    with pytest.raises(rj.RealizarError, match="did you mean 'final_norm'"):
        model.with_weights({"finalnorm": np.ones(256)})
    with pytest.raises(rj.RealizarError, match=r"final_norm must have shape \(256,\)"):
        model.with_weights({"final_norm": np.ones(255)})


def test_other_options_copy_nothing(model):
    other = model.with_options(kernels="reference")
    assert (other.options.precision, set(other.kernels().values())) == ("exact", {"reference"})
    assert all(a is b for a, b in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True))
    with pytest.raises(rj.RealizarError, match="precision must be 'fast' or 'exact'"):
        model.with_options(precision="high")


def test_a_seed_fixes_a_random_model():
    first, again, other = (rj.random_model("tiny", seed=seed).embedding.file_bytes() for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"preset": "huge"}, "no preset 'huge'"), ({"preset": "tiny", "weights": "Q9"}, "no recipe or type 'Q9'")],
)
def test_an_unknown_preset_or_type_is_refused(arguments, cause):
    with pytest.raises(rj.RealizarError, match=cause):
        rj.random_model(**arguments)


@pytest.mark.parametrize(("name", "cause"), [("abacus", "device must be"), ("cpu:99", "no device"), ("tpu", "no tpu")])
def test_a_missing_device_is_refused(name, cause):
    with pytest.raises(rj.RealizarError, match=cause):
        resolve_device(name)


def test_weights_cannot_be_assigned(model):
    with pytest.raises(TypeError):
        model.weights["final_norm"] = np.ones(256)


def test_a_model_shows_as_tables_in_which_its_metadata_stays_text():
    config = dataclasses.replace(rj.random_model("tiny").config, family="<script>alert(1)</script>")
    model = dataclasses.replace(rj.random_model("tiny", weights="Q8_0"), config=config)
    page, frame = model._repr_html_(), model.to_frame()
    assert "<script" not in page and "&lt;script&gt;" in page and "layers.*.mlp.down" in page
    assert frame.loc["layers.1.mlp.down"].tolist() == ["Q8_0", (256, 512), 256 * 512, 256 * 512 * 34 // 32]
