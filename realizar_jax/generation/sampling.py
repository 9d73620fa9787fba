"""From logits to tokens. Nothing here sorts the vocabulary."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from realizar_jax.errors import InputError, NumericalError
from realizar_jax.generation.penalties import Logits, Past, count_tokens, penalised
from realizar_jax.generation.rows import any_row
from realizar_jax.generation.sampler import Draw, Sampler, as_draw
from realizar_jax.model.inputs import check_ids
from realizar_jax.model.values import as_array, is_traced
from realizar_jax.ops.options import EXACT_REFERENCE, Options
from realizar_jax.ops.vocabulary import BLOCK, ahead_of, mass_ahead, weigh

type Tokens = Int32[Array, " batch"]
type Row = Float32[Array, " vocab"]

_USUAL_TOP_K = 128  # A larger `top_k` is found by bisection.
_INFINITY_BITS = 0x7F800000


def sample(
    logits: Any, sampler: Sampler | None = None, key: Any = None, *, prompts: Any = None, generated: Any = None
) -> jax.Array:
    """A token for each row of `logits` `[batch, vocab]`, or one token for `[vocab]`. Without a sampler, the best.

    `key` is one key or one for each row. Penalties need the ids of the `prompts` or those `generated`, padded with -1.
    A logit of minus infinity rules its token out. A row that holds NaN or plus infinity, or rules everything out, is
    an error, and under jit gives -1.
    """
    logits = as_array("logits", logits)
    if logits.ndim not in (1, 2) or not logits.shape[-1] or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise InputError(f"logits must be floats of shape [batch, vocab], not {logits.dtype}{list(logits.shape)}")
    draw = as_draw(sampler, key, logits.shape[-1], logits.size // logits.shape[-1])
    if draw is not None and draw.sampler.processor is not None:
        raise InputError("`sample` keeps no state for a processor: call its function on the logits yourself")
    if draw is not None and prompts is None and generated is None and _penalises(draw.sampler):
        raise InputError("a penalty needs the earlier tokens: pass prompts= and generated=")
    tokens = _sample(logits, draw, _earlier("prompts", prompts, logits), _earlier("generated", generated, logits))
    if not is_traced(tokens) and (np.asarray(tokens) < 0).any():
        raise NumericalError("a row of the logits holds NaN or infinity, or rules out every token")
    return tokens


def _penalises(sampler: Sampler) -> bool:
    amounts = (sampler.repetition_penalty - 1, sampler.frequency_penalty, sampler.presence_penalty)
    return any(not is_traced(amount) and amount.any() for amount in amounts)


def _earlier(name: str, ids: Any, logits: Any) -> Any:
    ids = np.zeros((*logits.shape[:-1], 0)) if ids is None else as_array(name, ids)
    if ids.ndim != logits.ndim or ids.shape[:-1] != logits.shape[:-1] or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{name} must be ids padded with -1, with a row for each row of the logits")
    check_ids(ids, ids != -1, logits.shape[-1])
    return ids.astype(np.int32)


@jax.jit
def _sample(logits: jax.Array, draw: Draw | None, prompts: jax.Array, generated: jax.Array) -> jax.Array:
    rows = jnp.atleast_2d(logits).astype(jnp.float32)
    if draw is not None:
        prompted, counts = (count_tokens(jnp.atleast_2d(ids), rows.shape[1]) for ids in (prompts, generated))
        rows = penalised(rows, draw.sampler, Past(prompted > 0, counts))
    # With no model to say otherwise, this stays plain JAX, which can be exported and sharded.
    return choose(rows, draw, jnp.zeros(len(rows), jnp.int32), True, EXACT_REFERENCE).reshape(logits.shape[:-1])


def choose(
    logits: Logits, draw: Draw | None, counters: Int32[Array, " batch"], wanted: Any, options: Options
) -> Tokens:
    """Each row's token, or -1 if it has none or none is `wanted`. The counters tell apart the draws of one key."""
    if draw is None:
        return jnp.where(wanted, weigh(logits, options).best, -1)
    sampler = draw.sampler
    best, largest, *_, weights = weigh(logits, options, jnp.maximum(sampler.temperature, jnp.finfo(jnp.float32).tiny))
    assert weights is not None
    best = jnp.where(wanted & sampler.is_valid(), best, -1)
    drawing = (sampler.temperature > 0) & (best >= 0)
    top_k = jnp.where(drawing & (sampler.top_k < logits.shape[-1]), sampler.top_k, 0)
    typical = drawing & (sampler.typical_p < 1)

    def with_top_k(weights: Logits) -> Logits:
        shifted = logits - largest[:, None]
        return jnp.where((top_k <= 0)[:, None] | (shifted >= _kth_largest(shifted, top_k)[:, None]), weights, 0)

    def with_typical(weights: Logits) -> Logits:
        kept = jax.vmap(_typical)(weights, sampler.top_p, sampler.min_p, sampler.typical_p)
        return jnp.where(typical[:, None], kept, weights)

    for rows, filtered in ((top_k > 0, with_top_k), (typical, with_typical)):
        weights = jax.lax.cond(any_row(rows), filtered, lambda weights: weights, weights)
    top_p, min_p = jnp.where(typical, 1, sampler.top_p), jnp.where(typical, 0, sampler.min_p)
    drawn = jax.vmap(functools.partial(_draw_row, options))(weights, top_p, min_p, draw.keys(counters), drawing)
    return jnp.where(drawing, drawn, best)


