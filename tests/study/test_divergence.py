"""Planted faults are named, and sound models are not."""

import copy
import functools
import textwrap
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import realizar_jax as rj
from benchmarks.model_files import GPT2, SMOLLM2, real_gguf
from realizar_jax.loading.presets import PRESETS
from tests.study.test_comparison import PROMPT


def misordered_rows(model, layer):
    """A converter that leaves q and k with the two of each pair side by side."""
    size, changed = model.config.head_size, {}
    for name in (f"layers.{layer}.attention.q", f"layers.{layer}.attention.k"):
        weight = np.asarray(model.weights[name])
        changed[name] = weight.reshape(-1, 2, size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    return model.with_weights(changed)


@functools.cache
def _turn_neighbours(base):
    def turn(x, positions):
        pairs = x.shape[-1] // 2
        angles = positions[..., None] * base ** (-jnp.arange(pairs) / pairs)
        plain = rj.blocks.rope(x, jnp.cos(angles), -jnp.sin(angles))
        turned = (plain[..., ::2] + 1j * plain[..., 1::2]) * jnp.exp(1j * angles[:, :, None])
        return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape)

    return turn


def neighbours_turned(model, layer):
    """An engine that pairs neighbours, where it should pair the halves of a head."""
    turn = _turn_neighbours(model.config.rope_base)
    return model.with_edits(rj.edits.apply("*.?_rope", turn, rj.edits.POSITIONS, layers=layer))


def scaled(model, name, factor):
    """A quantised matrix keeps its type, and with it the rounding that it is allowed."""
    kind = getattr(model.weights[name], "type", "F32")
    return rj.quantize(model.with_weights({name: factor * np.asarray(model.weights[name])}), {name: kind})


def without(model, name):
    return model.with_weights({name: np.zeros(model.weights[name].shape)})


def with_nan(model, name):
    weight = np.array(model.weights[name])
    weight.flat[5] = np.nan
    return model.with_weights({name: weight})


FAULTS = {
    "layers.1.attention.q": lambda model: misordered_rows(model, 1),
    "layers.1.attention.q_rope": lambda model: neighbours_turned(model, 1),
    "layers.1.attention.v": lambda model: without(model, "layers.1.attention.v_bias"),
    "layers.0.mlp.out": lambda model: scaled(model, "layers.0.mlp.down", 1.3),
    "layers.1.mlp.norm": lambda model: with_nan(model, "layers.1.mlp.norm"),
}


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["F32", "Q8_0"])
@pytest.mark.parametrize("site", [*FAULTS, None])
def test_a_fault_is_named(twins, site, weights):
    model, _ = twins("qwen2")
    candidate = model if weights == "F32" else rj.quantize(model, weights).with_options(precision="fast")
    found = rj.compare(model, FAULTS[site](candidate) if site else candidate, PROMPT).divergence
    assert (found and found.site) == site
    if found and weights == "F32":
        assert found.position == site.endswith("rope")  # Position 0 does not turn.


def test_a_slight_fault_is_named_between_exact_models_unless_it_is_tolerated(twins):
    model, _ = twins("llama")
    faulty = scaled(model, "layers.1.mlp.up", 1.001)
    found = rj.compare(model, faulty, PROMPT).divergence
    assert (found.site, found.gain) == ("layers.1.mlp.up", pytest.approx(1.001, abs=1e-4))
    assert rj.compare(model, faulty, PROMPT, tolerance=0.01).divergence is None


@pytest.mark.slow
def test_a_nan_is_traced_to_its_token(twins):
    model, _ = twins("llama")
    embedding = np.array(model.weights["embedding"])
    embedding[95, 3] = np.nan
    rows = np.stack([PROMPT % 90] * 3)
    rows[1, 9] = rows[2, 4] = 95
    result = rj.compare(model, model.with_weights({"embedding": embedding}), rows)
    assert result.divergence._asdict().items() >= {"site": "embedding", "chunk": 1, "position": 9, "token": 95}.items()
    assert np.isnan([result.mean_kl, result.max_kl, result.perplexity_ratio]).all()
    assert not result.scores.same_top[1, 9:].any()


@pytest.mark.slow
def test_a_fault_at_one_token_of_many_is_named(twins):
    model, ids = twins("llama")[0].with_options(precision="fast"), np.resize(np.arange(3, 96), 250)
    found = rj.compare(model, model.with_edits(rj.edits.ablate("layers.1.mlp.out", positions=99)), ids).divergence
    assert (found.site, found.position) == ("layers.1.mlp.out", 99)


def test_a_fault_in_transformers_is_named(twins):
    _, reference = twins("llama")
    faulty = copy.deepcopy(reference)
    faulty.model.layers[1].self_attn.scaling *= 1.1
    assert rj.compare(reference, faulty, PROMPT).divergence.site == "layers.1.attention.heads"


@pytest.mark.slow
def test_a_wrong_choice_of_experts_is_named(twins):
    model, _ = twins("mixtral")
    edit = rj.edits.apply("layers.1.mlp.choice", lambda choice: (choice + 1) % 12, positions=slice(12, None))
    found = rj.compare(model, model.with_edits(edit), PROMPT).divergence
    assert (found.site, found.position, found.error) == ("layers.1.mlp.choice", 12, pytest.approx((4 / 16) ** 0.5))


@pytest.mark.llamacpp
@pytest.mark.parametrize(("repository", "weights"), [(SMOLLM2, "Q4_K_M"), (GPT2, "Q4_K_M")])
def test_a_fault_is_named_in_a_trained_model_through_its_quantisation(repository, weights):
    reference, candidate = (rj.load(real_gguf(repository, kind)) for kind in ("F32", weights))
    ids = rj.load_tokenizer(real_gguf(repository, weights)).encode(textwrap.__doc__ + textwrap.TextWrapper.__doc__)[:48]
    faults = {
        "layers.9.mlp.out": scaled(candidate, "layers.9.mlp.down", 1.3),
        "layers.7.mlp.norm": with_nan(candidate, "layers.7.mlp.norm"),
    }
    if repository == GPT2:
        faults["layers.5.mlp.up"] = without(candidate, "layers.5.mlp.up_bias")
        faults["layers.5.attention.q"] = without(candidate, "layers.5.attention.q_bias")
    else:
        name = "layers.12.attention.q"
        faults[name] = rj.quantize(misordered_rows(candidate, 12), {name: candidate.weights[name].type})
        faults["layers.10.mlp.out"] = candidate.with_edits(rj.edits.ablate("*.10.mlp.out", positions=range(20, 26)))
        faults["layers.12.attention.q_rope"] = neighbours_turned(candidate, 12)
    sound, *faulty = rj.compare(reference, [candidate, *faults.values()], ids)
    print(sound.to_frame().eval("alone / limit").nlargest(3), *(each.divergence for each in faulty), sep="\n")
    assert rj.compare(reference, candidate, ids[:1] * 48).divergence is None
    assert sound.divergence is rj.compare(reference, candidate, ids[:1]).divergence is None
    assert [each.divergence and each.divergence.site for each in faulty] == list(faults)


def test_a_wrong_epsilon_is_named_though_rounding_hides_it():
    config = replace(PRESETS["tiny"], layers=1)
    reference, faulty = (rj.random_model(replace(config, norm_epsilon=each)) for each in (1e-5, 1e-6))
    found = rj.compare(reference, faulty, list(range(8)))
    assert (found.divergence.site, found.settings) == ("layers.0.attention.norm", {"norm_epsilon": (1e-5, 1e-6)})
    assert "norm_epsilon 1e-05 to 1e-06" in str(found) and "1 x mlp.norm" in str(found)
