"""Reading prompts into a cache from the host, a piece at a time."""

from collections.abc import Sequence

import jax
import numpy as np

from realizar_jax.generation.choosing import Reading
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.prompts import pad
from realizar_jax.generation.steps import Hidden, read_chunk
from realizar_jax.model.cache import Cache
from realizar_jax.model.model import Model


def read(
    programs: Programs, model: Model, prompts: Sequence[np.ndarray], cache: Cache, width: int
) -> tuple[Reading, Cache]:
    """Takes over the cache. Some of the prompts may be empty."""
    hidden = np.zeros((len(prompts), model.config.width), np.float32)
    for start in range(0, max(1, *map(len, prompts)), width):
        tokens, mask = pad([prompt[start : start + width] for prompt in prompts], width)
        reading, cache = programs.run(_read_piece, model, tokens, mask, cache, hidden)
        hidden = reading.hidden
    return reading, cache


def _read_piece(
    model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, hidden: Hidden
) -> tuple[Reading, Cache]:
    hidden, cache = read_chunk(model, tokens, mask, cache, hidden)
    return Reading.of(hidden, cache, model.config), cache
