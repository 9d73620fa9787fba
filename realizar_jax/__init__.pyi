from .errors import FileError, InputError, MemoryBudgetError, NumericalError, RealizarError, UnsupportedError
from .generation.ahead import warmup
from .generation.compile_cache import use_compile_cache
from .generation.completion import Stream, complete, stream
from .generation.generate import generate
from .generation.prefix import PrefixCache
from .generation.results import Completion, Finish, Generation, Stats
from .generation.sampler import Processor, Sampler
from .generation.sampling import sample
from .generation.scoring import score_continuations
from .generation.steps import decode_step, prefill
from .loading import families, lora
from .loading.api import load, load_tokenizer
from .loading.describe import describe
from .loading.placing import place, plan
from .loading.quantizing import dequantize, quantize
from .loading.saving import convert, save
from .loading.synthetic import random_model
from .model import blocks, edits
from .model.cache import Cache, init_cache
from .model.capture import Capture
from .model.config import Config
from .model.editing import Edit
from .model.forward import Output, forward, score, unembed
from .model.model import Model
from .model.sites import sites
from .placement.planning import MemoryPlan
from .study.comparison import Comparison, compare
from .study.gradients import SiteGradients, site_gradients
from .study.perplexities import Perplexity, perplexity
from .study.tracing import Trace, trace
from .text.tokenizer import Tokenizer
from .weights.packed import PackedArray

__all__ = [
    "Cache",
    "Capture",
    "Comparison",
    "Completion",
    "Config",
    "Edit",
    "FileError",
    "Finish",
    "Generation",
    "InputError",
    "MemoryBudgetError",
    "MemoryPlan",
    "Model",
    "NumericalError",
    "Output",
    "PackedArray",
    "Perplexity",
    "PrefixCache",
    "Processor",
    "RealizarError",
    "Sampler",
    "SiteGradients",
    "Stats",
    "Stream",
    "Tokenizer",
    "Trace",
    "UnsupportedError",
    "blocks",
    "compare",
    "complete",
    "convert",
    "decode_step",
    "dequantize",
    "describe",
    "edits",
    "families",
    "forward",
    "generate",
    "init_cache",
    "load",
    "load_tokenizer",
    "lora",
    "perplexity",
    "place",
    "plan",
    "prefill",
    "quantize",
    "random_model",
    "sample",
    "save",
    "score",
    "score_continuations",
    "site_gradients",
    "sites",
    "stream",
    "trace",
    "unembed",
    "use_compile_cache",
    "warmup",
]
