"""Names, shapes and parts of captured sites. `tests/study` compares their values with transformers'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import realizar_jax as rj
from realizar_jax.model.sites import all_sites
from tests.tiny_models import relative_error

TOKENS = np.random.default_rng(0).integers(3, 96, (3, 9))
MASK = np.arange(9) >= np.array([[0], [4], [8]])
WEIGHTS = "layers.0.attention.weights"
ONE_OF_EACH_SHAPE = ["gpt2", "phi", "gemma2", "qwen3", "mixtral", "qwen3-next"]


@pytest.fixture(scope="module")
def model():
    return rj.random_model("tiny")


@pytest.fixture(scope="module")
def whole(model):
    return rj.forward(model, TOKENS, mask=MASK, capture="*").captured


def test_sites_are_listed_in_the_order_of_computation(model, whole):
    assert list(whole) == rj.sites(model)
    assert rj.sites(model, ["logits", "layers.*.output", "embed*"]) == [
        "embedding",
        "layers.0.output",
        "layers.1.output",
        "logits",
    ]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("layers.1.attn.out", "layers.1.attention.out"),
        ("layer.*.output", r"layers\.\*\.output"),
        ("layers.2.output", "0 to 1"),
        ("layers.0.mlp.router", "matches no site"),
        (3, "by a string"),
    ],
)
def test_an_unknown_site_is_refused_with_near_ones(model, name, advice):
    with pytest.raises(rj.InputError, match=advice):
        rj.forward(model, TOKENS, capture=name)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ONE_OF_EACH_SHAPE)
@pytest.mark.optimised
def test_a_layer_is_its_input_and_contributions_and_reading_changes_no_bit(twins, variant):
    model = rj.quantize(twins(variant)[0], "Q8_0").with_options(precision="fast")
    output = rj.forward(model, TOKENS, mask=MASK, capture="*")
    np.testing.assert_array_equal(output.logits, rj.forward(model, TOKENS, mask=MASK).logits)
    found = jax.device_get(output.captured)
    for name, site in all_sites(model.config).items():
        assert found[name].shape == (3, 9, *(size or 9 for size in site.shape)) and found[name].dtype == site.dtype
        assert found[name][MASK].any() and not found[name][~MASK].any()
    before = found["embedding"]
    for layer in range(model.config.layers):
        part = {name.split(".", 2)[2]: value for name, value in found.items() if name.startswith(f"layers.{layer}.")}
        np.testing.assert_array_equal(part["input"], before)
        assert relative_error(part["input"] + part["attention.out"], part["middle"]) < 1e-6
        assert relative_error(part["middle"] + part["mlp.out"], part["output"]) < 1e-6
        before = part["output"]
    np.testing.assert_array_equal(rj.unembed(model, before)[MASK], output.logits[MASK])


@given(st.lists(st.integers(-9, 8), min_size=2, max_size=2))
def test_positions_count_real_tokens_from_either_end(model, whole, positions):
    kept = rj.forward(model, TOKENS, mask=MASK, capture=rj.Capture("*.1.output", positions)).captured
    for row, found in enumerate(kept["layers.1.output"]):
        real = np.asarray(whole["layers.1.output"])[row, MASK[row]]
        expected = [real[each] if -len(real) <= each < len(real) else 0 * real[0] for each in positions]
        np.testing.assert_array_equal(found, expected)


def test_a_later_capture_counts_and_may_reduce_positions_of_each_row(model, whole):
    norms = rj.Capture("embedding", [[8], [2], [0]], lambda x: {"norm": jnp.linalg.norm(x, axis=-1)})
    output = rj.forward(model, TOKENS, mask=MASK, logits="last", capture=["embedding", "logits", norms])
    expected = np.linalg.norm(np.asarray(whole["embedding"])[[0, 1, 2], [8, 6, 8]], axis=-1)
    np.testing.assert_allclose(output.captured["embedding"]["norm"][:, 0], expected, rtol=1e-6)
    np.testing.assert_array_equal(output.captured["logits"], whole["logits"])
    np.testing.assert_array_equal(output.logits, whole["logits"][:, -1:])


@pytest.mark.parametrize(
    ("positions", "cause"),
    [(9, "no position 9"), (-10, "no position -10"), (slice(2), "range"), (1.5, "integer"), ([[1], [2]], "2 rows")],
)
def test_bad_positions_are_refused(model, positions, cause):
    with pytest.raises(rj.InputError, match=cause):
        rj.forward(model, TOKENS, capture=rj.Capture("embedding", positions))


def test_a_site_that_is_not_used_costs_nothing(model):
    def program(**options):
        logits = jax.jit(lambda model: rj.forward(model, TOKENS, **options).logits)
        return logits.lower(model).as_text()

    assert program().count("custom_call") == 5 * 2 + 1
    assert "dot_general" not in program() and "dot_general" not in program(capture=WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_weights_are_those_that_the_kernel_used_after_a_layers_ring_has_wrapped(twins, dtype):
    model, tokens = twins("mistral")[0], np.random.default_rng(0).integers(3, 96, (1, 200))
    cache, parts = rj.init_cache(model, 1, 210, dtype=dtype), []
    assert cache.layers[0].keys.shape[2] < 150
    for piece in np.split(tokens, [150], 1):
        output = rj.forward(model, piece, cache, capture=["*.0.attention.v", WEIGHTS, "*.0.attention.heads"])
        cache = output.cache
        parts.append(list(output.captured.values()))
    values, weights, heads = (np.concatenate(each, 1)[0] for each in zip(*parts, strict=True))
    assert ((weights > 0).sum(-1) == np.minimum(np.arange(200) + 1, 13)[:, None]).all()
    if dtype == "int8":
        scales = np.abs(values).max(-1, keepdims=True) * np.float32(1 / 127)
        values = np.round(values / (scales := scales.astype(jnp.bfloat16).astype("f4"))) * scales
    assert relative_error(np.einsum("ths,shd->thd", weights[..., :200], values.repeat(4, 1)), heads) < 1e-5


def test_a_ring_has_no_weights(model):
    with pytest.raises(rj.UnsupportedError, match="ring"):
        rj.forward(model, TOKENS, rj.init_cache(model, 3, window=16), capture=WEIGHTS)


def test_unembed_refuses_another_width(model):
    with pytest.raises(rj.InputError, match="256"):
        rj.unembed(model, np.zeros((2, 128)))
