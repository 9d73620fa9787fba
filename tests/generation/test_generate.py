import functools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers

import realizar_jax as rj
from realizar_jax.generation import drafts, driver
from realizar_jax.generation.choosing import Reading, begin
from realizar_jax.generation.loop import State, advance
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.request import make_request
from realizar_jax.generation.steps import Last
from realizar_jax.placement.pace import Pace
from tests.generation.references import assert_greedy, assert_same, reference_greedy, reference_logprobs
from tests.tiny_models import save_tiny

PROMPTS = [[5, 9], list(range(10, 30))]
KEYS = jax.random.split(jax.random.key(0))
SAMPLER = rj.Sampler(temperature=1.3, top_k=50, top_p=0.9)
generate = functools.partial(rj.generate, max_new_tokens=16, eos=())


def left_padded(prompts, filler):
    width = max(map(len, prompts))
    tokens = np.array([[filler] * (width - len(prompt)) + prompt for prompt in prompts])
    return tokens, tokens != filler


@pytest.mark.parametrize("variant", ["qwen2", "qwen3"])
def test_greedy_matches_transformers(tmp_path, variant):
    reference = save_tiny(tmp_path, variant)
    assert_greedy(generate(rj.load(tmp_path, precision="exact"), PROMPTS), reference, PROMPTS)


def test_smollm2_gives_transformers_64_greedy_tokens(smollm2):
    prompt = transformers.AutoTokenizer.from_pretrained(smollm2).encode("The history of the bicycle begins")
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    model = rj.load(smollm2, precision="exact")
    assert_greedy(generate(model, [prompt], max_new_tokens=64), reference, [prompt])


def test_padding_changes_nothing(tiny):
    model, reference = tiny
    tokens, mask = left_padded(PROMPTS, filler=-7)
    out = generate(model, tokens, mask=mask)
    assert_greedy(out, reference, PROMPTS)
    assert out.finish.tolist() == [rj.Finish.LENGTH] * 2
    assert out.lengths.tolist() == [16, 16]


@pytest.mark.parametrize(("fixed", "slots"), [(False, 2), (True, 2), (True, 1)])
@pytest.mark.optimised
def test_results_do_not_depend_on_how_the_work_is_cut(model, monkeypatch, fixed, slots):
    pace = Pace(chunks=(4, 8), chunk_tokens=16, steps=4, fixed=fixed, slots=2, staged=2)
    end = generate(model, PROMPTS, sampler=SAMPLER, key=KEYS).tokens[0, 6]
    expected = generate(model, PROMPTS, sampler=SAMPLER, key=KEYS, eos=end)
    monkeypatch.setattr(driver, "pace_of", lambda platform: pace)
    out = generate(model, PROMPTS, sampler=SAMPLER, key=KEYS, eos=end, slots=slots)
    assert_same(out, expected)
    if slots == 2:
        np.testing.assert_array_equal(out.cache.position, expected.cache.position)


def test_draws_do_not_depend_on_batch_mates(model):
    together = generate(model, PROMPTS, sampler=SAMPLER, key=KEYS).tokens.tolist()
    for prompt, key, tokens in zip(PROMPTS, KEYS, together, strict=True):
        assert generate(model, [prompt], sampler=SAMPLER, key=jax.random.key_data(key)).tokens.tolist() == [tokens]


def test_every_row_and_step_has_a_draw_of_its_own(model):
    tokens = generate(model, [[5], [5]], sampler=rj.Sampler(temperature=1e6), key=KEYS[0]).tokens
    assert len(np.unique(tokens)) > 20


def test_logprobs_are_the_models_own(tiny):
    model, reference = tiny
    assert_greedy(generate(model, PROMPTS, sampler=rj.Sampler(0.5, top_k=1), key=KEYS), reference, PROMPTS)
    out = generate(model, PROMPTS, sampler=SAMPLER, key=KEYS)
    expected = reference_logprobs(reference, PROMPTS[1], out.tokens[1].tolist())
    np.testing.assert_allclose(out.logprobs[1], expected, atol=1e-4)


def test_a_row_ends_at_any_end_token_while_the_others_go_on(tiny):
    model, reference = tiny
    first, second = (reference_greedy(reference, prompt, 16) for prompt in PROMPTS)
    end = next(token for token in first[1:] if token not in second)
    length = first.index(end) + 1
    unused = min(set(range(96)) - {*first, *second})
    out = generate(model, PROMPTS, eos={unused, end})
    assert out.tokens.tolist() == [first[:length] + [-1] * (16 - length), second]
    assert out.lengths.tolist() == [length, 16]
    assert out.finish.tolist() == [rj.Finish.END_TOKEN, rj.Finish.LENGTH]
    assert not np.asarray(out.logprobs)[0, length:].any()
    assert out.cache.position.tolist() == [2 + length - 1, 20 + 15]
    assert out.last_tokens.tolist() == [[end], second[-1:]]


