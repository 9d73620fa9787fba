"""APR metadata with only the keys that the Rust tools write."""

import json

import pytest
from transformers import AutoTokenizer

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.gguf import read_gguf
from realizar_jax.text.apr import apr_end_tokens, apr_metadata, tokenizer_from_apr
from realizar_jax.text.from_gguf import tokenizer_from_gguf
from tests.text.samples import FAMILIES, TEXTS

BARE = {"tokenizer.model": "gpt2", "tokenizer.vocabulary": ["a", "b", "ab", "<|im_end|>"], "tokenizer.merges": ["a b"]}


@pytest.mark.parametrize("family", ["gpt-2", "qwen2", "qwen3.5", "mistral", "gemma"])
def test_an_import_from_safetensors_is_completed_by_its_architecture(save_family, family):
    reference = AutoTokenizer.from_pretrained(save_family(family))
    merges = json.loads(reference.backend_tokenizer.to_str())["model"]["merges"]
    tokenizer = tokenizer_from_apr(
        {
            "architecture": FAMILIES[family][0],
            "tokenizer.model_type": "BPE",
            "tokenizer.vocabulary": reference.convert_ids_to_tokens(range(len(reference))),
            "tokenizer.merges": [" ".join(merge) for merge in merges],
            "tokenizer.pre_type": None,
            "special_tokens": reference.special_tokens_map,
            "chat_template": "{{ eos_token }}",
        }
    )
    assert list(map(tokenizer.encode, TEXTS)) == reference(TEXTS)["input_ids"]
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [reference.eos_token_id]


def test_the_token_types_of_llama_2_are_recovered(shared_data):
    gguf = read_gguf(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf").metadata
    keys = {
        "tokenizer.vocabulary": gguf["tokenizer.ggml.tokens"],
        "tokenizer.scores": gguf["tokenizer.ggml.scores"].tolist(),
    }
    types = tokenizer_from_apr(keys | {"tokenizer.model": "llama"}).gguf_keys["tokenizer.ggml.token_type"]
    assert types[1:].tolist() == gguf["tokenizer.ggml.token_type"][1:].tolist()


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"architecture": "llama"}, UnsupportedError, "pre_type.*'llama'"),
        ({"tokenizer.merges": None}, UnsupportedError, "tokenizer.merges"),
        ({"tokenizer.model": "llama", "tokenizer.merges": None}, UnsupportedError, "tokenizer.scores"),
        ({"tokenizer.model": "Unigram"}, UnsupportedError, "Unigram"),
        ({"tokenizer.vocabulary": None}, FileError, "has no tokenizer"),
        ({"tokenizer.vocabulary": ["a", 1]}, FileError, "tokenizer.vocabulary"),
    ],
    ids=str,
)
def test_what_is_missing_is_named(changes, error, cause):
    with pytest.raises(error, match=cause):
        tokenizer_from_apr(BARE | {"architecture": "qwen2"} | changes)


def test_an_old_gguf_with_no_split_rule_keeps_none():
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": ["a", "b", "ab"], "tokenizer.ggml.merges": ["a b"]}
    assert tokenizer_from_apr(apr_metadata(tokenizer_from_gguf(keys), 3) | {"architecture": "qwen2"}).gguf_keys == keys


def test_end_tokens_need_no_split_rule():
    assert apr_end_tokens(BARE | {"tokenizer.eos_token_id": 1}) == (1, 3)
    assert apr_end_tokens({"tokenizer.eos_token_id": None}) == ()
