import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import realizar_jax as rj
from tests.ops.calls import normal
from tests.tiny_models import reference_logits, relative_error

RNG = np.random.default_rng(0)
TOKENS, OTHER = RNG.integers(3, 96, (2, 2, 7))
MASK = np.arange(7) >= np.array([[0], [3]])
HEADS, OUTPUT = "layers.*.attention.heads", "layers.0.output"


@pytest.fixture(scope="module")
def model(twins):
    return twins("qwen3")[0]


@contextlib.contextmanager
def hooked(module, change):
    with module.register_forward_hook(lambda _, __, output: change(output.clone())):
        yield


MODULES = {
    "embedding": "model.embed_tokens",
    "layers.0.attention.norm": "model.layers.0.input_layernorm",
    "layers.0.attention.q": "model.layers.0.self_attn.q_proj",
    "layers.0.attention.v": "model.layers.0.self_attn.v_proj",
    "layers.0.attention.k_norm": "model.layers.0.self_attn.k_norm",
    "layers.0.attention.out": "model.layers.0.self_attn.o_proj",
    "layers.0.mlp.gate": "model.layers.0.mlp.gate_proj",
    "layers.0.output": "model.layers.0",
    "layers.1.attention.q_norm": "model.layers.1.self_attn.q_norm",
    "layers.1.mlp.norm": "model.layers.1.post_attention_layernorm",
    "layers.1.mlp.up": "model.layers.1.mlp.up_proj",
    "layers.1.mlp.out": "model.layers.1.mlp",
    "final_norm": "model.norm",
    "logits": "lm_head",
}


def test_edits_do_what_hooks_do_in_transformers(twins):
    (model, reference), rng = twins("qwen3"), np.random.default_rng(1)
    sites = rj.forward(model, TOKENS, capture=list(MODULES)).captured
    values = {name: 0.5 * normal(rng, *site.shape) for name, site in sites.items()}
    with contextlib.ExitStack() as hooks:
        for name, module in MODULES.items():
            value = torch.tensor(values[name])
            hooks.enter_context(hooked(reference.get_submodule(module), lambda x, v=value: x + v.reshape(x.shape)))
        expected = reference_logits(reference, TOKENS)
    edit = rj.edits.add(list(MODULES), values)
    assert relative_error(rj.forward(model, TOKENS, edits=edit).logits, expected) < 1e-4
    logprobs = np.take_along_axis(jax.nn.log_softmax(expected[:, :-1]), TOKENS[:, 1:, None], -1)[..., 0]
    assert relative_error(rj.score(model.with_edits(edit), TOKENS), logprobs) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gpt2", "phi", "gemma2", "qwen2-yarn", "qwen3-next"])
def test_every_site_reaches_the_logits_and_is_harmless_when_unchanged(twins, variant):
    model = twins(variant)[0]
    names, plain = rj.sites(model), rj.forward(model, TOKENS, mask=MASK).logits

    def logits(changed=None):
        shifts = {name: np.int32(name == changed) for name in names}
        edit = rj.edits.apply("*", roll_features, shifts)
        return rj.forward(model, TOKENS, mask=MASK, edits=edit).logits

    assert relative_error(logits(), plain) < 1e-5
    assert [name for name in names if relative_error(logits(name), plain) < 1e-3] == []


def roll_features(x, shift):
    return (x + shift) % 12 if x.dtype == jnp.int32 else jnp.roll(x, shift, -1)


@pytest.mark.slow
def test_the_sites_within_attention_are_edited_as_what_they_stand_for(model):
    def logits(*edits):
        return rj.forward(model, TOKENS, edits=edits).logits

    even = np.tri(7) / np.arange(1, 8)[:, None]
    uniform = logits(rj.edits.replace("*.0.attention.weights", even[:, None]))
    assert relative_error(logits(rj.edits.ablate("*.0.attention.q_rope")), uniform) < 1e-5
    assert relative_error(logits(), uniform) > 0.01
    # Putting back what was there before the rotation is a model with no positions in that layer.
    before = rj.forward(model, TOKENS, capture="*.0.attention.?_norm").captured
    unturned = {name.replace("norm", "rope"): value for name, value in before.items()}
    found = rj.forward(model, TOKENS, edits=rj.edits.replace(list(unturned), unturned), capture="*.0.*.weights")
    q, k = before.values()
    scores = np.einsum("bthd,bshd->bths", q, k.repeat(4, 2)) / 4
    expected = jax.nn.softmax(np.where(even[:, None] > 0, scores, -np.inf))
    assert relative_error(*found.captured.values(), expected) < 1e-5
    given_weights = logits(rj.edits.replace("*.0.attention.weights", expected))
    assert relative_error(found.logits, given_weights) < 1e-5


@given(st.integers(-2, 1), st.lists(st.integers(-7, 6), min_size=2, max_size=2), st.integers(-8, 7))
@pytest.mark.optimised
def test_an_edit_touches_only_its_layer_positions_and_heads(model, layer, positions, head):
    edit = rj.edits.ablate(HEADS, layers=layer, positions=positions, heads=head)
    found = np.stack(list(rj.forward(model, TOKENS, mask=MASK, edits=edit, capture=HEADS).captured.values()))
    expected = np.broadcast_to(~MASK[..., None], found.shape[:-1]).copy()
    for row, columns in enumerate(map(np.flatnonzero, MASK)):
        expected[layer, row, [columns[each] for each in positions if -len(columns) <= each < len(columns)], head] = True
    np.testing.assert_array_equal(~found.any(-1), expected)


