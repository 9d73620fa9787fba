"""One pass through the model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from realizar_jax.errors import InputError
from realizar_jax.model import blocks, inputs
from realizar_jax.model.cache import Cache, check_cache, empty_cache
from realizar_jax.model.capture import Captures, Wanted, as_captures, by_site, in_order
from realizar_jax.model.editing import Edits
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.positions import Tokens
from realizar_jax.model.remat import rematerialised
from realizar_jax.model.streaming import LayersInTurn
from realizar_jax.model.taps import Plan, Taps, plans
from realizar_jax.model.values import as_array, is_traced, readable, select_tokens
from realizar_jax.ops.mesh import laid_out, row_groups
from realizar_jax.ops.rowwise import one_number_each

Logits = Literal["all", "last", "none"]

_SCORED_AT_ONCE = 256  # Tokens whose logits `score` holds at a time.
_MANY_SITES_A_LAYER = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Output:
    logits: Any
    """Float32 `[batch, tokens, vocab]`, zero on padding. None for `logits="none"`."""
    cache: Any
    """The `Cache` with these tokens in it, or None if none was passed."""
    captured: dict[str, Any]
    """By the name of each site, in the order that the model computes them."""


class Passed(NamedTuple):
    """What the last layer gave."""

    x: blocks.Hidden
    tokens: Tokens
    cache: Any
    captured: dict[str, Any]


def forward(
    model: Model,
    tokens: Any = None,
    cache: Cache | None = None,
    *,
    mask: Any = None,
    logits: Logits = "all",
    embeddings: Any = None,
    positions: Any = None,
    capture: Wanted = (),
    edits: Edits = (),
) -> Output:
    """Run `tokens` `[batch, tokens]`, or `embeddings` in their place, after whatever `cache` holds.

    `mask` is true on real tokens, with padding on either side. `logits="last"` gives `[batch, 1, vocab]` at each
    row's last real token, and `"none"` skips the output head. `positions` overrides each token's position.
    `capture` names the sites to keep, and `edits` change them.
    Under jit nothing can raise, so an unknown id or a full cache shows as NaN logits.
    """
    check_model(model)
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
    edited, captures = model.with_edits(edits), as_captures(capture)
    check_place(edited, cache, mask, positions, captures)
    # With many sites, a program for each kind of layer compiles far sooner than one for all, and runs as fast.
    many = len(by_site(model.config, captures)) > _MANY_SITES_A_LAYER * model.config.layers
    output = (_layer_by_layer if many else _in_one_program)(edited, source, cache, mask, positions, captures, logits)
    if output.logits is not None and not captures:  # Whoever captures may be looking for the NaN.
        inputs.check_finite(output.logits)
    return readable(output, model.mesh)


def score(
    model: Model, tokens: Any, *, mask: Any = None, cache: Cache | None = None, edits: Edits = ()
) -> Float32[Array, "batch tokens-1"]:
    """The log-probability of each token after the first. It is zero on padding and on a row's first real token.

    The tokens come after whatever `cache` holds.
    """
    check_model(model)
    tokens = inputs.as_integers("tokens", tokens)
    mask = inputs.as_mask(mask, tokens.shape)
    inputs.check_ids(tokens, mask, model.config.vocab_size)
    check_place(model := model.with_edits(edits), cache, mask, None)
    inputs.check_scored(model.edits)
    scores = _score(model, tokens, mask, cache)
    inputs.check_finite(scores)
    return scores


def check_place(model: Model, cache: Cache | None, mask: Any, positions: Any, captures: Captures = ()) -> None:
    if cache is not None:
        check_cache(model, cache, len(mask))
        inputs.check_room(cache, mask)
    inputs.check_positions(model.config, cache, mask, positions)
    # With a cache, an edit may be meant for another call.
    held, edits = (0, model.edits) if cache is None else (cache.position, ())
    if (captures or edits) and not is_traced(held, mask):
        inputs.check_chosen([*captures, *edits], np.asarray(held) + np.asarray(mask).sum(-1), held)


def through_layers(
    model: Model,
    source: jax.Array,
    cache: Cache | None,
    mask: jax.Array,
    positions: jax.Array | None = None,
    captures: Captures = (),
    *,
    last_only: bool = False,
) -> Passed:
    """For ids or embeddings, or for each row's last real one. Nothing is checked."""
    planned = plans(model.config, model.edits, captures)
    x, context, tokens, layers, captured = _enter(
        model.without_layers, source, cache, mask, positions, planned.get(None)
    )
    last = _latest_real(mask)[:, -1] if last_only and mask.shape[1] > 1 else None
    updated, layer, in_turn = [], _layer_again if model.remat else _layer, LayersInTurn(model)
    for index, cached in enumerate(layers):
        (x, weights), plan = in_turn.reach(index, x), planned.get(index)
        only = last if index == len(model.layers) - 1 and plan is None else None
        x, cached, seen = layer(x, weights, cached, context, plan, plan and tokens, only)
        updated.append(cached)
        captured |= {f"layers.{index}.{part}": value for part, value in seen.items()}
    if last is not None:
        x, tokens = x if x.shape[1] == 1 else select_tokens(x, last[:, None]), select_tokens(tokens, last[:, None])
    cache = cache and cache.extended(updated, source if source.ndim == 2 else None, context.slots)
    return Passed(x, tokens, cache and laid_out(cache, model.mesh), captured)


