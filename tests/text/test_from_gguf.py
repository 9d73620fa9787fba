import numpy as np
import pytest
from transformers import AutoTokenizer

from benchmarks import llamacpp
from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.gguf import read_gguf
from realizar_jax.text.from_folder import tokenizer_from_folder
from realizar_jax.text.from_gguf import end_tokens, tokenizer_from_gguf
from realizar_jax.text.to_gguf import gguf_metadata
from tests.text.samples import SPECIALS, generated, llama_cpp_ids

TOKENS = {
    "<unk>": 2,
    "<s>": 3,
    "</s>": 3,
    "a": 1,
    "b": 1,
    "ab": 1,
    "ba": 1,
    "▁": 1,
    "<t>": 4,
    "<|im_end|>": 1,
    "[PAD]": 5,
}


def metadata(**changes):
    """A tiny vocabulary that reads as either kind. A change to None removes the key."""
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": list(TOKENS),
        "token_type": np.array(list(TOKENS.values())),
        "scores": -np.arange(len(TOKENS), dtype=np.float32),
        "merges": ["a b"],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items() if value is not None}


def pieces(text, changes, **options):
    tokenizer = tokenizer_from_gguf(metadata(**changes))
    return " ".join(tokenizer.pieces(tokenizer.encode(text, **options)))


def check_llama_cpp_cases(folder, name):
    path = folder / f"ggml-vocab-{name}.gguf"
    # The expected ids are llama.cpp's, which composes no accents.
    tokenizer = tokenizer_from_gguf(read_gguf(path).metadata | {"tokenizer.ggml.normalizer.nfc": False})
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) >= 46
    assert [tokenizer.encode(text, add_special=False, parse_special=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize(
    "name", ["llama-spm", "gpt-2", "starcoder", "refact", "falcon", "deepseek-coder", "deepseek-llm"]
)
def test_published_cases(shared_data, name):
    check_llama_cpp_cases(shared_data / "vocab", name)


@pytest.mark.llamacpp
@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "mpt", "phi-3", "command-r"])
def test_cases_whose_vocabulary_comes_with_llama_cpp(name):
    check_llama_cpp_cases(llamacpp.source() / "models", name)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "ab"),
        ({"add_bos_token": True}, "<s> ab"),
        ({"add_eos_token": True}, "ab </s>"),
        ({"pre": "llama-bpe"}, "<s> ab"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "ab"),
        ({"pre": "qwen2", "bos_token_id": 2**32 - 1}, "ab"),
        ({"model": "llama"}, "<s> ▁ ab"),
        ({"model": "llama", "bos_token_id": None, "add_space_prefix": False}, "<s> ab"),
    ],
    ids=str,
)
def test_what_is_added_round_a_text(changes, expected):
    assert pieces("ab", changes) == expected


def test_only_some_rules_take_a_word_whole():
    assert pieces("ba", {"pre": "llama-bpe"}, add_special=False) == "ba"
    assert pieces("ba", {"pre": "qwen2"}) == "b a"


def test_sentencepiece_merges_by_score_and_restarts_after_a_special_token():
    assert pieces("aba</s>a", {"model": "llama"}) == "<s> ▁ ab a </s> ▁ a"
    assert pieces("aba", {"model": "llama", "scores": np.arange(len(TOKENS))}) == "<s> ▁ a ba"


@pytest.mark.parametrize(("family", "rule"), [("qwen2", "qwen2"), ("qwen3.5", "qwen35")])
def test_qwen_composes_accents_as_in_transformers(save_family, byte_level_vocabulary, family, rule):
    vocab, merges = byte_level_vocabulary
    keys = metadata(pre=rule, tokens=sorted(vocab, key=vocab.get), merges=merges, token_type=None)
    text = "the\u0301" + generated(500)
    assert tokenizer_from_gguf(keys).encode(text) == AutoTokenizer.from_pretrained(save_family(family)).encode(text)


def test_the_name_phi_3_drops_whitespace_after_most_special_tokens():
    tokenizer = tokenizer_from_gguf(metadata(model="llama") | {"general.name": "Phi-3 Mini"})
    assert tokenizer.pieces(tokenizer.encode("<s> a</s>\n b")) == ["<s>", "▁", "▁", "a", "</s>", "▁", "b"]


@pytest.mark.llamacpp
def test_gemma_as_llama_cpp_converts_it(save_family, tmp_path):
    """Its converter spells the user-defined runs of spaces with real spaces."""
    original = tokenizer_from_folder(save_family("gemma"))
    keys = gguf_metadata(original, original.vocab_size)
    keys["tokenizer.ggml.tokens"] = ["  " if token == "▁▁" else token for token in keys["tokenizer.ggml.tokens"]]
    tokenizer, text = tokenizer_from_gguf(keys), generated(2000, extra=SPECIALS)
    assert tokenizer.encode(text) == llama_cpp_ids(tmp_path, keys, text)
    assert tokenizer.decode(tokenizer.encode(text, add_special=False)) == text


def test_user_defined_tokens_always_match_and_control_tokens_on_request():
    assert pieces("a<t></s><|im_end|>", {}) == "a <t> </s> <|im_end|>"
    assert pieces("a<t></s><|im_end|>", {}, parse_special=False) == "a <t>"


def test_padding_decodes_to_nothing_and_only_control_tokens_are_skipped():
    tokenizer = tokenizer_from_gguf(metadata())
    assert tokenizer.decode([1, 3, 8, 10]) == "<s>a<t>"
    assert tokenizer.decode([1, 3, 8, 10], skip_special=True) == "a<t>"


def test_the_template_sees_the_special_tokens():
    template = {"tokenizer.chat_template": "{{ bos_token + messages[0].content + eos_token }}"}
    tokenizer = tokenizer_from_gguf(metadata(add_bos_token=True) | template)
    assert tokenizer.encode_chat([{"role": "user", "content": "ab"}]) == [1, 5, 2]


def test_end_tokens_are_the_declared_and_the_well_known():
    assert end_tokens(metadata(eos_token_id=None, eot_token_id=8)) == (2, 8, 9)
    assert end_tokens(metadata(eos_token_id=0, token_type=None)) == (0, 9), "an ordinary </s> is HTML"
    assert end_tokens({}) == ()


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"pre": "novel"}, UnsupportedError, "'novel'"),
        ({"model": "bert"}, UnsupportedError, "'bert'"),
        ({"model": None}, FileError, "tokenizer.ggml.model"),
        ({"merges": None}, FileError, "merges"),
        ({"merges": ["a c"]}, FileError, "merges"),
        ({"merges": ["ab"]}, FileError, "merges"),
        ({"merges": ["<|im_end|> <|im_end|>"]}, FileError, "merges"),
        ({"tokens": np.arange(3)}, FileError, "tokens"),
        ({"tokens": ["a"] * len(TOKENS)}, FileError, "twice"),
        ({"token_type": np.ones(2, int)}, FileError, "2 entries"),
        ({"model": "llama", "scores": None}, FileError, "scores"),
        ({"eos_token_id": 99}, FileError, "99"),
        ({"add_bos_token": True, "bos_token_id": None}, FileError, "bos_token_id"),
    ],
    ids=str,
)
def test_bad_metadata_is_refused_by_name(changes, error, cause):
    with pytest.raises(error, match=cause):
        tokenizer_from_gguf(metadata(**changes))