def test_the_default_end_tokens_are_all_those_of_the_checkpoint(tmp_path):
    reference = save_tiny(tmp_path, "llama")
    expected = reference_greedy(reference, PROMPTS[0], 2)
    transformers.GenerationConfig(eos_token_id=[2, expected[-1]]).save_pretrained(tmp_path)
    out = rj.generate(rj.load(tmp_path, precision="exact"), PROMPTS[:1], max_new_tokens=4)
    assert out.tokens.tolist() == [[*expected, -1, -1]]
    assert out.finish.tolist() == [rj.Finish.END_TOKEN]


def test_continuing_equals_one_long_call_and_leaves_the_cache_valid(model):
    sampled = functools.partial(generate, model, sampler=SAMPLER, key=KEYS)
    whole, start = sampled(PROMPTS), sampled(PROMPTS, max_new_tokens=6)
    before = jax.tree.map(np.array, start.cache)
    for _ in range(2):
        rest = sampled(start.last_tokens, cache=start.cache, max_new_tokens=10)
        np.testing.assert_array_equal(np.hstack([start.tokens, rest.tokens]), whole.tokens)
    jax.tree.map(np.testing.assert_array_equal, start.cache, before)


@pytest.mark.parametrize(("cache_length", "context_length"), [(20, 256), (256, 20)])
def test_the_context_is_the_smaller_of_the_cache_and_the_models(tiny, cache_length, context_length):
    model, reference = tiny
    model = replace(model, config=replace(model.config, context_length=context_length))
    cache = rj.init_cache(model, 2, cache_length)
    out = generate(model, PROMPTS, cache=cache, max_new_tokens=1000)
    assert out.finish.tolist() == [rj.Finish.CONTEXT_FULL] * 2
    assert out.lengths.tolist() == [19, 1]
    assert out.cache.position.tolist() == [20, 20]
    assert out.tokens[0, :20].tolist() == [*reference_greedy(reference, PROMPTS[0], 19), -1]
    with pytest.raises(rj.InputError, match="do not fit"):
        generate(model, out.last_tokens, cache=out.cache)


def test_inside_jit_and_vmap(model):
    tokens, mask = left_padded(PROMPTS, filler=0)
    end = generate(model, PROMPTS, sampler=SAMPLER, key=KEYS).tokens[0, 3]
    temperatures = np.float32([0, 1.3])

    def run(model, tokens, mask, temperature):
        return generate(model, tokens, mask=mask, sampler=replace(SAMPLER, temperature=temperature), key=KEYS, eos=end)

    swept = jax.jit(jax.vmap(run, (None, None, None, 0)))(model, tokens, mask, temperatures)
    assert swept.stats is None
    for index, temperature in enumerate(temperatures):
        expected = run(model, tokens, mask, temperature)
        for field in ("tokens", "lengths", "finish", "last_tokens"):
            np.testing.assert_array_equal(getattr(swept, field)[index], getattr(expected, field))
        np.testing.assert_allclose(swept.logprobs[index], expected.logprobs, atol=1e-5)


def test_inside_a_jit_with_no_arguments(tiny):
    model, reference = tiny
    assert_greedy(jax.jit(lambda: generate(model, PROMPTS, max_new_tokens=1))(), reference, PROMPTS)


def test_bad_rows_under_jit_are_marked_and_spare_the_others(model):
    model = replace(model, config=replace(model.config, context_length=3))
    tokens = np.array([[5, 96, 0, 0], [5, 9, 0, 0], [5, 9, 7, 7], [5, 9, 0, 0]])
    mask = np.array([[1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1], [1, 1, 0, 0]], bool)
    run = jax.jit(functools.partial(generate, max_new_tokens=2))
    out = run(model, tokens, mask=mask, cache=rj.init_cache(model, 4, 8))
    assert out.finish.tolist() == [rj.Finish.NOT_FINITE] * 3 + [rj.Finish.LENGTH]
    assert out.lengths.tolist() == [0, 0, 0, 2]
    assert (out.tokens[:3] == -1).all()
    assert np.isnan(out.logprobs[:3, 0]).all()


@pytest.mark.parametrize("step", [0, 3])
def test_logits_that_are_not_finite_raise(model, step):
    poisoned = [PROMPTS[0][-1], *generate(model, PROMPTS).tokens[0].tolist()][step]
    broken = model.with_weights({"embedding": np.where(np.arange(96)[:, None] == poisoned, np.nan, model.embedding)})
    with pytest.raises(rj.NumericalError):
        generate(broken, PROMPTS)


