"""On a mesh, a model gives what transformers gives, or what it gives on one device."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS
from tests.ops.gpu.layouts import as_on_a_gpu
from tests.tiny_models import reference_logits, relative_error

pytestmark = pytest.mark.mesh

TOKENS = np.random.default_rng(0).integers(3, 96, (4, 9))
FOUR, EIGHT, BOTH, ROWS = {"model": 4}, {"model": 8}, {"data": 2, "model": 4}, {"data": 4}
# Neither its 3 x 2 heads nor its 5 blocks divide, and a block of `out` holds the columns of two heads.
AWKWARD = replace(PRESETS["tiny"], layers=1, heads=6, kv_heads=3, head_size=128, ffn_width=1280, vocab_size=301)


def greedy(model, count=6):
    return np.asarray(rj.generate(model, TOKENS, max_new_tokens=count, eos=()).tokens)


def assert_close(actual, expected, limit=1e-5):
    assert relative_error(actual, np.asarray(expected)) < limit


@pytest.fixture(scope="module")
def gguf_of(twins, tmp_path_factory):
    @functools.cache
    def make(variant):
        path = tmp_path_factory.mktemp("packed") / "model.gguf"
        rj.save(rj.quantize(twins(variant)[0], "Q8_0"), path)
        return path

    return make


@pytest.fixture(scope="module")
def hybrid(twins):
    whole = twins("qwen3.5-moe")[0]
    return whole, rj.place(whole, BOTH)


@pytest.fixture(scope="module")
def dense(twins):
    whole = twins("qwen2")[0]
    return whole, rj.place(whole, BOTH)


@pytest.mark.parametrize(
    ("variant", "mesh"),
    [
        ("llama-biased", FOUR),
        ("qwen2", BOTH),
        ("qwen3-moe", EIGHT),
        ("mixtral", ROWS),
        ("qwen3.5", FOUR),
        ("qwen3-next", EIGHT),
    ],
    ids=str,
)
def test_dense_weights_match_transformers(twins, variant, mesh):
    model, reference = twins(variant)
    model = rj.place(model, mesh)
    whole = np.hstack([TOKENS, greedy(model)])
    expected = reference_logits(reference, whole)
    assert_close(rj.forward(model, whole).logits, expected, 1e-4)
    np.testing.assert_array_equal(whole[:, 9:], expected.argmax(-1)[:, 8:-1])


@pytest.mark.parametrize("variant", ["gpt2", "phi", "gemma2"])
def test_other_families_match_transformers(twins, variant):
    model, reference = twins(variant)
    assert_close(rj.forward(rj.place(model, FOUR), TOKENS).logits, reference_logits(reference, TOKENS), 1e-4)


@pytest.mark.parametrize(
    ("variant", "mesh"),
    [("llama", EIGHT), ("qwen3-moe", FOUR), ("qwen3.5", EIGHT), ("qwen3.5-moe", FOUR)],
    ids=str,
)
def test_packed_weights_match_one_device(gguf_of, variant, mesh):
    one, many = (rj.load(gguf_of(variant), precision="exact", mesh=each) for each in (None, mesh))
    assert_close(rj.forward(many, TOKENS).logits, rj.forward(one, TOKENS).logits)
    np.testing.assert_array_equal(greedy(many), greedy(one))
    assert many.kernels()["Q8_0"] == one.kernels()["Q8_0"]


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_blocks_that_do_not_divide_are_padded_or_shared(precision):
    one, many = (rj.random_model(AWKWARD, precision=precision, mesh=each) for each in (None, EIGHT))
    # Rounding to 8 bits makes a step of the last bit of a sum.
    assert_close(
        rj.forward(many, TOKENS).logits, rj.forward(one, TOKENS).logits, 1e-5 if precision == "exact" else 1e-2
    )


def test_a_gpus_layouts_and_code_split_too():
    expected = rj.forward(rj.random_model(AWKWARD, precision="exact"), TOKENS).logits
    with as_on_a_gpu():
        model = rj.random_model(AWKWARD, precision="exact", mesh=FOUR)
        assert model.weights["layers.0.mlp.down"].data.layout == "planes"
        assert_close(rj.forward(model, TOKENS).logits, expected)


def test_every_site_is_that_of_one_device(hybrid):
    mask = np.arange(9) >= np.arange(4)[:, None]
    expected, found = (rj.forward(model, TOKENS, mask=mask, capture="layers.[01].*").captured for model in hybrid)
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert found[name].shape == values.shape
        assert_close(found[name], values)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_edits_find_their_rows_heads_and_units(request, kind):
    models = request.getfixturevalue(kind)
    edits = [
        rj.edits.scale("layers.*.attention.heads", np.float32([0, 0.5, 2, 3]).reshape(4, 1, 1, 1), heads=[1, 2]),
        rj.edits.apply("layers.1.attention.k", lambda k: k[:, :, ::-1]),
        rj.edits.apply("layers.1.attention.weights", jnp.square),
        rj.edits.apply("layers.0.mlp.hidden", lambda x: jnp.roll(x, (1, 1, 5), (0, 2, -1))),
    ]
    expected, found = (rj.forward(model, TOKENS, edits=edits).logits for model in models)
    assert_close(found, expected)


def test_derivatives_of_an_adapter_and_of_a_whole_matrix(dense):
    name, adapter = "layers.0.attention.k", rj.lora.init(dense[0], jax.random.key(0), rank=2)
    adapter = jax.tree.map(lambda factor: np.asarray(factor) + 0.1, adapter)

    @jax.jit
    @functools.partial(jax.grad, argnums=(1, 2))
    def slopes(model, adapter, matrix):
        return rj.score(rj.lora.attach(model.with_weights({name: matrix}), adapter), TOKENS).sum()

    expected, found = (jax.tree.leaves(slopes(model, adapter, np.asarray(model.weights[name]))) for model in dense)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-4)


def test_the_derivative_of_a_matrix_that_devices_hold_copies_of_is_refused(dense):
    with pytest.raises(rj.UnsupportedError, match="padding or copies"):
        jax.eval_shape(jax.grad(lambda model: rj.score(model, TOKENS).sum()), dense[1])


def test_slots_refill_and_rows_draw_as_on_one_device(dense):
    prompts = [row[: 3 + index].tolist() for index, row in enumerate(np.vstack([TOKENS, TOKENS[:3]]))]
    options = {"max_new_tokens": [3, 5, 2, 6, 4, 2, 5], "sampler": rj.Sampler(top_p=0.9), "key": jax.random.key(1)}
    expected, found = (rj.generate(model, prompts, slots=4, eos=(), **options) for model in dense)
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    assert_close(found.logprobs, expected.logprobs)
    assert found.stats.device == "cpu mesh of 2 data x 4 model"


def test_a_users_jit_may_close_over_the_model_and_rows_need_not_divide(dense):
    found = jax.jit(lambda tokens: rj.generate(dense[1], tokens, max_new_tokens=3, eos=()).tokens)(TOKENS[:3])
    np.testing.assert_array_equal(found, greedy(dense[0])[:3, :3])


def test_a_cache_moves_between_meshes_and_devices(hybrid):
    whole, split = hybrid
    expected = rj.forward(whole, TOKENS).logits
    cache = rj.forward(whole, TOKENS[:, :3], rj.init_cache(whole, 4, 16)).cache
    with pytest.raises(rj.InputError, match=r"use place\(cache, model.device\)"):
        rj.forward(split, TOKENS[:, 3:6], cache)
    cache = rj.forward(split, TOKENS[:, 3:6], rj.place(cache, split.device)).cache
    assert cache.layers[1].keys.addressable_shards[0].data.shape == (2, 1, 16, 32)
    assert_close(rj.forward(whole, TOKENS[:, 6:], rj.place(rj.place(cache, EIGHT), "cpu")).logits, expected[:, 6:])


def test_split_weights_read_save_and_move_back_unchanged(gguf_of, tmp_path):
    one, many = (rj.load(gguf_of("qwen3.5-moe"), mesh=each) for each in (None, FOUR))
    for name in (
        "embedding",
        "layers.0.delta.qkv",
        "layers.0.delta.out",
        "layers.1.attention.k",
        "layers.0.experts.up",
    ):
        np.testing.assert_array_equal(many.weights[name], np.asarray(one.weights[name]))
    rj.save(many, tmp_path / "model.gguf")
    assert (tmp_path / "model.gguf").read_bytes() == gguf_of("qwen3.5-moe").read_bytes()
    back = rj.place(many, "cpu:3")
    assert back.device == jax.devices()[3] and jax.tree.structure(back) == jax.tree.structure(one)
    assert all(map(np.array_equal, jax.tree.leaves(back), jax.tree.leaves(one)))


def test_a_plain_device_put_stays_correct(hybrid):
    whole, split = hybrid
    expected = rj.forward(whole, TOKENS).logits
    assert_close(rj.forward(jax.device_put(split, jax.devices()[1]), TOKENS).logits, expected)
    assert_close(rj.forward(jax.device_put(whole, split.device), TOKENS).logits, expected)


def test_quantising_keeps_the_weights_split(dense):
    expected, found = (rj.quantize(model, "Q4_0") for model in dense)
    assert found.weights["layers.0.mlp.down"].layout == "split"
    assert_close(rj.forward(found, TOKENS).logits, rj.forward(expected, TOKENS).logits)


def test_compare_knows_split_weights_for_the_same():
    one = rj.random_model(replace(PRESETS["tiny"], layers=1), precision="exact")
    faulty = rj.place(one, {"model": 3}).with_edits(rj.edits.scale("layers.0.mlp.out", 1.03))
    assert rj.compare(faulty, one, list(range(8))).divergence.site == "layers.0.mlp.out"


def test_what_is_on_other_devices_is_named_or_placed(dense):
    rows, cache = rj.place(dense[0], ROWS), rj.init_cache(dense[0], 4, 16)
    with pytest.raises(rj.InputError, match=r"use place\(cache, model.device\)"):
        rj.forward(rows, TOKENS, cache)
    moved = rj.place({"cache": cache, "vector": dense[0].final_norm}, rows.device)
    assert moved["cache"].layers[0].keys.sharding.spec[0] == "data" and moved["vector"].sharding == rows.device


def test_a_mesh_of_jaxs_own_is_taken_and_explicit_axes_are_named(twins):
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    model = rj.place(twins("qwen2")[0], mesh)
    assert model.mesh.shape == BOTH
    with jax.set_mesh(mesh), pytest.raises(rj.InputError, match=r"set_mesh\(model.mesh\)"):
        rj.forward(model, TOKENS)
    with jax.set_mesh(model.mesh):
        assert_close(rj.forward(model, TOKENS).logits, reference_logits(twins("qwen2")[1], TOKENS), 1e-4)


def test_the_examples_in_the_manual_run():
    page = (Path(__file__).parents[2] / "docs/placement.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), found := {})
    assert found["out"].captured["layers.3.attention.heads"].shape == (2, 8, 9, 64)
