"""A tokenizer as GGUF metadata. What the format cannot say is refused."""

import json
import reprlib
from typing import Any

import numpy as np
import tokenizers

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.text import backends
from realizar_jax.text.backends import SPACE_MARK
from realizar_jax.text.decoding import BYTE_TOKEN
from realizar_jax.text.gguf_keys import (
    BYTE,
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
    padding_token,
)
from realizar_jax.text.split_rules import DIGIT, GPT2_WORDS, SPLIT_RULES
from realizar_jax.text.tokenizer import Tokenizer

type Json = dict[str, Any]

_PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}
_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_SPLIT_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def gguf_metadata(tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """The `tokenizer.*` keys for a model with `vocab_size` embedding rows.

    For Phi-3's tokenizer they include `general.name`, which alone carries its rule for whitespace.
    """
    return _resized(dict(tokenizer.gguf_keys) or _describe(tokenizer), vocab_size)


def _resized(metadata: Json, size: int) -> Json:
    tokens = metadata[PREFIX + "tokens"]
    if len(tokens) == size:
        return metadata
    types = metadata.get(PREFIX + "token_type", np.full(len(tokens), NORMAL, np.int32))
    # Gemma 3 has a token for images that its text models have no row for.
    named = [
        index for key, index in metadata.items() if key.endswith("_token_id") and index in range(size, len(tokens))
    ]
    if named or np.isin(types[size:], (NORMAL, BYTE)).any():
        raise InputError(f"the tokenizer has {len(tokens)} tokens, too many for a model with {size} embedding rows")
    spare = range(len(tokens), size)
    resized: Json = {"tokens": [*tokens[:size], *map(padding_token, spare)]}
    resized["token_type"] = np.append(types[:size], np.full(len(spare), UNUSED, types.dtype))
    if (scores := metadata.get(PREFIX + "scores")) is not None:
        resized["scores"] = np.append(scores[:size], np.zeros(len(spare), scores.dtype))
    return metadata | {PREFIX + key: value for key, value in resized.items()}


def _describe(tokenizer: Tokenizer) -> Json:
    spec = json.loads(tokenizer.to_json())
    model = spec["model"]
    if model["type"] != "BPE":
        raise _inexpressible(f"{model['type']} model")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[setting]:
            raise _inexpressible(setting)
    normalizers, splitters = _steps(spec["normalizer"], "normalizers"), _steps(spec["pre_tokenizer"], "pretokenizers")
    byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    tokens, types = _vocabulary(spec, byte_level)
    if byte_level:
        keys = _byte_level(model, normalizers, splitters)
    else:
        keys = _sentencepiece(model, tokens, types) | _leading_space(normalizers, splitters)
        keys |= {f"{role}_token_id": NO_TOKEN for role in SENTENCEPIECE_IDS}
    keys |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    keys |= {f"{ROLES[name]}_token_id": tokens.index(token) for name, token in tokenizer.special_tokens.items()}
    keys |= _framing(tokenizer, keys)
    return {PREFIX + key: value for key, value in keys.items()} | _templates(tokenizer) | _whitespace_rule(spec)


def _steps(stage: Json | None, parts: str) -> list[Json]:
    """A normalizer or pre-tokenizer as a flat list."""
    if stage is None:
        return []
    return [step for part in stage[parts] for step in _steps(part, parts)] if parts in stage else [stage]


def _vocabulary(spec: Json, byte_level: bool) -> tuple[list[str], list[int]]:
    entries = {
        index: (token, BYTE if not byte_level and BYTE_TOKEN.fullmatch(token) else NORMAL)
        for token, index in spec["model"]["vocab"].items()
    }
    for added in spec["added_tokens"]:
        index, token = added["id"], added["content"]
        if index in entries and entries[index][0] != token:
            raise _inexpressible(f"two tokens with the id {index}")
        special = UNKNOWN if token == spec["model"]["unk_token"] else CONTROL
        entries[index] = token, special if added["special"] else USER_DEFINED
    rows = [entries.get(index) or (padding_token(index), UNUSED) for index in range(max(entries, default=0) + 1)]
    return [token for token, _ in rows], [token_type for _, token_type in rows]


def _byte_level(model: Json, normalizers: list[Json], splitters: list[Json]) -> Json:
    if normalizers not in ([], [{"type": "NFC"}]):
        raise _inexpressible("normalizer", normalizers)
    *splits, last = splitters
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        raise _inexpressible("pre-tokenizer step", last)
    patterns = (*map(_pattern, splits), *([GPT2_WORDS] if last["use_regex"] else []))
    for name, rule in SPLIT_RULES.items():
        if (rule.patterns, rule.whole_words) == (patterns, model["ignore_merges"]):
            merges = [" ".join(merge) for merge in model["merges"]]
            return {"model": "gpt2", "pre": name, "merges": merges, "normalizer.nfc": bool(normalizers)}
    raise _inexpressible(f"split rule (ignore_merges is {model['ignore_merges']})", patterns)


def _pattern(step: Json) -> str:
    if step["type"] == "Digits":
        return DIGIT if step["individual_digits"] else DIGIT + "+"
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        # The known rules that end like this match every character, so keeping only the matches loses none.
        keeps_all = (step["behavior"], step["invert"]) == ("Removed", True) and pattern.endswith(r"|\s+")
        if step["behavior"] == "Isolated" or keeps_all:
            return pattern
    raise _inexpressible("pre-tokenizer step", step)


def _sentencepiece(model: Json, tokens: list[str], types: list[int]) -> Json:
    if not model["byte_fallback"] or model["ignore_merges"]:
        raise _inexpressible("BPE, which is neither byte-level nor SentencePiece with byte fallback")
    # SentencePiece joins any two tokens that spell a third. A list that lacks such a merge must not need it.
    merges = list(map(tuple, model["merges"]))
    normal = [token for token, token_type in zip(tokens, types, strict=True) if token_type == NORMAL]
    if unlisted := set(backends.cuts(model["vocab"], normal)) - set(merges):
        listed = tokenizers.models.BPE(model["vocab"], merges)
        for token in sorted(map("".join, unlisted)):
            if [piece.value for piece in listed.tokenize(token)] != [token]:
                raise _inexpressible("merges, which never make the token", token)
    return {"model": "llama", "pre": "default", "scores": np.array(backends.scores_from_merges(tokens, merges), "f4")}


def _leading_space(normalizers: list[Json], splitters: list[Json]) -> Json:
    # Gemma's splits at spaces once none are left.
    if normalizers in ([_PREPEND, _MARK], [_MARK]) and splitters in ([], [_SPLIT_AT_SPACES]):
        return {"add_space_prefix": _PREPEND in normalizers}
    for scheme in backends.PREPEND_SCHEMES:
        metaspace = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}
        if (normalizers, splitters) == ([], [metaspace]):
            return {"add_space_prefix": scheme != "never", "metaspace.prepend_scheme": scheme}
    raise _inexpressible("handling of spaces", [*normalizers, *splitters])