def test_new_values_in_the_same_buckets_compile_nothing(model, compilations):
    keys = [jax.random.key(1), jax.random.PRNGKey(2), jax.random.split(KEYS[0], 3)]
    prompts = [[[1, 2]] * 3, [[3] * 32, [4], [5]], np.ones((3, 17), np.int16)]
    samplers = [
        rj.Sampler(0),
        rj.Sampler(2, 90, 0.5, 0.1, 1.2, 0.1, 0.2, 0.9),
        rj.Sampler([0.5, 0, 1], logit_bias={4: 2}),
    ]
    compilations.clear()
    first = generate(model, prompts[0], sampler=SAMPLER, key=keys[0])
    assert len(compilations) == first.stats.compilations == 4
    assert first.stats.compile_seconds > 0
    for prompt, sampler, key, limit, eos in zip(
        prompts, samplers, keys, (1, [7, 2, 9], 200), (None, 3, range(8)), strict=True
    ):
        again = rj.generate(model, prompt, max_new_tokens=limit, sampler=sampler, key=key, eos=eos)
        assert again.stats.compile_seconds == 0
    rj.generate(model, prompts[0], max_new_tokens=3, sampler=SAMPLER, key=keys[0], cache=first.cache)
    assert len(compilations) == 4


def test_stats_count_real_tokens(model):
    stats = generate(model, PROMPTS).stats
    assert (stats.prompt_tokens, stats.new_tokens, stats.precision) == (22, 32, "exact")
    assert stats.prefill_rate == 22 / stats.prefill_seconds
    assert stats.decode_rate == 30 / stats.decode_seconds
    assert generate(model, PROMPTS, max_new_tokens=1).stats.decode_rate == 0


def test_threads_get_what_they_get_alone(model):
    def run(seed):
        return generate(model, PROMPTS, sampler=SAMPLER, key=jax.random.split(jax.random.key(seed))).tokens.tolist()

    alone = list(map(run, range(8)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(8))) == alone


@pytest.mark.parametrize(("draft", "window"), [(None, None), ("lookup", 70)])
def test_the_loop_copies_no_cache_or_weight(draft, window):
    model = rj.random_model("tiny", device="cpu")
    request, cache = (
        make_request(model, np.ones(1, int), max_new_tokens=9, draft=draft),
        rj.init_cache(model, 1, 200, window=window),
    )
    rows, _ = jax.eval_shape(begin, model, Reading.of(Last.unread(model, 1), cache, model.config), request.rules)
    state = State(cache, rows, draft and drafts.start(request.draft, cache))
    program = Programs(model.device).compile(advance, model, request.draft, state, request.rules, np.int32(1), width=8)
    assert program.memory_analysis().alias_size_in_bytes >= cache.nbytes
    copied = set(re.findall(r"\[([\d,]+)\]\S* copy\(", program.as_text()))
    large = {",".join(map(str, leaf.shape)) for leaf in jax.tree.leaves((model, cache.layers)) if leaf.ndim > 1}
    assert not copied & large


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1], [2]], {"mask": [[0], [1]]}, "prompt 0 is empty"),
        ([[1], [2]], {"mask": [[1, 1], [1]]}, "mask"),
        ([1, 2], {}, "lists of integer"),
        ("Hello", {}, "lists of integer"),
        ([[1.5]], {}, "lists of integer"),
        ([[1, 96]], {}, "96 is outside"),
        ([[-1]], {}, "-1 is outside"),
        ([[2**32 + 1]], {}, "outside"),
        ([[1] * 257], {}, "257 tokens do not fit"),
        *(([[1]], {"max_new_tokens": bad}, "max_new_tokens") for bad in (0, -1, 2.5, None, 10**12)),
        ([[1]], {"eos": [96]}, "96 is outside"),
        ([[1]], {"eos": "</s>"}, "eos"),
        ([[1]], {"eos": [[1], [2]]}, "eos has 2 values for 1 rows"),
        ([[1], [2]], {"max_new_tokens": [1, 2, 3]}, "3 values for 2 rows"),
        ([[1]], {"samples": 0}, "samples"),
        ([[1]], {"slots": 0}, "slots"),
        ([[1]], {"top_logprobs": 97}, "top_logprobs"),
        ([[1]], {"draft": "ngram"}, "draft must be"),
        ([[1]], {"cache_dtype": "int4"}, "int4"),
        ([[1]], {"sampler": SAMPLER}, "needs a key"),
    ],
)
def test_bad_input_is_refused(model, prompts, options, message):
    with pytest.raises(rj.InputError, match=message):
        generate(model, prompts, **options)


def test_a_cache_of_another_batch_is_refused(model):
    with pytest.raises(rj.InputError, match="3 rows"):
        generate(model, PROMPTS, cache=rj.init_cache(model, 3, 32))
