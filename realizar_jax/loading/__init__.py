"""From a hub id or a path to a model, a tokenizer or a description."""

from realizar_jax.loading.api import Description, TensorInfo, describe, load, load_tokenizer

__all__ = ["Description", "TensorInfo", "describe", "load", "load_tokenizer"]
