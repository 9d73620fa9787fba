"""The names and numbers under which GGUF keeps a tokenizer."""

from collections.abc import Mapping
from typing import Any

type Metadata = Mapping[str, Any]

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6
NO_TOKEN = 2**32 - 1
ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
    "sep_token": "seperator",  # So spelled in the format.
    "cls_token": "cls",
    "mask_token": "mask",
}
"""The special tokens' names in transformers, and in GGUF."""
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
"""What holds when the file does not say."""

MODEL_NAME = "general.name"
TOKEN_FLAGS = ("lstrip", "rstrip", "single_word")
"""How an added token meets its neighbours. Keys of our own, which llama.cpp ignores, list the ids that have each."""
PHI3_KEEPS_SPACE = frozenset({"<unk>", "<s>", "<|endoftext|>"})
"""Phi-3's other special tokens swallow the whitespace after them. Only the model's name says so."""


def padding_token(index: int) -> str:
    """What stands for an embedding row that has no token."""
    return f"[PAD{index}]"
