import functools
import json
import re
import sys

import numpy as np
import pytest

import realizar_jax as rj

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"type": "integer", "minimum": 3, "maximum": 40}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def complete(twins, tokenizer):
    """Four rows in two slots, from a model that knows nothing."""
    model, _ = twins("llama", vocab_size=49200)
    return functools.partial(
        rj.complete, model, tokenizer, ["a", "b"], sampler=rj.Sampler(), seed=0, samples=2, slots=2
    )


@pytest.mark.parametrize("schema", [SCHEMA | {"maxProperties": np.int64(2)}, "\ufeff" + json.dumps(SCHEMA)])
def test_a_json_schema(complete, schema):
    for result in complete(json_schema=schema):
        found = json.loads(result.text)
        assert (list(found), type(found["ok"]), result.finish) == (["ok", "size"], bool, rj.Finish.END_TOKEN)
        assert found["size"] in range(3, 41)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": "[0-9]{3}-(é|日本)[a-z]{2}"}, "[0-9]{3}-(é|日本)[a-z]{2}"),
        ({"regex": "[0-9]{3}-[a-z]{20}", "stop": "-"}, "[0-9]{3}"),
        ({"grammar": 'start: "(" /[a-z]{3}/ ")"'}, r"\([a-z]{3}\)"),
        ({"grammar": 'root ::= ("yes" | "no") [0-9] [0-9]'}, "(yes|no)[0-9]{2}"),
    ],
)
def test_text_matches(complete, options, pattern):
    texts = [result.text for result in complete(**options)]
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert len(set(texts)) > 1


def test_greedy_output_that_already_matches_is_unchanged(smollm2, tokenizer, tmp_path):
    source = rj.convert(smollm2, tmp_path / "m.gguf", weights="Q8_0")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    done = rj.complete(rj.load(source), rj.load_tokenizer(source), chat, regex=r"[A-Za-z ]+\.")
    assert done.text == "The capital of France is Paris."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "("}, "regex cannot be followed"),
        ({"json_schema": "{"}, "json_schema is not valid"),
        ({"json_schema": {"type": "thing"}}, "thing"),
        ({"json_schema": {"name": "answer", "schema": SCHEMA}}, "would allow any JSON"),
        ({"grammar": 'answer: "yes"'}, "needs a rule `start`"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": re.compile("a")}, "must be text"),
        ({"regex": "a", "eos": ()}, "needs an end token"),
        ({"regex": "a", "grammar": "b"}, "only one of"),
        ({"regex": "a", "draft": "lookup"}, "only one of"),
    ],
)
def test_mistakes_are_refused(complete, options, message):
    with pytest.raises(rj.InputError, match=message):
        complete(**options)


def test_without_llguidance_the_extra_is_named(complete, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(rj.UnsupportedError, match="`grammar` extra"):
        complete(regex="a")
