"""A tokenizer from the files of a Hugging Face checkpoint."""

from pathlib import Path
from typing import Any

import tokenizers

from realizar_jax.errors import FileError
from realizar_jax.formats.json_file import read_json
from realizar_jax.text.decoding import SPACE_MARK, sentencepiece_decoder
from realizar_jax.text.tokenizer import Tokenizer

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "config.json",
)
"""All that `tokenizer_from_folder` may read."""
_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_from_folder(folder: Path) -> Tokenizer:
    """Read tokenizer.json, with the special tokens and chat template that the files beside it give."""
    backend = _read_backend(folder / "tokenizer.json")
    config = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _optional_json(folder / "special_tokens_map.json")
    try:
        special_tokens = {name: _spelling(config[name]) for name in _SPECIAL_NAMES if config.get(name)}
        _add_configured_tokens(backend, config, list(special_tokens.values()))
        _apply_llama_prefix(backend, config)
        templates = _chat_templates(folder, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FileError(f"{folder / 'tokenizer_config.json'} has a malformed entry: {error!r}") from error
    rows = _optional_json(folder / "config.json").get("vocab_size", 0)
    if not isinstance(rows, int):
        raise FileError(f"vocab_size in {folder / 'config.json'} is not an integer")
    return Tokenizer(backend, special_tokens=special_tokens, chat_templates=templates, vocab_size=rows)


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    source = _read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(source)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # `tokenizers` raises a bare Exception, or panics, which is not even that.
        raise FileError(f"{path} is not a tokenizer: {str(error)!r}") from error


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], named: list[str]) -> None:
    """Add the tokens that the config lists and tokenizer.json lacks."""
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens(
        [
            tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})
            for _, entry in listed
        ]
    )
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    extra = extra.values() if isinstance(extra, dict) else extra
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in [*named, *map(_spelling, extra)] if token not in known])


def _apply_llama_prefix(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """For Llama's SentencePiece, transformers takes the rule for the leading space from the config."""
    llama_class = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if llama_class and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if config.get("add_prefix_space") is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
        backend.decoder = sentencepiece_decoder(space_prefix=scheme != "never")


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    if templates := {name: _read_text(folder / file) for name, file in files.items() if (folder / file).exists()}:
        return templates
    entry = config.get("chat_template") or []
    return {"default": entry} if isinstance(entry, str) else {item["name"]: item["template"] for item in entry}


def _spelling(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text") from error
