"""Language models from GGUF, SafeTensors and APR files as pure JAX functions, with their weights packed."""

from realizar_jax.errors import FileError, InputError, NumericalError, RealizarError, UnsupportedError
from realizar_jax.generation.completion import Stream, complete, stream
from realizar_jax.generation.generate import generate
from realizar_jax.generation.results import Completion, Finish, Generation, Stats
from realizar_jax.generation.sampler import Sampler
from realizar_jax.generation.sampling import sample
from realizar_jax.generation.steps import decode_step, prefill
from realizar_jax.loading import families
from realizar_jax.loading.api import load, load_tokenizer
from realizar_jax.loading.describe import describe
from realizar_jax.loading.quantizing import dequantize, quantize
from realizar_jax.loading.saving import convert, save
from realizar_jax.loading.synthetic import random_model
from realizar_jax.model import blocks
from realizar_jax.model.cache import Cache, init_cache
from realizar_jax.model.config import Config
from realizar_jax.model.forward import Output, forward, score
from realizar_jax.model.model import Model
from realizar_jax.text.tokenizer import Tokenizer
from realizar_jax.weights.packed import PackedArray

__all__ = [
    "Cache",
    "Completion",
    "Config",
    "FileError",
    "Finish",
    "Generation",
    "InputError",
    "Model",
    "NumericalError",
    "Output",
    "PackedArray",
    "RealizarError",
    "Sampler",
    "Stats",
    "Stream",
    "Tokenizer",
    "UnsupportedError",
    "blocks",
    "complete",
    "convert",
    "decode_step",
    "dequantize",
    "describe",
    "families",
    "forward",
    "generate",
    "init_cache",
    "load",
    "load_tokenizer",
    "prefill",
    "quantize",
    "random_model",
    "sample",
    "save",
    "score",
    "stream",
]
