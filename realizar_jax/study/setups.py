"""How a model was run, as a report names it."""

import math
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from realizar_jax.generation.steps import for_prompts
from realizar_jax.model import inputs
from realizar_jax.model.model import Model
from realizar_jax.study.corpus import Corpus
from realizar_jax.weights.lora import LoraArray
from realizar_jax.weights.packed import format_of


class Setup(NamedTuple):
    model: str
    precision: str
    cache_dtype: str | None
    device: str | None
    kernels: dict[str, str]

    def __str__(self) -> str:
        cache = self.cache_dtype and f"{self.cache_dtype} cache"
        return ", ".join(filter(None, (self.model, f"{self.precision} precision", cache, self.device)))


def setup_of(model: Model, cache_dtype: DTypeLike | None, name: str | None = None) -> Setup:
    sizes: Counter[str] = Counter()
    weights = model.weights.values()
    for weight in weights:
        if len(weight.shape) > 1:
            sizes[format_of(weight).name] += math.prod(weight.shape)
    types = "/".join(kind for kind, _ in sizes.most_common())
    adapted = any(isinstance(weight, LoraArray) for weight in weights)
    return Setup(
        f"{name or model.config.family} ({types}{', with an adapter' * adapted}{', edited' * bool(model.edits)})",
        model.options.precision,
        jnp.dtype(model.cache_dtype if cache_dtype is None else cache_dtype).name,
        model.platform,
        model.kernels(cache_dtype=cache_dtype),
    )


def prepared(model: Model, corpus: Corpus) -> Model:
    """A model that can read the corpus, and whose edits count from the end of a chunk and not of a piece of it."""
    inputs.check_ids(corpus.rows, np.ones(corpus.rows.shape, bool), model.config.vocab_size)
    inputs.check_positions(model.config, None, np.ones((1, corpus.context), bool), None)
    inputs.check_chosen(model.edits, corpus.context)
    return for_prompts(model, np.zeros(1, np.int32), jnp.array([corpus.context], jnp.int32))