def _framing(tokenizer: Tokenizer, keys: Json) -> Json:
    """What the tokenizer puts round a text, found by trying it."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special=False)
    for bos, eos in ((0, 0), (1, 0), (0, 1), (1, 1)):
        added = {"bos": framed[:bos], "eos": framed[bos + len(bare) :][:eos]}
        ids = {f"{role}_token_id": index for role, found in added.items() for index in found}
        as_named = all(keys.get(key, NO_TOKEN) in (index, NO_TOKEN) for key, index in ids.items())
        if as_named and framed == [*added["bos"], *bare, *added["eos"]]:
            return ids | {"add_bos_token": bool(bos), "add_eos_token": bool(eos)}
    raise _inexpressible("post-processor, which adds more than BOS and EOS", tokenizer.pieces(tokenizer.encode("")))


def _templates(tokenizer: Tokenizer) -> Json:
    named = dict(tokenizer.chat_templates)
    keys: Json = {TEMPLATE: named.pop("default")} if "default" in named else {}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"{TEMPLATE}.{name}": source for name, source in named.items()}


def _whitespace_rule(spec: Json) -> Json:
    added = {token["content"]: token for token in spec["added_tokens"]}
    stripping = {content for content, token in added.items() if token["rstrip"]}
    phi3 = added.keys() >= PHI3_KEEPS_SPACE | {"</s>"} and stripping == added.keys() - PHI3_KEEPS_SPACE
    keys: Json = {MODEL_NAME: "Phi-3"} if phi3 else {}
    for flag in TOKEN_FLAGS:
        flagged = sorted(token["id"] for token in added.values() if token[flag])
        if flagged and not (phi3 and flag == "rstrip"):
            keys[f"{PREFIX}{flag}_tokens"] = np.array(flagged, np.int32)
    return keys


def _inexpressible(part: str, detail: object = None) -> UnsupportedError:
    brief = reprlib.Repr()
    brief.maxstring = 200
    shown = "" if detail is None else " " + brief.repr(detail)
    return UnsupportedError(f"GGUF and APR cannot hold this tokenizer's {part}{shown}; save as SafeTensors instead")
