"""A tokenizer from the files of a Hugging Face checkpoint."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import tokenizers

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.json_file import read_json
from realizar_jax.text import backends
from realizar_jax.text.gguf_keys import ROLES
from realizar_jax.text.older_files import read_sentencepiece, read_text, read_vocab_and_merges
from realizar_jax.text.split_rules import SPLIT_RULES
from realizar_jax.text.tokenizer import Tokenizer

type Json = dict[str, Any]

MAX_IDS = 1 << 22
_NAMED_TEMPLATES = "additional_chat_templates"
_VOCABULARIES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Each tokenizer class of transformers has special tokens that its files need not name, and some have a split rule.
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_CLASS_TOKENS = {
    "GPT2": _GPT2_TOKENS,
    "CodeGen": _GPT2_TOKENS,
    "Qwen2": _QWEN_TOKENS,
    "Qwen3_5": _QWEN_TOKENS,
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
_CLASS_RULES = {"GPT2": "gpt-2", "CodeGen": "gpt-2", "Qwen2": "qwen2", "Qwen3_5": "qwen35"}
_CLASS_OF_MODEL = {
    **dict.fromkeys(("gpt2", "phi"), "GPT2"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
    **dict.fromkeys(("llama", "mistral", "mixtral", "phi3"), "Llama"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "Gemma"),
}
_NOT_READ_AS_LLAMA = ("mistral", "mixtral", "phi3")
"""Models that name Llama's class, but whose files transformers takes as they are."""


def template_file(name: str) -> str:
    return "chat_template.jinja" if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja"


TOKENIZER_FILES = (*sum(_VOCABULARIES, ()), *_SETTINGS, template_file("default"), template_file("tool_use"))
"""All that `tokenizer_from_folder` may read, but for templates with other names."""


def tokenizer_files(names: Collection[str]) -> list[str]:
    """Which of a repository's files `tokenizer_from_folder` needs."""
    wanted = (*_vocabulary_files(names), *_SETTINGS, template_file("default"))
    return [name for name in names if name in wanted or name == template_file(Path(name).stem)]


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    """Read the vocabulary, with the special tokens and chat templates that the files beside it give."""
    files = _vocabulary_files([name for name in TOKENIZER_FILES if (folder / name).exists()])
    if not files:
        raise FileError(f"{folder} has no tokenizer: no tokenizer.json, tokenizer.model, or vocab.json with merges.txt")
    model, config = _optional_json(folder / "config.json"), _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _optional_json(folder / "special_tokens_map.json")
    with backends.refusing(f"tokenizer_config.json or a file beside it in {folder} has a malformed entry"):
        rows = (model.get("text_config") or {}).get("vocab_size") or model.get("vocab_size") or 0
        if not isinstance(rows, int):
            raise FileError(f"vocab_size in {folder / 'config.json'} is not an integer")
        model_type = model.get("model_type")
        kind = _tokenizer_class(config, model_type)
        listed = _listed_tokens(folder, config)
        backend = _read_vocabulary(folder / files[0], config, kind, model_type, listed)

        usual = _CLASS_TOKENS.get(kind, {})
        config = {name: token for name, token in usual.items() if backend.token_to_id(token) is not None} | config
        special_tokens = {name: _spelling(config[name]) for name in ROLES if config.get(name)}
        _add_tokens(backend, listed, [*special_tokens.values(), *_extra_special_tokens(config)])
        if files[0] != "tokenizer.json":
            adds = {
                "bos": config.get("add_bos_token", files[0] == "tokenizer.model"),
                "eos": config.get("add_eos_token"),
            }
            named = {role: special_tokens.get(f"{role}_token") for role in adds}
            backends.frame(backend, {role: token for role, token in named.items() if token and adds[role]})

        size = max(backend.get_vocab().values(), default=0) + 1
        if size > MAX_IDS:
            raise FileError(f"the tokenizer in {folder} has the id {size - 1:,}, over the limit of {MAX_IDS:,}")
        templates = _chat_templates(folder, config)
        return Tokenizer(backend, special_tokens=special_tokens, chat_templates=templates, vocab_size=max(rows, size))


def _vocabulary_files(names: Collection[str]) -> tuple[str, ...]:
    return next((files for files in _VOCABULARIES if all(name in names for name in files)), ())


def _tokenizer_class(config: Json, model_type: Any) -> str:
    """The name of transformers' class, without its "Tokenizer"."""
    named = (config.get("tokenizer_class") or "").removesuffix("Fast").removesuffix("Tokenizer")
    usual = _CLASS_OF_MODEL.get(model_type, "")
    # Qwen3.5's files name the class of Qwen2, whose split rule is another.
    return usual if not named or (named, usual) == ("Qwen2", "Qwen3_5") else named


def _read_vocabulary(
    path: Path, config: Json, kind: str, model_type: Any, listed: dict[int, tokenizers.AddedToken]
) -> tokenizers.Tokenizer:
    as_llama = kind == "Llama" and model_type not in _NOT_READ_AS_LLAMA
    scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
    if path.name == "tokenizer.json":
        with backends.refusing(f"{path} is not a tokenizer"):
            backend = tokenizers.Tokenizer.from_str(read_text(path))
        if as_llama and getattr(backend.model, "byte_fallback", False):
            backends.mark_spaces(backend, scheme)
        return backend

    added = {index: token.content for index, token in listed.items()}
    if path.name == "tokenizer.model":
        return read_sentencepiece(path, scheme if as_llama else None if config.get("legacy", True) else "first", added)
    if kind not in _CLASS_RULES or config.get("add_prefix_space"):
        cause = "add_prefix_space is not supported" if kind in _CLASS_RULES else "the split rule is unknown"
        raise UnsupportedError(f"{path.parent} has no tokenizer.json, and for tokenizer_class {kind!r} {cause}")
    return read_vocab_and_merges(path.parent, SPLIT_RULES[_CLASS_RULES[kind]], added)


def _listed_tokens(folder: Path, config: Json) -> dict[int, tokenizers.AddedToken]:
    """The added tokens that the config, or the older added_tokens.json, lists by id."""
    entries = config.get("added_tokens_decoder")
    if entries is None and not (folder / "tokenizer.json").exists():
        special = {*(_spelling(config[name]) for name in ROLES if config.get(name)), *_extra_special_tokens(config)}
        entries = {
            index: {"content": token, "special": token in special, "normalized": False}
            for token, index in _optional_json(folder / "added_tokens.json").items()
        }
    return {
        int(index): tokenizers.AddedToken(entry["content"], **{key: entry[key] for key in _TOKEN_FLAGS if key in entry})
        for index, entry in (entries or {}).items()
    }


def _extra_special_tokens(config: Json) -> list[str]:
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    return list(map(_spelling, extra.values() if isinstance(extra, dict) else extra))


def _add_tokens(backend: tokenizers.Tokenizer, listed: dict[int, tokenizers.AddedToken], special: list[str]) -> None:
    backend.add_tokens([listed[index] for index in sorted(listed)])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in special if token not in known])


def _chat_templates(folder: Path, config: Json) -> dict[str, str]:
    names = ["default", *sorted(path.stem for path in folder.glob(template_file("*")))]
    paths = {name: folder / template_file(name) for name in names}
    if templates := {name: read_text(path) for name, path in paths.items() if path.exists()}:
        return templates
    entry = config.get("chat_template") or []
    return {"default": entry} if isinstance(entry, str) else {item["name"]: item["template"] for item in entry}


def _spelling(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]


def _optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}
