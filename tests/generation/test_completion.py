import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
import transformers

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS

END = 2
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def reciting(tokenizer):
    """Makes a model that follows each token of some texts with the next, and any other token with the end token."""
    config = replace(PRESETS["tiny"], vocab_size=tokenizer.vocab_size, width=32, layers=1, eos_tokens=(END,))
    blank = rj.random_model(config, weights="F32", precision="exact")
    silent = {name: np.zeros(blank.weights[name].shape) for name in ("layers.0.attention.out", "layers.0.mlp.down")}

    def make(*texts):
        embedding, head = np.zeros((2, config.vocab_size, config.width), np.float32)
        embedding[:, 0] = head[END, 0] = 1
        pairs = [pair for text in texts for pair in itertools.pairwise(tokenizer.encode(text))]
        for feature, (token, following) in enumerate(pairs, 1):
            embedding[token] = head[following] = np.eye(config.width)[feature]
        return blank.with_weights({**silent, "embedding": embedding, "head": head})

    return make


@pytest.mark.parametrize(
    ("options", "text", "finish", "count"),
    [
        ({}, "one two three", rj.Finish.END_TOKEN, 4),
        ({"stop": "wo thr"}, "one t", rj.Finish.STOP_STRING, 3),
        ({"stop": ["three!"]}, "one two three", rj.Finish.END_TOKEN, 4),
        ({"stop": ["three", "one"]}, "", rj.Finish.STOP_STRING, 1),
        ({"stop": ["two three"], "max_new_tokens": 2}, "one two", rj.Finish.LENGTH, 2),
        ({"stop": ["two"], "max_new_tokens": 2}, "one ", rj.Finish.STOP_STRING, 2),
        ({"stop": ["\n", "<|im_end|>"]}, "one two three", rj.Finish.END_TOKEN, 4),
        ({"eos": (), "max_new_tokens": 4}, "one two three<|im_end|>", rj.Finish.LENGTH, 4),
    ],
)
def test_where_the_text_ends(reciting, tokenizer, options, text, finish, count):
    model = reciting("\none two three")
    pieces = rj.stream(model, tokenizer, "Count:\n", **options)
    assert pieces.result is None
    assert "".join(pieces) == text
    for result in (pieces.result, rj.complete(model, tokenizer, "Count:\n", **options)):
        assert (result.text, result.finish, result.seed) == (text, finish, None)
        assert result.tokens == [*tokenizer.encode("one two three"), END][:count]
        assert result.stats.new_tokens == count


def test_pieces_come_token_by_token_and_never_split_a_character(reciting, tokenizer):
    assert len(tokenizer.encode("😊")) > 1
    model = reciting("\na😊 b")
    assert list(rj.stream(model, tokenizer, "\n")) == ["a", "😊", " b"]
    assert rj.complete(model, tokenizer, "\n", max_new_tokens=2).text == "a\ufffd"


def test_a_list_of_prompts_gives_a_result_for_each(reciting, tokenizer, smollm2):
    model = reciting("\none two three", "red green blue black white")
    pieces = rj.stream(model, tokenizer, [CHAT, "red"], stop="two")
    assert list(pieces) == [(0, "one"), (1, " green"), (0, " "), (1, " blue"), (1, " black"), (1, " white")]
    chat_ids = transformers.AutoTokenizer.from_pretrained(smollm2).apply_chat_template(CHAT, add_generation_prompt=True)
    for results in (pieces.result, rj.complete(model, tokenizer, [CHAT, "red"], stop="two")):
        assert [result.text for result in results] == ["one ", " green blue black white"]
        assert [result.finish for result in results] == [rj.Finish.STOP_STRING, rj.Finish.END_TOKEN]
        assert results[0].stats.prompt_tokens == len(chat_ids["input_ids"]) + 1


def test_the_reported_seed_gives_the_text_again(reciting, tokenizer):
    model, options = reciting(), {"sampler": rj.Sampler(temperature=5), "max_new_tokens": 6}
    results = [*rj.complete(model, tokenizer, ["a", "a"], **options), rj.complete(model, tokenizer, "a", **options)]
    assert len({result.text for result in results}) == 3
    for result in results:
        assert "".join(rj.stream(model, tokenizer, "a", seed=result.seed, **options)) == result.text
    replayed = rj.complete(model, tokenizer, np.array(["a"] * 2), seed=[results[2].seed, results[0].seed], **options)
    assert [result.text for result in replayed] == [results[2].text, results[0].text]
    low, high = (rj.complete(model, tokenizer, "a", seed=seed, **options).text for seed in (1, 2**32 + 1))
    assert low != high


