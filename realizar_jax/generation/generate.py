"""Token ids in, token ids out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.generation.driver import Driver, pace_of
from realizar_jax.generation.loop import Rules, advance, begin
from realizar_jax.generation.request import Request, make_request
from realizar_jax.generation.results import Generation
from realizar_jax.generation.sampler import Sampler
from realizar_jax.generation.steps import prefill
from realizar_jax.model.cache import Cache, init_cache
from realizar_jax.model.inputs import is_traced
from realizar_jax.model.model import Model


def generate(
    model: Model,
    prompts: Any,
    *,
    max_new_tokens: int,
    sampler: Sampler | None = None,
    key: Any = None,
    cache: Cache | None = None,
    eos: Any = None,
    mask: Any = None,
) -> Generation:
    """Continue each prompt until an end token, `max_new_tokens` or a full context. Works under jit and vmap.

    Args:
        prompts: lists of ids of any lengths, or an array `[batch, tokens]`.
        sampler: None is greedy.
        key: one key, or one for each row, for a sampler that draws.
        cache: what comes before the prompts. It stays valid. By default, an empty one that is long enough.
        eos: the end tokens. None is the model's own, and `()` is none.
        mask: true on the real tokens of an array that is padded, on either side.
    """
    request = make_request(
        model, prompts, max_new_tokens=max_new_tokens, sampler=sampler, key=key, cache=cache, eos=eos, mask=mask
    )
    # Inside jit even a constant becomes a tracer, which catches a call whose arguments are all closed over.
    if is_traced(request, jax.device_put(request.rules.context)):
        cache = cache or init_cache(model, len(request.tokens), request.cache_length)
        return _in_one_program(model, request.tokens, request.mask, cache, request.rules, request.max_new_tokens)
    return _from_the_host(request)


def _from_the_host(request: Request) -> Generation:
    driver = Driver(request)
    pieces = list(driver.pieces())
    tokens, logprobs = np.hstack([piece.tokens for piece in pieces]), np.hstack([piece.logprobs for piece in pieces])
    lengths = (tokens >= 0).sum(-1, dtype=np.int32)
    unused = ((0, 0), (0, request.max_new_tokens - tokens.shape[1]))
    place = functools.partial(jax.device_put, device=request.model.device)
    return Generation(
        tokens=place(np.pad(tokens, unused, constant_values=-1)),
        logprobs=place(np.pad(logprobs, unused)),
        lengths=place(lengths),
        finish=place(pieces[-1].finish),
        cache=driver.cache,
        stats=driver.stats(int(lengths.sum())),
    )


@functools.partial(jax.jit, static_argnames="max_new_tokens")
def _in_one_program(
    model: Model, prompts: jax.Array, mask: jax.Array, cache: Cache, rules: Rules, max_new_tokens: int
) -> Generation:
    logits, cache = prefill(model, prompts, cache, mask=mask, chunk=pace_of(jax.default_backend()).chunks[-1])
    rows = begin(logits, cache.position, rules)
    tokens, logprobs = rows.token[:, None], rows.logprob[:, None]
    if steps := max_new_tokens - 1:
        cache, rows, more_tokens, more_logprobs = advance(model, cache, rows, rules, jnp.int32(steps), width=steps)
        tokens, logprobs = jnp.hstack([tokens, more_tokens]), jnp.hstack([logprobs, more_logprobs])
    return Generation(tokens, logprobs, rows.lengths, rows.finish, cache)
