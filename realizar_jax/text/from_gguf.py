"""A tokenizer and its end tokens from the metadata of a GGUF file, under llama.cpp's conventions."""

import re
from typing import Any

import numpy as np
import tokenizers

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.text import backends
from realizar_jax.text.gguf_keys import (
    CONTROL,
    MODEL_NAME,
    NO_TOKEN,
    NORMAL,
    PHI3_KEEPS_SPACE,
    PREFIX,
    ROLES,
    SENTENCEPIECE_IDS,
    TEMPLATE,
    TOKEN_FLAGS,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Metadata,
    padding_token,
)
from realizar_jax.text.split_rules import SPLIT_RULES
from realizar_jax.text.tokenizer import Tokenizer

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Many files declare only the end of a document, and not the end of a chat turn.
_END_SPELLINGS = frozenset(
    {"<eos>", "<end_of_turn>", "<EOT>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>"}
    | {"<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>"}  # noqa: RUF001
    | {"<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
)


@backends.refusing("the tokenizer's tokens and merges do not fit together")
def tokenizer_from_gguf(metadata: Metadata) -> Tokenizer:
    """Byte-level BPE or SentencePiece, with the file's chat templates."""
    kind = _read(metadata, "model", str)
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(f"tokenizer model {kind!r} is not supported; 'gpt2' and 'llama' are")
    tokens = _strings(metadata, "tokens")
    types = _unusual_types(metadata, tokens)
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    # Unused entries pad the vocabulary to the embedding's size. Left out, they decode to nothing.
    unused = [index for index, token_type in types.items() if token_type == UNUSED]
    for index in unused:
        vocab.pop(tokens[index], None)
    if len(vocab) != len(tokens) - len(unused):
        raise FileError(f"{PREFIX}tokens holds the same token twice")

    if kind == "gpt2":
        backend, add_bos = _byte_level(metadata, vocab)
    else:
        backend, add_bos = _sentencepiece(metadata, vocab, types), True
    phi3 = bool(re.search("phi-?3", str(metadata.get(MODEL_NAME)), re.IGNORECASE))
    flagged = {flag: set(np.ravel(metadata.get(f"{PREFIX}{flag}_tokens", ())).tolist()) for flag in TOKEN_FLAGS}
    flagged["rstrip"] |= {index for index in types if phi3 and tokens[index] not in PHI3_KEEPS_SPACE}
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                tokens[index],
                special=token_type != USER_DEFINED,
                normalized=False,
                **{flag: index in indices for flag, indices in flagged.items()},
            )
            for index, token_type in sorted(types.items())
            if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    ids = {name: _token_id(metadata, role) for name, role in ROLES.items()}
    special_tokens = {name: tokens[index] for name, index in ids.items() if index is not None and index not in unused}
    backends.frame(backend, _framing(metadata, special_tokens, add_bos))
    return Tokenizer(
        backend,
        special_tokens=special_tokens,
        chat_templates=_chat_templates(metadata),
        vocab_size=len(tokens),
        gguf_keys={
            key: value
            for key, value in metadata.items()
            if key.startswith("tokenizer.") or (phi3 and key == MODEL_NAME)
        },
    )


def end_tokens(metadata: Metadata) -> tuple[int, ...]:
    """The ids that end generation: those the file declares, and those known by their spelling."""
    declared = {index for role in _END_ROLES if (index := _token_id(metadata, role)) is not None}
    tokens = _strings(metadata, "tokens", default=[])
    types = _unusual_types(metadata, tokens)
    # Qwen has an ordinary `</s>`, the HTML tag, which ends nothing.
    spellings = _END_SPELLINGS | {"</s>"}
    spelled = {index for index, token_type in types.items() if token_type == CONTROL and tokens[index] in spellings}
    return tuple(sorted(declared | spelled))


def _byte_level(metadata: Metadata, vocab: backends.Vocab) -> tuple[tokenizers.Tokenizer, bool]:
    """The backend, and whether its split rule adds BOS by default."""
    name = _read(metadata, "pre", str, default="default")
    if name not in SPLIT_RULES:
        raise UnsupportedError(f"tokenizer split rule {name!r} is not supported; these are: {', '.join(SPLIT_RULES)}")
    rule = SPLIT_RULES[name]
    nfc = _read(metadata, "normalizer.nfc", bool, default=rule.nfc)
    return backends.byte_level(vocab, _strings(metadata, "merges"), rule, nfc=nfc), rule.add_bos


