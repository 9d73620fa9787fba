"""Reading prompts into a cache from the host, a piece at a time."""

from collections.abc import Sequence

import jax
import numpy as np

from realizar_jax.generation.choosing import Reading
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.prompts import pad
from realizar_jax.generation.recording import blank_record
from realizar_jax.generation.steps import Last, read_chunk
from realizar_jax.model.cache import Cache
from realizar_jax.model.capture import Captures
from realizar_jax.model.model import Model


def read(
    programs: Programs, model: Model, prompts: Sequence[np.ndarray], cache: Cache, width: int, captures: Captures = ()
) -> tuple[Reading, Cache]:
    """Takes over the cache. Some of the prompts may be empty."""
    last = Last.unread(model, len(prompts), blank_record(model.config, captures, len(prompts), cache.length, np), np)
    for start in range(0, max(1, *map(len, prompts)), width):
        tokens, mask = pad([prompt[start : start + width] for prompt in prompts], width)
        reading, cache = programs.run(_read_piece, model, tokens, mask, cache, last, captures)
        last = reading.last
    return reading, cache


def _read_piece(
    model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, last: Last, captures: Captures
) -> tuple[Reading, Cache]:
    last, cache = read_chunk(model, tokens, mask, cache, last, captures)
    return Reading.of(last, cache, model.config), cache
