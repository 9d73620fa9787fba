"""The two pure steps of generation: read a prompt, and read one more token."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from realizar_jax.errors import InputError
from realizar_jax.generation.penalties import Logits
from realizar_jax.generation.prompts import as_padded
from realizar_jax.model import blocks, inputs
from realizar_jax.model.cache import Cache, check_cache
from realizar_jax.model.forward import check_place, forward, last_layer
from realizar_jax.model.model import Model
from realizar_jax.model.values import as_array, as_count

Hidden = Float32[Array, "batch width"]


def prefill(model: Model, prompts: Any, cache: Cache, *, mask: Any = None, chunk: int = 512) -> tuple[Logits, Cache]:
    """The logits `[batch, vocab]` that follow each prompt, and the cache with the prompts in it.

    `prompts` is lists of ids, or an array with a `mask`. They are read `chunk` tokens at a time, which bounds memory.
    """
    (tokens, mask), chunk = as_padded(prompts, mask, model.config.vocab_size), as_count("chunk", chunk)
    check_cache(model, cache, len(tokens))
    check_place(model, cache, mask, None)
    logits, cache = _prefill(model, tokens, mask, cache, chunk)
    inputs.check_finite(logits)
    return logits, cache


def decode_step(model: Model, tokens: Any, cache: Cache, *, mask: Any = None) -> tuple[Logits, Cache]:
    """The logits `[batch, vocab]` that follow `tokens` `[batch]`, and the cache with those tokens in it.

    A row where `mask` is false is left as it was, and its logits are zero.
    """
    tokens = as_array("tokens", tokens)
    if tokens.ndim != 1:
        raise InputError(f"tokens must have shape [batch], not {list(tokens.shape)}")
    check_cache(model, cache, len(tokens))
    output = forward(model, tokens[:, None], cache, mask=inputs.as_mask(mask, tokens.shape)[:, None])
    return output.logits[:, 0], output.cache


def read_chunk(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, hidden: Hidden) -> tuple[Hidden, Cache]:
    """The last layer's output at each row's last token. A row with none in this chunk keeps what it had."""
    x, cache = last_layer(model, tokens, cache, mask, last_only=True)
    return jnp.where(mask.any(-1, keepdims=True), x[:, 0], hidden), cache


def read_prompts(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, chunk: int) -> tuple[Hidden, Cache]:
    batch, length = tokens.shape
    count = -(-length // chunk)

    def in_chunks(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, 0), (0, -length % count))).reshape(batch, count, -1).swapaxes(0, 1)

    def read(state: tuple[Hidden, Cache], arrays: tuple[jax.Array, jax.Array]) -> tuple[tuple[Hidden, Cache], None]:
        hidden, cache = state
        return read_chunk(model, *arrays, cache, hidden), None

    unread = jnp.full((batch, model.config.width), jnp.nan, jnp.float32)
    if count == 1:
        return read_chunk(model, tokens, mask, cache, unread)
    return jax.lax.scan(read, (unread, cache), (in_chunks(tokens), in_chunks(mask)))[0]


def logits_of(model: Model, hidden: Hidden) -> Logits:
    return blocks.head(model, hidden[:, None], jnp.ones((len(hidden), 1), bool))[:, 0]


@functools.partial(jax.jit, static_argnames="chunk")
def _prefill(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, chunk: int) -> tuple[Logits, Cache]:
    hidden, cache = read_prompts(model, tokens, mask, cache, chunk)
    return logits_of(model, hidden), cache
