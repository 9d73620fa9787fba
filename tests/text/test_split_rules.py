import numpy as np
import pytest

from realizar_jax.formats.gguf import read_gguf
from realizar_jax.text.from_gguf import tokenizer_from_gguf
from realizar_jax.text.split_rules import SPLIT_RULES
from tests.text.samples import generated, llama_cpp_ids

pytestmark = pytest.mark.llamacpp
DEEPSEEK = ("deepseek-coder", "deepseek-llm")


def check(folder, metadata, name):
    # llama.cpp composes no accents, and misses the ideographic space in DeepSeek's ranges of characters.
    metadata = metadata | {"tokenizer.ggml.pre": name, "tokenizer.ggml.normalizer.nfc": False}
    text = generated(4000, seed=1, extra=["\n\n", "   \n"], without=["\u3000"] if name in DEEPSEEK else []) + "  "
    assert tokenizer_from_gguf(metadata).encode(text) == llama_cpp_ids(folder, metadata, text)


@pytest.mark.parametrize("name", SPLIT_RULES)
def test_every_rule_splits_as_in_llama_cpp(byte_level_vocabulary, tmp_path, name):
    vocab, merges = byte_level_vocabulary
    # Without the last merges, their tokens come only from the rules that take words whole.
    keys = {"model": "gpt2", "tokens": [*sorted(vocab, key=vocab.get), "<s>"], "merges": merges[:-200]}
    keys |= {"token_type": np.array([1] * len(vocab) + [3], np.int32), "bos_token_id": len(vocab)}
    check(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, name)


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"])
def test_a_published_vocabulary_under_another_rule(shared_data, tmp_path, name):
    metadata = read_gguf(shared_data / "vocab" / "ggml-vocab-falcon.gguf").metadata
    check(tmp_path, {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}, name)
