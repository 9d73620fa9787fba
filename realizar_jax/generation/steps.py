"""The two pure steps of generation: read a prompt, and read one more token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from realizar_jax.errors import InputError
from realizar_jax.generation.prompts import as_prompts
from realizar_jax.generation.sampling import Logits
from realizar_jax.model import inputs
from realizar_jax.model.cache import Cache, check_cache
from realizar_jax.model.forward import forward
from realizar_jax.model.model import Model


def prefill(model: Model, prompts: Any, cache: Cache, *, mask: Any = None, chunk: int = 512) -> tuple[Logits, Cache]:
    """The logits `[batch, vocab]` that follow each prompt, and the cache with the prompts in it.

    `prompts` is lists of ids, or an array with a `mask`. They are read `chunk` tokens at a time, which bounds memory.
    """
    if type(chunk) is not int or chunk < 1:
        raise InputError(f"chunk must be a positive integer, not {chunk!r}")
    tokens, mask = as_prompts(prompts, mask, model.config.vocab_size)
    check_cache(model, cache, len(tokens))
    inputs.check_room(cache, mask)
    inputs.check_positions(model.config, cache, mask, None)
    logits, cache = _prefill(model, tokens, mask, cache, chunk)
    inputs.check_finite(logits)
    return logits, cache


def decode_step(model: Model, tokens: Any, cache: Cache, *, mask: Any = None) -> tuple[Logits, Cache]:
    """The logits `[batch, vocab]` that follow `tokens` `[batch]`, and the cache with those tokens in it.

    A row where `mask` is false is left as it was, and its logits are zero.
    """
    tokens = inputs.as_array("tokens", tokens)
    if tokens.ndim != 1:
        raise InputError(f"tokens must have shape [batch], not {list(tokens.shape)}")
    check_cache(model, cache, len(tokens))
    output = forward(model, tokens[:, None], cache, mask=inputs.as_mask(mask, tokens.shape)[:, None])
    return output.logits[:, 0], output.cache


def read_chunk(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, logits: Logits) -> tuple[Logits, Cache]:
    """A row with no token in this chunk keeps the `logits` that it had."""
    output = forward(model, tokens, cache, mask=mask, logits="last")
    return jnp.where(mask.any(-1, keepdims=True), output.logits[:, 0], logits), output.cache


@functools.partial(jax.jit, static_argnames="chunk")
def _prefill(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, chunk: int) -> tuple[Logits, Cache]:
    batch, length = tokens.shape
    count = -(-length // chunk)

    def in_chunks(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, 0), (0, -length % count))).reshape(batch, count, -1).swapaxes(0, 1)

    def read(state: tuple[Logits, Cache], arrays: tuple[jax.Array, jax.Array]) -> tuple[tuple[Logits, Cache], None]:
        logits, cache = state
        return read_chunk(model, *arrays, cache, logits), None

    unread = jnp.full((batch, model.config.vocab_size), jnp.nan, jnp.float32)
    if count == 1:
        return read_chunk(model, tokens, mask, cache, unread)
    return jax.lax.scan(read, (unread, cache), (in_chunks(tokens), in_chunks(mask)))[0]
