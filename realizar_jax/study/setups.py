"""How a model was run, as a report names it."""

import math
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from realizar_jax.model import inputs
from realizar_jax.model.model import Model
from realizar_jax.study.corpus import Corpus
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
    for weight in model.weights.values():
        if len(weight.shape) > 1:
            sizes[format_of(weight).name] += math.prod(weight.shape)
    return Setup(
        f"{name or model.config.family} ({'/'.join(kind for kind, _ in sizes.most_common())})",
        model.options.precision,
        jnp.dtype(model.cache_dtype if cache_dtype is None else cache_dtype).name,
        model.device.platform,
        model.kernels(cache_dtype=cache_dtype),
    )


def check_corpus(model: Model, corpus: Corpus) -> None:
    inputs.check_ids(corpus.rows, np.ones(corpus.rows.shape, bool), model.config.vocab_size)
    inputs.check_positions(model.config, None, np.ones((1, corpus.context), bool), None)
