from .errors import FileError, InputError, NumericalError, RealizarError, UnsupportedError
from .generation.ahead import use_compile_cache, warmup
from .generation.completion import Stream, complete, stream
from .generation.generate import generate
from .generation.prefix import PrefixCache
from .generation.results import Completion, Finish, Generation, Stats
from .generation.sampler import Processor, Sampler
from .generation.sampling import sample
from .generation.scoring import score_continuations
from .generation.steps import decode_step, prefill
from .loading import families
from .loading.api import load, load_tokenizer
from .loading.describe import describe
from .loading.quantizing import dequantize, quantize
from .loading.saving import convert, save
from .loading.synthetic import random_model
from .model import blocks
from .model.cache import Cache, init_cache
from .model.config import Config
from .model.forward import Output, forward, score
from .model.model import Model
from .text.tokenizer import Tokenizer
from .weights.packed import PackedArray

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
    "PrefixCache",
    "Processor",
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
    "score_continuations",
    "stream",
    "use_compile_cache",
    "warmup",
]