def _sentencepiece(metadata: Metadata, vocab: backends.Vocab, types: dict[int, int]) -> tokenizers.Tokenizer:
    all_scores = _numbers(metadata, "scores").tolist()
    # Gemma's runs of spaces are user-defined, and spelled with marks that only merging can match.
    scores = {token: all_scores[i] for token, i in vocab.items() if types.get(i, NORMAL) in (NORMAL, USER_DEFINED)}
    unknown = next((token for token, index in vocab.items() if types.get(index) == UNKNOWN), None)
    scheme = metadata.get(PREFIX + "metaspace.prepend_scheme")
    if scheme is not None and scheme not in backends.PREPEND_SCHEMES:
        raise UnsupportedError(f"{PREFIX}metaspace.prepend_scheme {scheme!r} is not supported")
    prefix = _read(metadata, "add_space_prefix", bool, default=True)
    return backends.sentencepiece(vocab, scores, unknown, scheme if prefix else "never")


def _framing(metadata: Metadata, special_tokens: dict[str, str], add_bos: bool) -> dict[str, str]:
    """Which of BOS and EOS the file asks for round a text."""
    added = {}
    for role, default in (("bos", add_bos), ("eos", False)):
        if _read(metadata, f"add_{role}_token", bool, default=default):
            if f"{role}_token" not in special_tokens:
                raise FileError(f"the tokenizer adds {role.upper()}, but {PREFIX}{role}_token_id is missing")
            added[role] = special_tokens[f"{role}_token"]
    return added


def _chat_templates(metadata: Metadata) -> dict[str, str]:
    templates = {}
    for key, source in metadata.items():
        if key == TEMPLATE or key.startswith(TEMPLATE + "."):
            if not isinstance(source, str):
                raise FileError(f"{key} is not a string")
            templates[key[len(TEMPLATE) + 1 :] or "default"] = source
    return templates


def _unusual_types(metadata: Metadata, tokens: list[str]) -> dict[int, int]:
    """The type of each token that is not a normal one, by id."""
    types = {}
    if PREFIX + "token_type" in metadata:
        declared = _numbers(metadata, "token_type")
        for index in np.flatnonzero(declared != NORMAL).tolist():
            types[index] = UNUSED if tokens[index] == padding_token(index) else declared[index].item()
    # Older converters gave padding other types, and left the end of a turn as a normal token.
    retyped = dict.fromkeys(_END_SPELLINGS, CONTROL) | {"": UNUSED}
    return types | {index: retyped[token] for index, token in enumerate(tokens) if token in retyped}


def _token_id(metadata: Metadata, role: str) -> int | None:
    if f"{PREFIX}{role}_token_id" not in metadata:
        index = SENTENCEPIECE_IDS.get(role) if _read(metadata, "model", str, default="") == "llama" else None
    else:
        index = _read(metadata, f"{role}_token_id", int)
    if index in (None, -1, NO_TOKEN):
        return None
    tokens = _read(metadata, "tokens", list, default=[])
    if tokens and not 0 <= index < len(tokens):
        raise FileError(f"{PREFIX}{role}_token_id is {index}, outside the vocabulary of {len(tokens)}")
    return index


def _read(metadata: Metadata, key: str, expected: type, default: Any = None) -> Any:
    value = metadata.get(PREFIX + key, default)
    if value is None:
        raise FileError(f"the file has no {PREFIX}{key}, which its tokenizer needs")
    if not isinstance(value, expected):
        raise FileError(f"{PREFIX}{key} is of type {type(value).__name__}, not {expected.__name__}")
    return value


def _strings(metadata: Metadata, key: str, default: list[str] | None = None) -> list[str]:
    values = _read(metadata, key, list, default)
    if values and not isinstance(values[0], str):
        raise FileError(f"{PREFIX}{key} is not a list of strings")
    return values


def _numbers(metadata: Metadata, key: str) -> np.ndarray:
    """An array with an entry for each token."""
    values, count = _read(metadata, key, np.ndarray), len(_strings(metadata, "tokens", default=[]))
    if values.shape != (count,):
        raise FileError(f"{PREFIX}{key} has {values.size} entries for {count} tokens")
    return values
