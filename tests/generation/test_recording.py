"""Captures and edits while generating. The reference is one pass over the prompt and the tokens that came."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import realizar_jax as rj
from tests.ops.calls import normal
from tests.tiny_models import relative_error

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(3, 96, length).tolist() for length in (5, 40, 1, 9)]
SITES = ["embedding", "layers.1.attention.heads", "layers.*.output", "final_norm", "logits"]
DIRECTION, STRENGTHS, NEW = normal(RNG, 64), np.array([2, 0, -1, 4], np.float32), 6


def steering(strength, positions=slice(-2, None)):
    return [
        rj.edits.add("layers.0.output", DIRECTION, strength=strength, positions=positions),
        rj.edits.add("final_norm", DIRECTION[::-1], strength=strength, positions=positions),
    ]


def assert_matches_one_pass(model, result, samples=1):
    """Rows are padded to one shape, so that one program checks them all."""
    prompts, strengths = [prompt for prompt in PROMPTS for _ in range(samples)], STRENGTHS.repeat(samples)
    for row, (prompt, strength) in enumerate(zip(prompts, strengths, strict=True)):
        new = result.tokens[row, : result.lengths[row]].tolist()
        ids, edits = [*prompt, *new], steering(strength, slice(max(len(prompt) - 2, 0), None))
        mask = np.arange(64)[None] < len(ids)
        whole = rj.forward(model, np.resize(ids, (1, 64)), mask=mask, edits=edits, capture=SITES).captured
        assert list(whole) == list(result.captured)
        for name, found in result.captured.items():
            expected = whole[name][0, len(prompt) - 1 : len(ids) - 1]
            assert relative_error(found[row, : len(new)], expected) < 1e-5, name
            assert not found[row, len(new) :].any()
        assert new == result.captured["logits"][row, : len(new)].argmax(-1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "options"),
    [("llama", {}), ("llama", {"slots": 3, "samples": 2}), ("qwen3.5", {"draft": "self"})],
    ids=["batch", "slots", "draft"],
)
def test_each_row_gets_its_own_edit_and_its_own_activations(twins, variant, options):
    model = twins(variant)[0]
    options = {"draft": model} if "draft" in options else options
    limits = [NEW, 3, NEW, 1]
    result = rj.generate(
        model, PROMPTS, max_new_tokens=limits, eos=(), edits=steering(STRENGTHS), capture=SITES, **options
    )
    assert_matches_one_pass(model, result, options.get("samples", 1))


@pytest.mark.slow
def test_under_jit_and_vmap(twins):
    model, mask = twins("llama")[0], np.arange(40) >= 40 - np.array(list(map(len, PROMPTS)))[:, None]
    tokens = np.zeros(mask.shape, int)
    tokens[mask] = np.concatenate(PROMPTS)

    def run(model, strength):
        return rj.generate(
            model, tokens, mask=mask, max_new_tokens=NEW, eos=(), edits=steering(strength), capture=SITES
        )

    both = jax.jit(jax.vmap(run, (None, 0)))(model, np.stack([0 * STRENGTHS, STRENGTHS]))
    assert_matches_one_pass(model, jax.tree.map(lambda array: array[1], both))
    np.testing.assert_array_equal(both.tokens[0], rj.generate(model, PROMPTS, max_new_tokens=NEW, eos=()).tokens)


@pytest.mark.slow
@pytest.mark.optimised
def test_capturing_everything_changes_no_token_and_no_bit():
    model, options = rj.random_model("tiny"), {"max_new_tokens": 40, "sampler": rj.Sampler(), "key": jax.random.key(0)}
    sizes = rj.Capture("*.hidden", reduce=lambda x: jnp.abs(x).max(-1))
    plain, watched = (rj.generate(model, PROMPTS, capture=capture, **options) for capture in ((), ["*", sizes]))
    np.testing.assert_array_equal(watched.tokens, plain.tokens)
    np.testing.assert_array_equal(watched.logprobs, plain.logprobs)
    assert watched.captured["layers.0.mlp.hidden"].shape == (4, 40) and not plain.captured
    seen = (watched.captured["layers.1.attention.weights"][:, :, 0] > 0).sum(-1)
    np.testing.assert_array_equal(seen, np.add.outer(list(map(len, PROMPTS)), np.arange(40)))


@pytest.mark.slow
def test_other_numbers_compile_nothing_after_warmup(twins):
    model = twins("qwen2")[0]
    rj.warmup(model, batch=4, prompt_length=40, max_new_tokens=NEW, edits=steering(STRENGTHS), capture="*.output")
    for edits in (steering(-STRENGTHS), steering([1, 2, 3, 4], slice(3))):
        assert rj.generate(model, PROMPTS, max_new_tokens=NEW, edits=edits, capture="*.output").stats.compilations == 0


@pytest.mark.slow
def test_the_end_of_a_prompt_that_is_read_in_pieces_is_its_true_end(twins):
    model, prompt = twins("llama")[0], PROMPTS[1]
    edited, tail = model.with_edits(steering(3.0)), [4, 5, 6]
    logits, _ = rj.prefill(edited, [prompt], rj.init_cache(model, 1, 40), chunk=13)
    assert relative_error(logits, rj.forward(edited, [prompt]).logits[:, -1]) < 1e-5
    expected = rj.score(model, [prompt + tail], edits=steering(3.0, slice(38, None)))[:, -3:]
    assert relative_error(rj.score_continuations(edited, prompt, [tail]), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capture": rj.Capture("embedding", -1)}, "use forward"),
        ({"capture": rj.Capture("embedding", reduce=jnp.sum)}, "first two axes"),
        ({"edits": rj.edits.add("embedding", np.ones((4, 64)))}, "second axis is 1"),
        ({"edits": rj.edits.add("embedding", 1, strength=[1, 2])}, "does not fit"),
    ],
)
def test_what_generation_cannot_do_is_refused(twins, options, cause):
    with pytest.raises(rj.InputError, match=cause):
        rj.generate(twins("llama")[0], PROMPTS, max_new_tokens=2, **options)


@pytest.mark.slow
def test_a_function_sees_one_token_at_a_time_however_the_prompt_is_padded(twins):
    model, prompt = twins("llama")[0], PROMPTS[0]
    at_the_end = rj.edits.apply("embedding", lambda x, vector: x.at[:, -1].add(vector), DIRECTION)
    result = rj.generate(model, [prompt], max_new_tokens=1, edits=at_the_end, capture="logits")
    expected = rj.forward(model, [prompt], edits=rj.edits.add("embedding", DIRECTION), logits="last").logits
    assert relative_error(result.captured["logits"], expected) < 1e-5


def test_a_steered_generation_is_scored_again_or_refused(twins):
    model, prompt = twins("llama")[0], [5, 6, 7]
    edit = rj.edits.add("layers.0.output", np.arange(64.0) / 9, positions=slice(-1, None))
    out = rj.generate(model, [prompt], max_new_tokens=4, eos=(), edits=edit)
    again = rj.score_continuations(model, prompt, out.tokens.tolist(), edits=edit)
    np.testing.assert_allclose(again, out.logprobs, atol=1e-5)
    with pytest.raises(rj.InputError, match="changes no score"):
        rj.score(model, [prompt + out.tokens[0].tolist()], edits=edit)
    with pytest.raises(rj.InputError, match="all samples are the same"):
        rj.generate(model, [prompt], max_new_tokens=4, samples=2, key=np.zeros(2, np.uint32))