def _kth_largest(shifted: Logits, top_k: jax.Array) -> jax.Array:
    def by_selection() -> jax.Array:
        return jax.lax.top_k(shifted, min(_USUAL_TOP_K, shifted.shape[-1]))[0][jnp.arange(len(top_k)), top_k - 1]

    def by_bisection() -> jax.Array:
        return -jax.vmap(_least_holding, (0, None, 0))(-shifted, jnp.float32(1), top_k)

    return jax.lax.cond(any_row(top_k > _USUAL_TOP_K), by_bisection, by_selection)


def _least_holding(distances: Row, masses: jax.Array, needed: jax.Array) -> jax.Array:
    """The least distance within which the `needed` mass lies. Floats that are not negative order as their bits do."""

    def halve(_: Any, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        enough = jnp.where(distances <= middle.view(jnp.float32), masses, 0).sum() >= needed
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    return jax.lax.fori_loop(0, 31, halve, (jnp.int32(0), jnp.int32(_INFINITY_BITS)))[1].view(jnp.float32)


def _typical(weights: Row, top_p: jax.Array, min_p: jax.Array, typical_p: jax.Array) -> Row:
    """It needs the entropy of what top-p and min-p leave, so here those cannot wait for the draw."""
    surprise, needed = -jnp.log(weights), top_p * weights.sum()
    edge = _least_holding(surprise, weights, needed)
    inside, at_edge = surprise < edge, surprise == edge
    ahead = jnp.where(inside, weights, 0).sum() + (jnp.cumsum(at_edge) - 1) * weights
    in_nucleus = (top_p == 1) | inside | (at_edge & ((ahead < needed) | (ahead == 0)))
    weights = jnp.where(in_nucleus & (weights >= min_p), weights, 0)
    total = weights.sum()
    distances = jnp.abs(surprise - jnp.where(weights > 0, weights * surprise, 0).sum() / total)
    needed = jnp.maximum(typical_p * total, jnp.finfo(jnp.float32).tiny)
    return jnp.where(distances <= _least_holding(distances, weights, needed), weights, 0)


def _draw_row(
    options: Options, weights: Row, top_p: jax.Array, min_p: jax.Array, key: jax.Array, wanted: jax.Array
) -> jax.Array:
    """Top-p by rejection, which needs no sort.

    The nucleus is the tokens with less than `top_p` of the mass ahead of them. If a draw falls outside it, the whole
    nucleus is ahead of that token, so the next draw is among those only. Each round is fair within the nucleus.
    """
    ahead, end = functools.partial(mass_ahead, weights, options=options), jnp.int32(len(weights))
    nucleus = jnp.where(top_p < 1, top_p * ahead(end, jnp.float32(0)).sum(), jnp.inf)

    def attempt(state: Any) -> Any:
        _, attempts, token, weight, masses = state
        noise = jax.random.gumbel(jax.random.fold_in(key, attempts), (len(masses) + BLOCK,), jnp.float32)
        block = jnp.argmax(jnp.log(masses) + noise[BLOCK:]).astype(jnp.int32)
        ids = block * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)
        candidates = ahead_of(weights.at[ids].get(mode="fill", fill_value=0), ids, token, weight)
        within = jnp.argmax(jnp.log(candidates) + noise[:BLOCK])
        token, weight = ids[within], candidates[within]
        mass = (masses := ahead(token, weight)).sum()
        return (mass >= nucleus) & (mass > 0) & (weight > 0), attempts + 1, token, weight, masses

    # What min-p keeps is all that is ahead of a token past the last, with that weight.
    return jax.lax.while_loop(lambda state: state[0], attempt, (wanted, jnp.int32(0), end, min_p, ahead(end, min_p)))[2]
