"""Language models from GGUF and SafeTensors files as pure JAX functions, with their weights packed."""

from realizar_jax.errors import FileError, InputError, NumericalError, RealizarError, UnsupportedError
from realizar_jax.loading import describe, load, load_tokenizer
from realizar_jax.loading.synthetic import random_model
from realizar_jax.model import blocks
from realizar_jax.model.cache import Cache, init_cache
from realizar_jax.model.config import Config
from realizar_jax.model.forward import Output, forward, score
from realizar_jax.model.model import Model
from realizar_jax.weights.packed import PackedArray

__all__ = [
    "Cache",
    "Config",
    "FileError",
    "InputError",
    "Model",
    "NumericalError",
    "Output",
    "PackedArray",
    "RealizarError",
    "UnsupportedError",
    "blocks",
    "describe",
    "forward",
    "init_cache",
    "load",
    "load_tokenizer",
    "random_model",
    "score",
]
