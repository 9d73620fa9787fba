"""From logits to tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.errors import InputError, NumericalError
from realizar_jax.generation.sampler import Draw, Sampler, as_draw
from realizar_jax.model.inputs import as_array, is_traced

Logits = Float32[Array, "batch vocab"]
Tokens = Int32[Array, " batch"]

_BLOCK = 128  # A draw picks a block of this many tokens and then one of them, so it needs few random numbers.
_USUAL_TOP_K = 128  # Only a larger `top_k` sorts the vocabulary.


def sample(logits: Any, sampler: Sampler | None = None, key: Any = None) -> jax.Array:
    """A token for each row of `logits` `[batch, vocab]`, or one token for `[vocab]`. No sampler is greedy.

    `key` is one key or one for each row. A logit of minus infinity rules its token out. A row that holds NaN or
    plus infinity, or rules everything out, is an error, and under jit gives -1.
    """
    logits = as_array("logits", logits)
    if logits.ndim not in (1, 2) or logits.size == 0 or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise InputError(f"logits must be floats of shape [batch, vocab], not {logits.dtype}{list(logits.shape)}")
    tokens = _sample(logits, as_draw(sampler, key, logits.size // logits.shape[-1]))
    if not is_traced(tokens) and (np.asarray(tokens) < 0).any():
        raise NumericalError("a row of the logits holds NaN or infinity, or rules out every token")
    return tokens


@jax.jit
def _sample(logits: jax.Array, draw: Draw | None) -> jax.Array:
    shifted = shift(jnp.atleast_2d(logits).astype(jnp.float32))
    tokens = choose(shifted, jnp.isnan(shifted), draw, jnp.zeros(len(shifted), jnp.int32))
    return tokens.reshape(logits.shape[:-1])


def shift(logits: Logits) -> Logits:
    """The logits less their row's largest. A row with no finite largest then holds NaN."""
    return logits - logits.max(-1, keepdims=True)


def choose(
    shifted: Logits, void: Bool[Array, "batch vocab"], draw: Draw | None, counters: Int32[Array, " batch"]
) -> Tokens:
    """Each row's token, or -1 if any of its logits is `void`. The counters tell apart the draws made with one key."""
    # XLA's CPU back end has vector code for the minimum of floats, and none for `argmax` or for integers.
    vocab = shifted.shape[-1]
    ids = jnp.where(shifted == 0, jnp.arange(vocab, dtype=jnp.float32), vocab)
    best = jnp.where(void, -1, ids).min(-1).astype(jnp.int32)
    if draw is None:
        return best
    drawing = (draw.sampler.temperature > 0) & (best >= 0)

    def drawn() -> Tokens:
        tokens = jax.vmap(_draw_row)(_weights(shifted, draw.sampler), draw.sampler, draw.keys(counters), drawing)
        return jnp.where(drawing, tokens, best)

    return jax.lax.cond((draw.sampler.temperature > 0).any(), drawn, lambda: best)


def _weights(shifted: Logits, sampler: Sampler) -> Logits:
    """Probabilities after the temperature and top-k, as shares of the best token's."""
    vocab = shifted.shape[-1]
    top_k = jnp.where(sampler.top_k < vocab, sampler.top_k, 0)[:, None]

    def kth_of(count: int) -> jax.Array:
        return jnp.take_along_axis(jax.lax.top_k(shifted, min(count, vocab))[0], top_k - 1, -1)

    ways = [lambda: jnp.zeros(top_k.shape, jnp.float32), lambda: kth_of(_USUAL_TOP_K), lambda: kth_of(vocab)]
    kth = jax.lax.switch((top_k.max() > jnp.array([0, _USUAL_TOP_K])).sum(), ways)
    temperature = jnp.maximum(sampler.temperature, jnp.finfo(jnp.float32).tiny)[:, None]
    return jnp.where((top_k <= 0) | (shifted >= kth), jnp.exp(shifted / temperature), 0)


def _draw_row(weights: Float32[Array, " vocab"], sampler: Sampler, key: jax.Array, wanted: jax.Array) -> jax.Array:
    """Top-p by rejection, which needs no sort.

    The nucleus is the tokens with less than `top_p` of the mass ahead of them. If a draw falls outside it, the whole
    nucleus is ahead of that token, so the next draw is among those only. Each round is fair within the nucleus.
    """
    blocks = jnp.pad(weights, (0, -len(weights) % _BLOCK)).reshape(-1, _BLOCK)
    ids = jnp.arange(blocks.size, dtype=jnp.int32).reshape(blocks.shape)
    nucleus = jnp.where(sampler.top_p < 1, sampler.top_p * blocks.sum(), jnp.inf)

    def ahead_of(token: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.where((blocks > weight) | ((blocks == weight) & (ids < token)), blocks, 0)

    def attempt(state: Any) -> Any:
        _, attempts, token, weight = state
        candidates = jnp.where(blocks >= sampler.min_p, ahead_of(token, weight), 0)
        noise = jax.random.gumbel(jax.random.fold_in(key, attempts), (len(blocks) + _BLOCK,), jnp.float32)
        block = jnp.argmax(jnp.log(candidates.sum(-1)) + noise[_BLOCK:])
        within = jnp.argmax(jnp.log(candidates[block]) + noise[:_BLOCK])
        token, weight = ids[block, within], candidates[block, within]
        mass = ahead_of(token, weight).sum()
        return (mass >= nucleus) & (mass > 0) & (weight > 0), attempts + 1, token, weight

    start = (wanted, jnp.int32(0), jnp.int32(0), jnp.float32(0))
    return jax.lax.while_loop(lambda state: state[0], attempt, start)[2]
