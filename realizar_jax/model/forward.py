"""One pass through the model."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from realizar_jax.errors import InputError
from realizar_jax.model import blocks, inputs
from realizar_jax.model.cache import Cache, check_cache, empty_cache
from realizar_jax.model.model import Model
from realizar_jax.model.values import as_array

Logits = Literal["all", "last", "none"]

_SCORED_AT_ONCE = 256  # Tokens whose logits `score` holds at a time.
_layer = jax.jit(blocks.layer)  # Layers of the same types are then traced once.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Output:
    logits: Any
    """Float32 `[batch, tokens, vocab]`, zero on padding. None for `logits="none"`."""
    cache: Any
    """The `Cache` with these tokens in it, or None if none was passed."""


def forward(
    model: Model,
    tokens: Any = None,
    cache: Cache | None = None,
    *,
    mask: Any = None,
    logits: Logits = "all",
    embeddings: Any = None,
    positions: Any = None,
) -> Output:
    """Run `tokens` `[batch, tokens]`, or `embeddings` in their place, after whatever `cache` holds.

    `mask` is true on real tokens, with padding on either side. `logits="last"` gives `[batch, 1, vocab]` at each
    row's last real token, and `"none"` skips the output head. `positions` overrides each token's position.
    Under jit nothing can raise, so an unknown id or a full cache shows as NaN logits.
    """
    if logits not in get_args(Logits):
        raise InputError(f"logits must be 'all', 'last' or 'none', not {logits!r}")
    if (tokens is None) == (embeddings is None):
        raise InputError("pass either tokens or embeddings")
    if tokens is not None:
        source = inputs.as_integers("tokens", tokens)
        mask = inputs.as_mask(mask, source.shape)
        inputs.check_ids(source, mask, model.config.vocab_size)
    else:
        source = as_array("embeddings", embeddings)
        if source.ndim != 3 or source.shape[2] != model.config.width or source.size == 0:
            raise InputError(f"embeddings must have shape [batch, tokens, {model.config.width}], not {source.shape}")
        mask = inputs.as_mask(mask, source.shape[:2])
    if positions is not None and (positions := inputs.as_integers("positions", positions)).shape != mask.shape:
        raise InputError(f"positions has shape {positions.shape} and the tokens have {mask.shape}")
    check_place(model, cache, mask, positions)
    output = _forward(model, source, cache, mask, positions, logits)
    if output.logits is not None:
        inputs.check_finite(output.logits)
    return output


def score(
    model: Model, tokens: Any, *, mask: Any = None, cache: Cache | None = None
) -> Float32[Array, "batch tokens-1"]:
    """The log-probability of each token after the first. It is zero on padding and on a row's first real token.

    The tokens come after whatever `cache` holds.
    """
    tokens = inputs.as_integers("tokens", tokens)
    mask = inputs.as_mask(mask, tokens.shape)
    inputs.check_ids(tokens, mask, model.config.vocab_size)
    check_place(model, cache, mask, None)
    scores = _score(model, tokens, mask, cache)
    inputs.check_finite(scores)
    return scores


def check_place(model: Model, cache: Cache | None, mask: Any, positions: Any) -> None:
    if cache is not None:
        check_cache(model, cache, len(mask))
        inputs.check_room(cache, mask)
    inputs.check_positions(model.config, cache, mask, positions)


def last_layer(
    model: Model,
    source: jax.Array,
    cache: Cache | None,
    mask: jax.Array,
    positions: jax.Array | None = None,
    *,
    last_only: bool = False,
) -> tuple[blocks.Hidden, Cache]:
    """What the last layer gives for ids or embeddings, or for each row's last real one. Nothing is checked."""
    context = blocks.context(model, mask, cache, positions)
    cache = cache or empty_cache(model, len(mask), context.layout, model.cache_dtype)
    x = blocks.embed(model, source) if source.ndim == 2 else source.astype(jnp.float32)
    x = blocks.add_positions(model, x, context)
    fits = (cache.position[:, None] >= 0) & (context.slots < jnp.reshape(cache.limit, (-1, 1)))
    x = jnp.where(fits[..., None], x, jnp.nan)
    x = jnp.where(mask[..., None], x, 0)
    updated, last = [], _latest_real(mask)[:, -1] if last_only and mask.shape[1] > 1 else None
    for number, (weights, cached) in enumerate(zip(model.layers, cache.layers, strict=True), 1):
        x, cached = _layer(weights, x, cached, context, only=last if number == len(model.layers) else None)
        updated.append(cached)
    return x, cache.extended(updated, source if source.ndim == 2 else None, context.slots)


def _latest_real(mask: jax.Array) -> jax.Array:
    """For each token, the index of the last real one up to it, or -1."""
    return jax.lax.cummax(jnp.where(mask, jnp.arange(mask.shape[1]), -1), axis=1)


@functools.partial(jax.jit, static_argnames="logits")
def _forward(
    model: Model, source: jax.Array, cache: Cache | None, mask: jax.Array, positions: jax.Array | None, logits: Logits
) -> Output:
    x, updated = last_layer(model, source, cache, mask, positions, last_only=logits == "last")
    mask = mask.any(-1, keepdims=True) if logits == "last" else mask
    return Output(None if logits == "none" else blocks.head(model, x, mask), cache and updated)


@jax.jit
def _score(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache | None) -> jax.Array:
    x, _ = last_layer(model, tokens, cache, mask)
    previous = _latest_real(mask)[:, :-1]
    targets, scored = tokens[:, 1:].astype(jnp.int32), mask[:, 1:] & (previous >= 0)
    count = targets.size
    chunk = max(1, min(count, _SCORED_AT_ONCE))

    def in_chunks(array: jax.Array) -> jax.Array:
        flat = jax.lax.collapse(array, 0, 2)
        padded = jnp.pad(flat, [(0, -count % chunk)] + [(0, 0)] * (flat.ndim - 1))
        return padded.reshape(len(padded) // chunk, 1, chunk, *flat.shape[1:])

    @jax.checkpoint
    def score_chunk(arrays: tuple[jax.Array, ...]) -> jax.Array:
        x, targets, scored = arrays
        logprobs = jax.nn.log_softmax(blocks.head(model, x, scored))
        chosen = jnp.take_along_axis(logprobs, targets[..., None], -1, wrap_negative_indices=False)
        return jnp.where(scored, chosen[..., 0], 0)

    chunks = tuple(map(in_chunks, (jnp.take_along_axis(x, previous[..., None], 1), targets, scored)))
    return jax.lax.map(score_chunk, chunks).ravel()[:count].reshape(targets.shape)
