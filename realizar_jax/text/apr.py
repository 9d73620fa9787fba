"""A tokenizer in the JSON metadata of an APR file: GGUF's keys, under APR's names where it has them."""

import re
from typing import Any

import numpy as np

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.text import backends
from realizar_jax.text.decoding import BYTE_TOKEN
from realizar_jax.text.from_gguf import end_tokens, tokenizer_from_gguf
from realizar_jax.text.gguf_keys import (
    BYTE,
    CONTROL,
    MODEL_NAME,
    NORMAL,
    PREFIX,
    ROLES,
    TEMPLATE,
    USER_DEFINED,
    Metadata,
)
from realizar_jax.text.to_gguf import gguf_metadata
from realizar_jax.text.tokenizer import Tokenizer

_SAME_NAMES = "model merges scores token_type bos_token_id eos_token_id padding_token_id add_bos_token"
_APR_NAMES = {PREFIX + key: f"tokenizer.{key}" for key in _SAME_NAMES.split()} | {
    PREFIX + "tokens": "tokenizer.vocabulary",
    PREFIX + "pre": "tokenizer.pre_type",
    MODEL_NAME: "tokenizer.model_name",
}
_GGUF_NAMES = {apr: gguf for gguf, apr in _APR_NAMES.items()}
_COMPLETE = "tokenizer.complete"
"""Marks our own files, where a missing key means what it does in GGUF. The Rust tools drop keys that matter."""
_APR_ONLY = (_COMPLETE, "tokenizer.vocab_size", "tokenizer.model_type")

_RULE_OF_ARCHITECTURE = {
    **dict.fromkeys(("gpt2", "phi2"), "gpt-2"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "qwen3next"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
}
_CONTROL_SPELLING = re.compile(r"<[|\uff5c].*[|\uff5c]>|<(/?s|unk|pad|bos|start_of_turn)>")


def apr_metadata(tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """The tokenizer's keys, as JSON values, for a model with `vocab_size` embedding rows."""
    metadata = {
        _APR_NAMES.get(key, key): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in gguf_metadata(tokenizer, vocab_size).items()
    }
    if TEMPLATE in metadata:
        metadata["chat_template"] = metadata[TEMPLATE]
    return metadata | {"tokenizer.vocab_size": vocab_size, _COMPLETE: True}


@backends.refusing("the APR file's tokenizer is damaged")
def tokenizer_from_apr(metadata: Metadata) -> Tokenizer:
    """`metadata` is the file's whole JSON object."""
    keys = _as_gguf(metadata)
    if not keys.get(PREFIX + "tokens"):
        raise FileError("the APR file has no tokenizer: it lacks tokenizer.vocabulary")
    return tokenizer_from_gguf(keys if metadata.get(_COMPLETE) else _restore(metadata, keys))


def apr_end_tokens(metadata: Metadata) -> tuple[int, ...]:
    """The ids that end generation. They are known even where the tokenizer is too incomplete to load."""
    return end_tokens(_as_gguf(metadata))


def _as_gguf(metadata: Metadata) -> dict[str, Any]:
    keys = {
        _GGUF_NAMES.get(key, key): _as_gguf_value(key, value)
        for key, value in metadata.items()
        if key.startswith("tokenizer.") and key not in _APR_ONLY and value is not None
    }
    if metadata.get("chat_template") is not None:
        keys.setdefault(TEMPLATE, metadata["chat_template"])
    return keys


def _as_gguf_value(key: str, value: Any) -> Any:
    if not isinstance(value, list) or (kinds := set(map(type, value))) <= {str}:
        return value
    if not (kinds <= {int, float} and all(abs(number) < (2**31 if kinds == {int} else 3e38) for number in value)):
        raise FileError(f"{key} in the APR file is neither a list of strings nor a list of 32-bit numbers")
    return np.array(value, np.int32 if kinds == {int} else np.float32)


def _restore(metadata: Metadata, keys: dict[str, Any]) -> dict[str, Any]:
    """Add what the Rust tools leave out, as far as the architecture and the vocabulary settle it."""
    tokens = keys[PREFIX + "tokens"]
    vocab = {token: index for index, token in enumerate(tokens)}
    architecture = re.sub(r"[\W_]", "", str(metadata.get("architecture"))).lower()
    kind = keys.get(PREFIX + "model") or metadata.get("tokenizer.model_type") or "BPE"
    if kind == "BPE":  # The name in tokenizer.json covers both kinds.
        kind = "llama" if "<0x0A>" in vocab else "gpt2"
    merges = backends.merge_pairs(vocab, keys.get(PREFIX + "merges", []))
    named = metadata.get("special_tokens") or {}
    known: dict[str, Any] = {
        f"{ROLES[name]}_token_id": vocab[named[name]] for name in ROLES if named.get(name) in vocab
    }

    if kind == "gpt2":
        if not merges:
            raise _lacks("tokenizer.merges", architecture)
        if PREFIX + "pre" not in keys:
            if architecture not in _RULE_OF_ARCHITECTURE:
                raise _lacks("tokenizer.pre_type, the split rule", architecture)
            known["pre"] = _RULE_OF_ARCHITECTURE[architecture]
    elif kind == "llama":
        if PREFIX + "scores" not in keys:
            if not merges:
                raise _lacks("tokenizer.scores", architecture)
            known["scores"] = np.array(backends.scores_from_merges(tokens, merges), np.float32)
        known["add_space_prefix"] = not architecture.startswith("gemma")
        if architecture == "phi3":
            keys.setdefault(MODEL_NAME, "Phi-3")

    keys = {PREFIX + key: value for key, value in known.items()} | keys | {PREFIX + "model": kind}
    if PREFIX + "token_type" not in keys:
        made = set(map("".join, merges or backends.cuts(vocab, tokens)))
        declared = {index for key, index in keys.items() if key.endswith("_token_id")}
        types = [CONTROL if index in declared else _token_type(token, made) for index, token in enumerate(tokens)]
        keys[PREFIX + "token_type"] = np.array(types, np.int32)
    return keys


def _token_type(token: str, made: set[str]) -> int:
    """A token that no merge makes can only have been added, to be matched whole."""
    if len(token) == 1 or token in made:
        return NORMAL
    if BYTE_TOKEN.fullmatch(token):
        return BYTE
    return CONTROL if _CONTROL_SPELLING.fullmatch(token) else USER_DEFINED


def _lacks(key: str, architecture: str) -> UnsupportedError:
    return UnsupportedError(
        f"the APR file lacks {key}, which its architecture {architecture[:40]!r} does not settle; "
        "load the tokenizer from the model's original files"
    )
