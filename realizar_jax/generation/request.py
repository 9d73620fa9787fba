"""The arguments of a generation, checked and put in the shapes that the compiled programs take."""

import numbers
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.generation.loop import Rules
from realizar_jax.generation.prompts import as_prompts
from realizar_jax.generation.sampler import Sampler, as_draw
from realizar_jax.model import inputs
from realizar_jax.model.cache import Cache, check_cache
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.model.rope import LongRope

_MOST_NEW_TOKENS = 2**24
_SHORTEST_CACHE = 256
_FEWEST_END_TOKENS = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Request:
    model: Model
    tokens: Any
    mask: Any
    cache: Cache | None
    rules: Rules
    max_new_tokens: int
    cache_length: int


def make_request(
    model: Model,
    prompts: Any,
    *,
    max_new_tokens: int,
    sampler: Sampler | None,
    key: Any,
    eos: Any,
    cache: Cache | None = None,
    mask: Any = None,
) -> Request:
    if not isinstance(max_new_tokens, numbers.Integral) or not 1 <= max_new_tokens <= _MOST_NEW_TOKENS:
        raise InputError(f"max_new_tokens must be a static integer from 1 to 2**24, not {max_new_tokens!r}")
    max_new_tokens, longest_context = int(max_new_tokens), model.config.context_length
    tokens, mask = as_prompts(prompts, mask, model.config.vocab_size)
    batch, width = tokens.shape
    if cache is None:
        longest = width if inputs.is_traced(mask) else int(np.asarray(mask).sum(-1).max())
        cache_length = _cache_length(model.config, longest + max_new_tokens)
    else:
        check_cache(model, cache, batch)
        inputs.check_room(cache, mask)
        cache_length = cache.length
    _check_context(mask, 0 if cache is None else cache.position, longest_context)
    rules = Rules(
        draw=as_draw(sampler, key, batch),
        eos=_as_end_tokens(eos, model),
        max_new_tokens=np.full(batch, max_new_tokens, np.int32),
        context=np.int32(min(cache_length, longest_context)),
    )
    return Request(model, tokens, mask, cache, rules, max_new_tokens, cache_length)


def bucket(size: int, smallest: int) -> int:
    """The next power of two, so that many sizes share one compiled program."""
    return max(smallest, 1 << (size - 1).bit_length())


def _cache_length(config: Config, needed: int) -> int:
    """A cache's length chooses LongRoPE's divisors, so rounding it up must not cross the original length."""
    length, scaling = min(bucket(needed, _SHORTEST_CACHE), config.context_length), config.rope_scaling
    if isinstance(scaling, LongRope) and needed <= scaling.original_length:
        return min(length, scaling.original_length)
    return length


def _check_context(mask: Any, held: Any, context_length: int) -> None:
    if inputs.is_traced(mask, held):
        return
    if (needed := (np.asarray(held) + np.asarray(mask).sum(-1)).max()) > context_length:
        raise InputError(f"{needed} tokens do not fit in the model's context of {context_length}")


def _as_end_tokens(eos: Any, model: Model) -> Any:
    given = model.config.eos_tokens if eos is None else list(eos) if isinstance(eos, Set) else eos
    ids = inputs.as_array("eos", given)
    if ids.ndim > 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
        raise InputError("eos must be a token id or a collection of them")
    if inputs.is_traced(ids):
        return ids
    ids = np.asarray(ids).ravel()
    if eos is not None:
        inputs.check_ids(ids, np.ones(len(ids), bool), model.config.vocab_size)
    return np.pad(ids.astype(np.int32), (0, bucket(len(ids), _FEWEST_END_TOKENS) - len(ids)), constant_values=-1)