@given(st.none() | st.integers(-9, 9), st.none() | st.integers(-9, 9))
def test_a_slice_of_positions_is_pythons(model, start, stop):
    edit = rj.edits.replace(OUTPUT, 7.0, positions=slice(start, stop))
    (found,) = rj.forward(model, TOKENS, mask=MASK, edits=edit, capture=OUTPUT).captured.values()
    for row, columns in enumerate(map(np.flatnonzero, MASK)):
        np.testing.assert_array_equal(np.flatnonzero(found[row, :, 0] == 7), columns[start:stop])


@pytest.mark.slow
def test_a_sweep_of_patches_is_one_program_and_can_be_vmapped(model):
    clean, traces = rj.forward(model, OTHER, capture="*.output"), []

    def patched(model, layer, position):
        traces.append(None)
        edit = rj.edits.replace("*.output", clean.captured, layers=layer, positions=position)
        return rj.forward(model, TOKENS, edits=edit, logits="last").logits

    one = jax.jit(patched)
    singly = [[one(model, layer, position) for position in range(7)] for layer in range(2)]
    assert len(traces) == 1
    grid = jax.vmap(jax.vmap(patched, (None, None, 0)), (None, 0, None))(model, jnp.arange(2), jnp.arange(7))
    assert relative_error(grid, np.array(singly)) < 1e-6
    np.testing.assert_array_equal(singly[1][6], clean.logits[:, -1:])
    np.testing.assert_array_equal(singly[1][5], rj.forward(model, TOKENS).logits[:, -1:])


def test_values_may_follow_a_list_of_positions_and_strengths_the_rows(model):
    values = normal(RNG, 2, 2, 64)
    edits = [rj.edits.ablate(OUTPUT), rj.edits.add(OUTPUT, values, positions=[-1, 2], strength=[2, -1])]
    expected = np.zeros((2, 7, 64), np.float32)
    expected[:, [6, 2]] = values * [[[2]], [[-1]]]
    np.testing.assert_array_equal(rj.forward(model, TOKENS, edits=edits, capture=OUTPUT).captured[OUTPUT], expected)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rj.edits.add(OUTPUT, np.ones(63)), r"\[63\] does not fit output"),
        (lambda: rj.edits.add(OUTPUT, np.ones((3, 1, 64))), "does not fit"),
        (lambda: rj.edits.add(OUTPUT, 1, strength=[1, 2, 3]), "does not fit"),
        (lambda: rj.edits.add(OUTPUT, "up"), "must be numbers"),
        (lambda: rj.edits.ablate(OUTPUT, heads=0), "has none"),
        (lambda: rj.edits.ablate(HEADS, heads=8), "no head 8"),
        (lambda: rj.edits.ablate("*.k", heads=2), "no head 2"),
        (lambda: rj.edits.ablate(HEADS, layers=2), "no layer 2"),
        (lambda: rj.edits.ablate(OUTPUT, layers=1), "none of its sites"),
        (lambda: rj.edits.ablate("logits", layers=0), "is in none"),
        (lambda: rj.edits.ablate(OUTPUT, positions=7), "no position 7"),
        (lambda: rj.edits.ablate(OUTPUT, positions=MASK), "integer"),
        (lambda: rj.edits.replace("*.output", {OUTPUT: 0}), "none for layers.1.output"),
        (lambda: rj.edits.apply("*.output", jnp.add, {OUTPUT: 0}), "none for layers.1.output"),
        (lambda: rj.edits.apply(OUTPUT, jnp.sum), "keep its shape"),
        (lambda: {OUTPUT: jnp.sin}, "realizar_jax.edits"),
    ],
)
def test_an_edit_that_cannot_be_meant_is_refused(model, make, cause):
    with pytest.raises(rj.InputError, match=cause):
        rj.forward(model, TOKENS, edits=make())


@pytest.mark.parametrize("expert", [-1, 12])
def test_an_expert_that_does_not_exist_is_refused(twins, expert):
    with pytest.raises(rj.InputError, match=f"no expert {expert}"):
        twins("mixtral")[0].with_edits(rj.edits.replace("*.choice", [0, expert]))


def test_a_model_keeps_its_edits_apart_from_its_weights(model):
    edited = model.with_edits(edit := rj.edits.add(OUTPUT, np.ones(64)))
    assert edited.weights.keys() == model.weights.keys() and edited.nbytes == model.nbytes and not model.edits
    assert edited.with_weights({}).with_options(precision="fast").edits == (edit,)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: rj.score(model, TOKENS),
        lambda model: rj.trace(model, TOKENS),
        lambda model: rj.perplexity(model, TOKENS.ravel(), context=7),
        lambda model: rj.generate(model, TOKENS[:, :5], max_new_tokens=3),
    ],
)
@pytest.mark.parametrize("position", [7, -8])
def test_no_call_ignores_a_position_that_it_never_reaches(model, call, position):
    with pytest.raises(rj.InputError, match=f"no position {position}"):
        call(model.with_edits(rj.edits.ablate(OUTPUT, positions=position)))


@pytest.mark.optimised
def test_an_edit_sees_neither_padding_nor_the_future(model):
    edits = [rj.edits.apply("embedding", less_the_sum), rj.edits.replace("*.0.attention.weights", 0.2)]
    one, other = (
        rj.forward(model, np.where(MASK, TOKENS, filler), mask=MASK, edits=edits, capture="*.0.attention.weights")
        for filler in (0, 1)
    )
    np.testing.assert_array_equal(one.logits, other.logits)
    np.testing.assert_array_equal(one.captured["layers.0.attention.weights"][0, :, 0], 0.2 * np.tri(7, dtype="f4"))


def less_the_sum(x):
    return x - x.sum(1, keepdims=True)
