"""A GGUF file that llama.cpp runs, and that loads here as the very same model."""

import json
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from realizar_jax.errors import UnsupportedError
from realizar_jax.formats.ggml_types import GGML_IDS
from realizar_jax.formats.gguf import write_gguf
from realizar_jax.formats.tensor import PendingTensor
from realizar_jax.loading import families
from realizar_jax.loading.from_gguf import gguf_config
from realizar_jax.loading.gguf_settings import write_settings
from realizar_jax.loading.own_settings import OWN_KEY, write_own
from realizar_jax.loading.saving.tensors import pending_tensors
from realizar_jax.loading.settings import settings_of
from realizar_jax.loading.weights import Weights
from realizar_jax.model.config import Config
from realizar_jax.text.to_gguf import gguf_metadata
from realizar_jax.text.tokenizer import Tokenizer
from realizar_jax.weights.recipes import file_type

_QUANTIZATION_VERSION = 2


def gguf_tensors(weights: Weights, advance: Callable[[int], None]) -> list[PendingTensor]:
    layout = families.get(weights.config.family).gguf
    return pending_tensors(weights, layout, GGML_IDS, advance, float32_vectors=True)


def gguf_writer(
    weights: Weights, tokenizer: Tokenizer | None, notes: Mapping[str, Any], advance: Callable[[int], None]
) -> Callable[[BinaryIO], None]:
    config, tensors = weights.config, gguf_tensors(weights, advance)
    metadata, divisors = write_settings(config)
    metadata |= {key: value for key, value in notes.items() if key.startswith("general.")}
    metadata["general.file_type"] = file_type({tensor.name: (tensor.type, tensor.shape) for tensor in tensors})
    metadata["general.quantization_version"] = _QUANTIZATION_VERSION
    metadata |= gguf_metadata(tokenizer, config.vocab_size) if tokenizer else {"tokenizer.ggml.model": "none"}

    def read_back() -> Any:
        return gguf_config(metadata, "the new file", config.vocab_size, [tensor.name for tensor in tensors], divisors)

    wanted, as_stored = settings_of(config), read_back()
    found = settings_of(as_stored)
    lost = {key: wanted.get(key) for key in (*wanted, *found) if key not in found or wanted.get(key) != found[key]}
    if lost:
        metadata[OWN_KEY] = json.dumps(write_own(lost))
    if read_back() != config:
        raise UnsupportedError(f"GGUF cannot express this {config.family} config; save it as SafeTensors")
    if unseen := _unseen_by_llamacpp(config, as_stored, has_divisors=bool(divisors)):
        warnings.warn(f"llama.cpp will not run this file as the same model: it misses the {unseen}", stacklevel=1)
    tensors += [
        PendingTensor(name, "F32", values.shape, partial(np.asarray, values)) for name, values in divisors.items()
    ]
    return lambda file: write_gguf(file, metadata, tensors)


def _unseen_by_llamacpp(config: Config, as_stored: Config, *, has_divisors: bool) -> str:
    """The lost fields that change the maths. Divisors say all that their scaling did, in other words."""
    harmless = {"family", "eos_tokens", "layer_kinds", *(("rope_scaling",) if has_divisors else ())}
    return ", ".join(
        name for name, value in vars(config).items() if name not in harmless and value != vars(as_stored)[name]
    )