@jax.jit
def through_head(model: Model, x: blocks.Hidden, tokens: Tokens, captures: Captures = ()) -> tuple[jax.Array, Any]:
    """The logits, with the model's edits, and what is captured from here on."""
    taps = Taps(plans(model.config, model.edits, captures).get(None), tokens)
    return blocks.head(model, x, tokens.real, taps), taps.captured


def map_logits(function: Callable[..., Any], model: Model, x: blocks.Hidden, tokens: Tokens, *others: Any) -> Any:
    """`function(logits, *others)`, one number for each token, a few at a time. All arrays begin `[batch, tokens]`."""
    shape, groups = x.shape[:2], row_groups(model.mesh, len(x))
    count = shape[0] // groups * shape[1]
    chunk = max(1, min(count, _SCORED_AT_ONCE))

    def in_chunks(array: jax.Array, fill: int = 0) -> jax.Array:
        flat = array.reshape(groups, count, *array.shape[2:])
        padded = jnp.pad(flat, [(0, 0), (0, -count % chunk)] + [(0, 0)] * (flat.ndim - 2), constant_values=fill)
        return padded.reshape(groups, -(-count // chunk), chunk, *flat.shape[2:]).swapaxes(0, 1)

    def of_chunk(x: jax.Array, arrays: tuple[Any, ...]) -> jax.Array:
        return function(through_head(arrays[0], x, arrays[1])[0], *arrays[2:])

    def one_chunk(arrays: tuple[Any, ...]) -> jax.Array:
        return one_number_each(of_chunk, arrays[0], (model.without_layers, *arrays[1:]))

    padded_tokens = jax.tree.map(functools.partial(in_chunks, fill=-1), tokens)
    results = jax.lax.map(one_chunk, (in_chunks(x), padded_tokens, *jax.tree.map(in_chunks, others)))
    results = results.swapaxes(0, 1).reshape(groups, len(results) * chunk)
    return laid_out(results[:, :count].reshape(shape), model.mesh)


def unembed(model: Model, x: Any) -> Float32[Array, "... vocab"]:
    """The logits if the last layer had given `x`, of shape `[..., width]`. No edit is made."""
    check_model(model)
    x = as_array("x", x)
    if x.shape[-1:] != (model.config.width,):
        raise InputError(f"unembed takes the residual stream, of shape [..., {model.config.width}], not {x.shape}")
    return _unembed(model, x)


@jax.jit
def _unembed(model: Model, x: Float[Array, "... width"]) -> jax.Array:
    flat = x.reshape(1, -1, x.shape[-1])
    return blocks.head(model, flat, jnp.ones(flat.shape[:2], bool)).reshape(*x.shape[:-1], model.config.vocab_size)


@jax.jit
def _enter(model: Model, source: jax.Array, cache: Cache | None, mask: jax.Array, positions: Any, plan: Any) -> Any:
    context = blocks.context(model, mask, cache, positions)
    cache = cache or empty_cache(model, len(mask), context.layout, model.cache_dtype)
    taps = Taps(plan, tokens := Tokens.at(context.slots))
    x = blocks.embed(model, source) if source.ndim == 2 else source.astype(jnp.float32)
    x = taps("embedding", blocks.add_positions(model, x, context))
    fits = (cache.position[:, None] >= 0) & (context.slots < jnp.reshape(cache.limit, (-1, 1)))
    x = jnp.where(mask[..., None], jnp.where(fits[..., None], x, jnp.nan), 0)
    return x, context, tokens, cache.layers, taps.captured


@jax.jit  # Layers of the same types are then traced once.
def _layer(
    x: jax.Array, weights: Any, cached: Any, context: blocks.Context, plan: Plan | None, tokens: Any, only: Any
) -> tuple[jax.Array, Any, dict[str, Any]]:
    taps = Taps(plan, tokens)
    return *blocks.layer(weights, x, cached, context, taps, only=only), taps.captured


_layer_again = jax.jit(rematerialised(_layer))


def _latest_real(mask: jax.Array) -> jax.Array:
    """For each token, the index of the last real one up to it, or -1."""
    return jax.lax.cummax(jnp.where(mask, jnp.arange(mask.shape[1]), -1), axis=1)


def _layer_by_layer(
    model: Model,
    source: jax.Array,
    cache: Cache | None,
    mask: jax.Array,
    positions: jax.Array | None,
    captures: Captures,
    logits: Logits,
) -> Output:
    # A captured site has all its tokens, whatever `logits` says.
    reads_head = not by_site(model.config, captures).keys().isdisjoint(("final_norm", "logits"))
    passed = through_layers(
        model, source, cache, mask, positions, captures, last_only=logits == "last" and not reads_head
    )
    found, captured = through_head(model.without_layers, passed.x, passed.tokens, captures)
    if logits == "last" and reads_head:
        found = select_tokens(found, _latest_real(mask)[:, -1:])
    captured = in_order(model.config, passed.captured | captured)
    return Output(None if logits == "none" else found, passed.cache, captured)


_in_one_program = jax.jit(_layer_by_layer, static_argnames="logits")


@jax.jit
def _score(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache | None) -> jax.Array:
    passed, previous = through_layers(model, tokens, cache, mask), _latest_real(mask)[:, :-1]
    x, before = select_tokens((passed.x, passed.tokens), previous)
    scored = mask[:, 1:] & (previous >= 0)
    before = replace(before, slots=jnp.where(scored, before.slots, -1))

    def logprob(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1, wrap_negative_indices=False)

    targets = jnp.where(scored, tokens[:, 1:], 0).astype(jnp.int32)
    return laid_out(jnp.where(scored, map_logits(logprob, model, x, before, targets), 0), model.mesh)