def test_a_stream_can_be_given_up(reciting, tokenizer):
    pieces = rj.stream(reciting("\none two three"), tokenizer, "\n")
    assert [next(pieces), next(pieces)] == ["one", " two"]
    pieces.close()
    assert (list(pieces), pieces.result) == ([], None)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        (["a", ""], {}, "empty"),
        *((bad, {}, "string or a list of chat messages") for bad in (None, [1, 2], CHAT[0], b"a")),
        ("a " * 3000, {}, "do not fit"),
        *(("a", {"stop": bad}, "stop") for bad in ("", ["a", 3], 3)),
        *(("a", {"seed": bad}, "seed") for bad in (-1, 1.5, 2**63)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_input_is_refused_before_the_stream_is_read(reciting, tokenizer, prompt, options, message):
    with pytest.raises(rj.InputError, match=message):
        rj.stream(reciting(), tokenizer, prompt, **options)


def test_chat_options_reach_the_template(tokenizer, reciting, smollm2):
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(smollm2)
    expected = reference.apply_chat_template(CHAT, add_generation_prompt=False, return_dict=False)
    done = rj.complete(reciting(), tokenizer, CHAT, chat_options={"add_generation_prompt": False})
    assert done.stats.prompt_tokens == len(expected) < len(tokenizer.encode_chat(CHAT))


def test_with_jit_disabled(tokenizer, reciting):
    with jax.disable_jit():
        assert rj.complete(reciting("A b c"), tokenizer, ["A"] * 5)[0].text == " b c"


def test_no_prompts_give_no_results(reciting, tokenizer):
    assert rj.complete(reciting(), tokenizer, [], sampler=rj.Sampler()) == []


def test_stop_strings_and_limits_in_fewer_slots_than_prompts(reciting, tokenizer):
    model = reciting("\none two three", "red green blue black white")
    results = rj.complete(model, tokenizer, ["\n", "red"] * 3, stop=" two", max_new_tokens=[9, 1, 1, 9, 9, 2], slots=2)
    assert [result.text for result in results] == [
        "one",
        " green",
        "one",
        " green blue black white",
        "one",
        " green blue",
    ]


def test_each_sample_has_a_seed_and_log_probabilities(reciting, tokenizer):
    model, options = reciting(), {"sampler": rj.Sampler(temperature=5), "max_new_tokens": 6}
    results = rj.complete(model, tokenizer, "a", samples=2, top_logprobs=2, **options)
    assert (
        results[0].text != results[1].text == rj.complete(model, tokenizer, "a", seed=results[1].seed, **options).text
    )
    end_logit = float(model.final_norm[0]) * (1 / 32 + model.config.norm_epsilon) ** -0.5  # The others are zero.
    other = -np.log(np.exp(end_logit) + tokenizer.vocab_size - 1)
    np.testing.assert_allclose(results[0].logprobs, [other] * 6, atol=1e-3)
    assert results[0].top_logprobs[0] == pytest.approx({END: other + end_logit, 0: other}, abs=1e-3)


def test_a_tokenizer_of_a_larger_vocabulary_is_refused(model, tokenizer):
    with pytest.raises(rj.InputError, match="49152 ids is not that of a model with 96"):
        rj.complete(model, tokenizer, "a")


def test_text_is_refused_under_jit(reciting, tokenizer):
    with pytest.raises(rj.InputError, match="stop strings and grammars"):
        jax.jit(lambda model: rj.complete(model, tokenizer, "a"))(reciting())


def test_what_fails_after_a_stop_string_does_not_count(reciting, tokenizer):
    model = reciting("\none two three four five six seven")
    sampler = rj.Sampler(0, processor=rj.Processor(lambda logits, _, step: (logits / (step.length < 4), None)))
    assert rj.complete(model, tokenizer, "\n", stop=" four", sampler=sampler).text == "one two three"
    pieces = rj.stream(model, tokenizer, "\n", sampler=sampler)
    with pytest.raises(rj.NumericalError):
        list(pieces)
    with pytest.raises(rj.InputError, match="no result"):
        pieces.wait()
