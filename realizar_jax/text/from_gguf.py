"""A tokenizer and its end tokens from the metadata of a GGUF file, under llama.cpp's conventions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.text.decoding import SPACE_MARK, sentencepiece_decoder
from realizar_jax.text.split_rules import SPLIT_RULES
from realizar_jax.text.tokenizer import Tokenizer

Metadata = Mapping[str, Any]

_PREFIX = "tokenizer.ggml."
_TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Many files declare only the end of a document, and not the end of a chat turn.
_END_SPELLINGS = frozenset(
    {"<eos>", "<end_of_turn>", "<EOT>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>"}
    | {"<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>"}  # noqa: RUF001
    | {"<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"}
)


def tokenizer_from_gguf(metadata: Metadata) -> Tokenizer:
    """Byte-level BPE or SentencePiece, with the file's chat template."""
    kind = _read(metadata, "model", str)
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(f"tokenizer model {kind!r} is not supported; 'gpt2' and 'llama' are")
    tokens = _strings(metadata, "tokens")
    types = _token_types(metadata, tokens)
    # Unused entries pad the vocabulary to the embedding's size. Left out, they decode to nothing.
    vocab = {token: index for index, token in enumerate(tokens) if types[index] != _UNUSED}
    if len(vocab) != len(tokens) - types.count(_UNUSED):
        raise FileError(f"{_PREFIX}tokens holds the same token twice")

    if kind == "gpt2":
        backend, add_bos = _byte_level(metadata, vocab)
    else:
        backend, add_bos = _sentencepiece(metadata, vocab, types), True
    backend.add_tokens(
        [
            tokenizers.AddedToken(token, special=token_type != _USER_DEFINED, normalized=False)
            for token, token_type in zip(tokens, types, strict=True)
            if token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    backend.post_processor = _framing(metadata, add_bos)

    templates = {name: metadata[key] for name, key in _TEMPLATE_KEYS.items() if key in metadata}
    if not all(isinstance(source, str) for source in templates.values()):
        raise FileError("tokenizer.chat_template is not a string")
    ids = {name: _token_id(metadata, role) for name, role in _ROLES.items()}
    special_tokens = {name: tokens[index] for name, index in ids.items() if index is not None}
    return Tokenizer(backend, special_tokens=special_tokens, chat_templates=templates, vocab_size=len(tokens))


def end_tokens(metadata: Metadata) -> tuple[int, ...]:
    """The ids that end generation: those the file declares, and those known by their spelling."""
    declared = {index for role in _END_ROLES if (index := _token_id(metadata, role)) is not None}
    tokens = _strings(metadata, "tokens", default=[])
    types = _token_types(metadata, tokens)
    # Qwen has an ordinary `</s>`, the HTML tag, which ends nothing.
    spellings = _END_SPELLINGS | {"</s>"}
    spelled = {index for index, token in enumerate(tokens) if types[index] == _CONTROL and token in spellings}
    return tuple(sorted(declared | spelled))


def _byte_level(metadata: Metadata, vocab: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """The backend, and whether its split rule adds BOS by default."""
    name = _read(metadata, "pre", str, default="default")
    if name not in SPLIT_RULES:
        raise UnsupportedError(f"tokenizer split rule {name!r} is not supported; these are: {', '.join(SPLIT_RULES)}")
    rule = SPLIT_RULES[name]
    merges = []
    for merge in _strings(metadata, "merges"):
        left, _, right = merge.partition(" ")
        if left not in vocab or right not in vocab or left + right not in vocab:
            raise FileError(f"{_PREFIX}merges holds {merge!r}, which does not join two tokens into a third")
        merges.append((left, right))
    backend = tokenizers.Tokenizer(BPE(vocab, merges, ignore_merges=rule.whole_words))
    if _read(metadata, "normalizer.nfc", bool, default=False):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, rule.add_bos


def _sentencepiece(metadata: Metadata, vocab: dict[str, int], types: list[int]) -> tokenizers.Tokenizer:
    # Joining the pair with the best score is BPE whose merges are all the ways to cut each token, best token first.
    scores = _numbers(metadata, "scores", len(types))
    ranked = sorted((token for token in vocab if types[vocab[token]] == _NORMAL), key=lambda t: -scores[vocab[t]])
    lengths = sorted({len(token) for token in vocab}, reverse=True)
    merges = [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in lengths
        if 0 < cut < len(token) and token[:cut] in vocab and token[cut:] in vocab
    ]
    unknown = next((token for token, index in vocab.items() if types[index] == _UNKNOWN), None)
    backend = tokenizers.Tokenizer(BPE(vocab, merges, byte_fallback=True, unk_token=unknown))
    prefix = _read(metadata, "add_space_prefix", bool, default=True)
    marks = normalizers.Replace(" ", SPACE_MARK)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE_MARK), marks]) if prefix else marks
    backend.decoder = sentencepiece_decoder(prefix)
    return backend


def _framing(metadata: Metadata, add_bos: bool) -> processors.TemplateProcessing:
    """Puts BOS and EOS round a text, as far as the file asks."""
    ids = {}
    for role, default in (("bos", add_bos), ("eos", False)):
        if _read(metadata, f"add_{role}_token", bool, default=default):
            ids[role] = _token_id(metadata, role)
            if ids[role] is None:
                raise FileError(f"the tokenizer adds {role.upper()}, but {_PREFIX}{role}_token_id is missing")
    layout = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ids]
    return processors.TemplateProcessing(single=layout, special_tokens=list(ids.items()))


def _token_types(metadata: Metadata, tokens: list[str]) -> list[int]:
    declared = _PREFIX + "token_type" in metadata
    types = _numbers(metadata, "token_type", len(tokens)) if declared else [_NORMAL] * len(tokens)
    # Older converters left the end of a turn as a normal token, which no template could then write.
    return [
        _CONTROL if token in _END_SPELLINGS else token_type if token else _UNUSED
        for token, token_type in zip(tokens, types, strict=True)
    ]


def _token_id(metadata: Metadata, role: str) -> int | None:
    if f"{_PREFIX}{role}_token_id" not in metadata:
        index = _SENTENCEPIECE_IDS.get(role) if _read(metadata, "model", str, default="") == "llama" else None
    else:
        index = _read(metadata, f"{role}_token_id", int)
    tokens = _read(metadata, "tokens", list, default=[])
    if index is not None and tokens and not 0 <= index < len(tokens):
        # Old files write "none" as -1, in an unsigned field.
        if index in (-1, 2**32 - 1):
            return None
        raise FileError(f"{_PREFIX}{role}_token_id is {index}, outside the vocabulary of {len(tokens)}")
    return index


def _read(metadata: Metadata, key: str, expected: type, default: Any = None) -> Any:
    value = metadata.get(_PREFIX + key, default)
    if value is None:
        raise FileError(f"the GGUF file has no {_PREFIX}{key}, which its tokenizer needs")
    if not isinstance(value, expected):
        raise FileError(f"{_PREFIX}{key} is of type {type(value).__name__}, not {expected.__name__}")
    return value


def _strings(metadata: Metadata, key: str, default: list[str] | None = None) -> list[str]:
    values = _read(metadata, key, list, default)
    if values and not isinstance(values[0], str):
        raise FileError(f"{_PREFIX}{key} is not a list of strings")
    return values


def _numbers(metadata: Metadata, key: str, count: int) -> list[Any]:
    values = _read(metadata, key, np.ndarray)
    if values.shape != (count,):
        raise FileError(f"{_PREFIX}{key} has {values.size} entries for {count} tokens")
    return values.tolist()
