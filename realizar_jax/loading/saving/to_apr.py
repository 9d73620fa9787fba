"""An APR v2 file with GGUF's names and row order, as the Rust engine's own converter makes them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, BinaryIO

from realizar_jax.formats.apr import write_apr
from realizar_jax.loading import families
from realizar_jax.loading.checkpoint import name_in
from realizar_jax.loading.from_apr import APR_KEYS
from realizar_jax.loading.own_settings import OWN_KEY, write_own
from realizar_jax.loading.saving.to_gguf import gguf_tensors
from realizar_jax.loading.settings import settings_of
from realizar_jax.loading.weights import Weights
from realizar_jax.text.apr import apr_metadata
from realizar_jax.text.tokenizer import Tokenizer

_NEIGHBOURING_PAIRS, _SPLIT_HALVES = 0, 2


def apr_writer(
    weights: Weights, tokenizer: Tokenizer | None, notes: Mapping[str, Any], advance: Callable[[int], None]
) -> Callable[[BinaryIO], None]:
    config, family = weights.config, families.get(weights.config.family)
    metadata = {keys[0]: getattr(config, name) for name, keys in APR_KEYS.items() if getattr(config, name)}
    metadata.setdefault(APR_KEYS["ffn_width"][0], config.expert_width)
    metadata |= {"architecture": family.architecture, "model_type": family.architecture, "original_format": "gguf"}
    metadata["tied_embeddings"] = config.tied_embeddings
    if config.rope_base:
        metadata["rope_theta"] = config.rope_base
        metadata["rope_type"] = _NEIGHBOURING_PAIRS if family.architecture == "llama" else _SPLIT_HALVES
    metadata[OWN_KEY] = write_own(settings_of(config), notes=dict(notes))
    metadata |= apr_metadata(tokenizer, config.vocab_size) if tokenizer else {}

    tensors = gguf_tensors(weights, advance)
    if config.tied_embeddings:  # The Rust engine wants a head of its own.
        embedding = next(tensor for tensor in tensors if tensor.name == name_in(family.gguf, "embedding"))
        tensors.append(replace(embedding, name=name_in(family.gguf, "head")))
    return lambda file: write_apr(file, metadata, tensors)
