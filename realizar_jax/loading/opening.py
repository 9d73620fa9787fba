"""From a source to its checkpoint, in whichever format it is."""

from realizar_jax.errors import FileError, InputError
from realizar_jax.loading.checkpoint import Checkpoint
from realizar_jax.loading.from_apr import apr_checkpoint
from realizar_jax.loading.from_gguf import gguf_checkpoint
from realizar_jax.loading.from_safetensors import safetensors_checkpoint
from realizar_jax.loading.settings import Overrides, checked_overrides
from realizar_jax.loading.source import Source
from realizar_jax.text.apr import tokenizer_from_apr
from realizar_jax.text.from_folder import tokenizer_files, tokenizer_from_folder
from realizar_jax.text.from_gguf import tokenizer_from_gguf
from realizar_jax.text.tokenizer import Tokenizer

_VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.vocabulary")


def open_checkpoint(source: Source, overrides: Overrides = None) -> Checkpoint:
    overrides = checked_overrides(overrides)
    if source.format == "safetensors":
        checkpoint = safetensors_checkpoint(source, overrides)
    else:
        checkpoint = (gguf_checkpoint if source.format == "gguf" else apr_checkpoint)(source.contents(), overrides)
    if overrides.get("tie_word_embeddings") and not checkpoint.config.tied_embeddings:
        raise InputError(f"tie_word_embeddings has no effect, since {source.label} has an output head of its own")
    return checkpoint


def open_tokenizer(source: Source) -> Tokenizer:
    if source.format in ("gguf", "apr"):
        metadata = source.contents().metadata
        if metadata.keys().isdisjoint(_VOCABULARY_KEYS):
            raise FileError(f"{source.label} has no tokenizer")
        return (tokenizer_from_gguf if source.format == "gguf" else tokenizer_from_apr)(metadata)
    if not has_tokenizer(source):
        raise FileError(f"{source.label} has no tokenizer: no tokenizer.json, tokenizer.model or vocab.json")
    return tokenizer_from_folder(source.fetch(tokenizer_files(source.names)))


def has_tokenizer(source: Source) -> bool:
    if source.format in ("gguf", "apr"):
        return not source.contents().metadata.keys().isdisjoint(_VOCABULARY_KEYS)
    return any(name in source.names for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
