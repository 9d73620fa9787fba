"""The pure core: choose each row's first token, then run decode steps. Rows that have ended are masked."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from realizar_jax.generation.results import Finish
from realizar_jax.generation.sampler import Draw
from realizar_jax.generation.sampling import Logits, choose, shift
from realizar_jax.generation.steps import decode_step
from realizar_jax.model.cache import Cache
from realizar_jax.model.model import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rules:
    """How rows choose and when they end. All of it is traced."""

    draw: Draw | None
    eos: Any
    """End tokens, padded with -1."""
    max_new_tokens: Any
    """One for each row."""
    context: Any
    """The most tokens that a row's cache may hold."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rows:
    token: Int32[Array, " batch"]
    """Just chosen, and not in the cache yet. -1 if the row had already ended."""
    logprob: Float32[Array, " batch"]
    lengths: Int32[Array, " batch"]
    finish: Int32[Array, " batch"]


def begin(logits: Logits, position: jax.Array, rules: Rules) -> Rows:
    """The first token of each row, from the logits that follow its prompt."""
    logits = jnp.where((position <= rules.context)[:, None], logits, jnp.nan)
    return _extend(jnp.zeros_like(position), jnp.full_like(position, Finish.RUNNING), logits, position, rules)


def advance(
    model: Model, cache: Cache, rows: Rows, rules: Rules, steps: jax.Array | None, *, width: int
) -> tuple[Cache, Rows, Int32[Array, "batch width"], Float32[Array, "batch width"]]:
    """Run up to `steps` decode steps, until all rows have ended, and give their tokens and log-probabilities.

    With `steps=None` it runs exactly `width`, so that a GPU need not tell the host after each whether to go on.
    """

    def step(state: Any) -> Any:
        index, cache, rows, tokens, logprobs = state
        logits, cache = decode_step(model, rows.token, cache, mask=rows.finish == Finish.RUNNING)
        rows = _extend(rows.lengths, rows.finish, logits, cache.position, rules)
        tokens = jax.lax.dynamic_update_index_in_dim(tokens, rows.token, index, 1)
        logprobs = jax.lax.dynamic_update_index_in_dim(logprobs, rows.logprob, index, 1)
        return index + 1, cache, rows, tokens, logprobs

    def unfinished(state: Any) -> jax.Array:
        index, _, rows, *_ = state
        return index < width if steps is None else (index < steps) & _any(rows.finish == Finish.RUNNING)

    shape = (len(rows.token), width)
    start = (jnp.int32(0), cache, rows, jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32))
    return jax.lax.while_loop(unfinished, step, start)[1:]


def _extend(lengths: jax.Array, finish: jax.Array, logits: Logits, position: jax.Array, rules: Rules) -> Rows:
    """Give each running row its next token. Draws are keyed by position, so they do not depend on how calls are cut."""
    running = finish == Finish.RUNNING
    shifted = shift(logits)
    token = choose(shifted, ~(running[:, None] & jnp.isfinite(shifted)), rules.draw, position)
    chosen = 0 if rules.draw is None else jnp.take_along_axis(shifted, token[:, None], -1)[:, 0]
    logprob = jnp.where(token >= 0, chosen - jnp.log(jnp.exp(shifted).sum(-1)), jnp.nan)
    lengths += token >= 0
    for reason, holds in (
        (Finish.NOT_FINITE, token < 0),
        (Finish.END_TOKEN, (token[:, None] == rules.eos).any(-1)),
        (Finish.LENGTH, lengths >= rules.max_new_tokens),
        (Finish.CONTEXT_FULL, position >= rules.context),
    ):
        finish = jnp.where((finish == Finish.RUNNING) & holds, jnp.int32(reason), finish)
    return Rows(token, jnp.where(running, logprob, 0), lengths, finish)


@jax.custom_batching.custom_vmap
def _any(flags: jax.Array) -> jax.Array:
    return flags.any()


@_any.def_vmap
def _any_of_all_batches(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    """A loop whose condition differs among batches would select between two whole caches at every step."""
    return _any(flags), False
