"""Generated text, small vocabularies trained on it, and llama.cpp as a reference."""

import io
import json
import random

import sentencepiece
import tokenizers

from benchmarks import llamacpp
from benchmarks.process import run
from realizar_jax.formats.gguf import write_gguf

WORDS = [
    "the",
    "The",
    "THE",
    "camelCase",
    "HTMLPage",
    "naïve",
    "привет",
    "日本語",
    "한국",
    "😊",
    "ⅷ",
    "²",
    "1",
    "2024",
    "7",
]
MARKS = ["'s", "'LL", "'", ".", "?!", "/", "$", "`", "^~", "_", "。", "\u0301", "\u093f"]
SPACES = [" ", " ", " ", "  ", "     ", "\n", "\r\n", "\t", "\u00a0", "\u3000"]
SPECIALS = ["<|endoftext|>", "<|im_end|>", "<|user|>", "<|end|>", "</s>", "<start_of_turn>", "<end_of_turn>", "[INST]"]

_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
# The model type, the tokenizer class, its settings, and the tokens added after the vocabulary.
FAMILIES = {
    "gpt-2": ("gpt2", "", {}, []),
    "phi-2": ("phi", "CodeGen", {}, ["     ", "\t\t", "<pad>"]),
    "qwen2": ("qwen2", "Qwen2", {"eos_token": "<|im_end|>", "unk_token": None}, ["<|im_start|>", "<|im_end|>"]),
    "qwen3.5": ("qwen3_5", "Qwen2", {"eos_token": "<|im_end|>"}, ["<|im_start|>", "<|im_end|>"]),
    "llama-2": ("llama", "Llama", {"add_bos_token": True, "legacy": False}, []),
    "mistral": ("mistral", "Llama", _LLAMA | {"legacy": True}, ["[INST]"]),
    "phi-3": (
        "phi3",
        "Llama",
        _LLAMA | {"add_bos_token": False, "legacy": False, "eos_token": "<|endoftext|>"},
        ["<|endoftext|>", "<|user|>", "<|end|>"],
    ),
    "gemma": ("gemma2", "Gemma", {"add_bos_token": True, "mask_token": None}, []),
}


def generated(count, seed=0, extra=(), without=()):
    fragments = [fragment for fragment in (*WORDS, *MARKS, *SPACES, *extra) if fragment not in without]
    return "".join(random.Random(seed).choices(fragments, k=count))


TEXTS = ["", " the", *(generated(60, seed, SPECIALS) for seed in range(20))]


def train_byte_level():
    """Trained with no split rule, so that its merges cross every boundary, and any wrong split changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = backend.pre_tokenizer.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([generated(3, seed) for seed in range(5000)], trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [" ".join(merge) for merge in model["merges"]]


def train_sentencepiece(**options):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(generated(20, seed) for seed in range(100)),
        model_writer=model,
        vocab_size=450,
        num_threads=1,
        minloglevel=2,
        **settings | options,
    )
    return model.getvalue()


def save_gguf(path, metadata):
    with path.open("wb") as file:
        write_gguf(file, {"general.architecture": "llama"} | metadata, [])
    return path


def llama_cpp_ids(folder, metadata, text):
    (folder / "text").write_bytes(text.encode())
    options = ("--model", save_gguf(folder / "vocab.gguf", metadata), "--binary-file", folder / "text")
    return json.loads(run(llamacpp.tool("llama-tokenize"), *options, "--ids", "--no-escape"))
