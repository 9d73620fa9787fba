"""The two pure steps of generation: read a prompt, and read one more token."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from realizar_jax.errors import InputError
from realizar_jax.generation.penalties import Logits
from realizar_jax.generation.prompts import as_padded
from realizar_jax.generation.recording import at_last_token
from realizar_jax.model import inputs
from realizar_jax.model.cache import Cache, check_cache
from realizar_jax.model.capture import Captures, in_order
from realizar_jax.model.editing import framed
from realizar_jax.model.forward import check_place, forward, through_head, through_layers
from realizar_jax.model.model import Model
from realizar_jax.model.positions import Tokens
from realizar_jax.model.values import as_array, as_count, where_rows

type Hidden = Float32[Array, "batch width"]


class Last(NamedTuple):
    """At the last token that each row has read."""

    hidden: Hidden
    """What the last layer gave."""
    captured: dict[str, Any]

    @classmethod
    def unread(cls, model: Model, rows: int, blank: dict[str, Any] | None = None, xp: Any = jnp) -> "Last":
        return cls(xp.full((rows, model.config.width), xp.nan, "float32"), blank or in_order(model.config, {}))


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


def read_chunk(
    model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, last: Last, captures: Captures = ()
) -> tuple[Last, Cache]:
    """A row with no token in this chunk keeps the `last` that it had."""
    passed = through_layers(model, tokens, cache, mask, None, at_last_token(captures), last_only=True)
    now = Last(passed.x[:, 0], in_order(model.config, last.captured | passed.captured))
    return where_rows(mask.any(-1), now, last), passed.cache


def read_prompts(
    model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, chunk: int, unread: Last, captures: Captures = ()
) -> tuple[Last, Cache]:
    batch, length = tokens.shape
    count = -(-length // chunk)

    def in_chunks(array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, 0), (0, -length % count))).reshape(batch, count, -1).swapaxes(0, 1)

    def read(state: tuple[Last, Cache], arrays: tuple[jax.Array, jax.Array]) -> tuple[tuple[Last, Cache], None]:
        last, cache = state
        return read_chunk(model, *arrays, cache, last, captures), None

    if count == 1:
        return read_chunk(model, tokens, mask, cache, unread, captures)
    return jax.lax.scan(read, (unread, cache), (in_chunks(tokens), in_chunks(mask)))[0]


def logits_of(model: Model, last: Last, position: jax.Array, captures: Captures = ()) -> tuple[Logits, dict[str, Any]]:
    """For rows that have read `position` tokens. Also all that is captured at the last of them."""
    tokens = Tokens.at(jnp.maximum(position - 1, 0)[:, None])
    logits, captured = through_head(model, last.hidden[:, None], tokens, captures)
    return logits[:, 0], in_order(model.config, last.captured | captured)


def for_prompts(model: Model, prompts: Any, ends: Any) -> Model:
    """The model for a pass whose rows belong to these prompts, so that its edits find their rows and positions."""
    return replace(model, edits=framed(model.edits, prompts, ends)) if model.edits else model


@functools.partial(jax.jit, static_argnames="chunk")
def _prefill(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache, chunk: int) -> tuple[Logits, Cache]:
    model = for_prompts(model, jnp.arange(len(tokens)), cache.position + mask.sum(-1, dtype=jnp.int32))
    last, cache = read_prompts(model, tokens, mask, cache, chunk, Last.unread(model, len(tokens)))
    return logits_of(model, last, cache.position)[0], cache
