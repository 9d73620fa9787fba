"""The pure core: decode steps for a batch of rows. Those that have ended are masked."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.generation import drafts
from realizar_jax.generation.choosing import Choices, Reading, Rows, Rules, begin, extend
from realizar_jax.generation.drafts import Draft, Guesser
from realizar_jax.generation.recording import blank_record
from realizar_jax.generation.rows import any_row
from realizar_jax.model.cache import Cache
from realizar_jax.model.forward import Output, forward
from realizar_jax.model.model import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class State:
    cache: Cache
    rows: Rows
    guesser: Guesser | None


class Progress(NamedTuple):
    """What one call added, and how the rows stand after it."""

    choices: Choices
    finish: Any
    guessed: Any = 0
    accepted: Any = 0


class _Taken(NamedTuple):
    """The rows, and their tokens since the call began at the lengths `first`."""

    rows: Rows
    choices: Choices
    first: jax.Array

    def extended(self, output: Output, index: Any, position: jax.Array, active: jax.Array, rules: Rules) -> "_Taken":
        """With the token that follows the one at `index` of a pass."""
        captured = jax.tree.map(lambda array: array[:, index, None], output.captured)
        rows, step = extend(self.rows, output.logits[:, index], captured, position, active, rules)
        return _Taken(rows, self.choices.with_step(step, self.rows.lengths - self.first, active), self.first)


class _Loop(NamedTuple):
    passes: jax.Array
    cache: Cache
    taken: _Taken
    guesser: Any
    guessed: jax.Array
    accepted: jax.Array


def advance(
    model: Model, draft: Draft | None, state: State, rules: Rules, passes: jax.Array | None, *, width: int
) -> tuple[State, Progress]:
    """Run the model up to `passes` times, or until all rows have ended. No row may get more than `width` tokens.

    With `passes=None` it runs exactly `width`, so that a GPU need not tell the host after each whether to go on.
    """

    def unfinished(loop: _Loop) -> jax.Array:
        return loop.passes < width if passes is None else (loop.passes < passes) & any_row(loop.taken.rows.running)

    def step(loop: _Loop) -> _Loop:
        rows = loop.taken.rows
        output = forward(model, rows.token[:, None], loop.cache, mask=rows.running[:, None], capture=rules.captures)
        taken = loop.taken.extended(output, 0, output.cache.position, rows.running, rules)
        return loop._replace(passes=loop.passes + 1, cache=output.cache, taken=taken)

    def steps_then_guesses(draft: Draft, loop: _Loop) -> _Loop:
        """Two loops and not a branch, in which XLA would copy the cache."""

        def guessing(loop: _Loop) -> jax.Array:
            return any_row(drafts.wanted(draft, loop.guesser, loop.cache, loop.taken.rows, rules) > 0)

        loop = jax.lax.while_loop(lambda loop: unfinished(loop) & ~guessing(loop), step, loop)
        speculate = functools.partial(_speculate, model, draft, rules)
        return jax.lax.while_loop(lambda loop: unfinished(loop) & guessing(loop), speculate, loop)

    zero, first = jnp.int32(0), state.rows.lengths
    record = blank_record(model.config, rules.captures, len(first), state.cache.length, np)
    taken = _Taken(state.rows, Choices.blank(len(first), width, rules.top, record), first)
    body = step if draft is None else functools.partial(steps_then_guesses, draft)
    end = jax.lax.while_loop(unfinished, body, _Loop(zero, state.cache, taken, state.guesser, zero, zero))
    rows, choices, _ = end.taken
    return State(end.cache, rows, end.guesser), Progress(choices, rows.finish, end.guessed, end.accepted)


def _speculate(model: Model, draft: Draft, rules: Rules, loop: _Loop) -> _Loop:
    """One pass over each row's token and its guesses.

    Every token is then chosen just as it would be without them, and a guess is right if it is that token.
    """
    before, rows = loop.cache.snapshot(), loop.taken.rows
    counts = drafts.wanted(draft, loop.guesser, loop.cache, rows, rules)
    guesses, guesser = drafts.guess(draft, loop.guesser, loop.cache, rows, rules, counts)
    tokens = jnp.hstack([rows.token[:, None], jnp.where(guesses < model.config.vocab_size, guesses, -1)])
    mask = rows.running[:, None] & (jax.lax.cummin(tokens, 1) >= 0)
    output = forward(model, tokens, loop.cache, mask=mask, capture=rules.captures)
    following = jnp.where(mask, tokens, -1)[:, 1:]

    def take(taking: Any) -> Any:
        index, active, taken = taking
        taken = taken.extended(output, index, before.position + index + 1, active, rules)
        right = taken.rows.token == following.at[:, index].get(mode="fill", fill_value=-1)
        return index + 1, active & taken.rows.running & right, taken

    *_, taken = jax.lax.while_loop(lambda taking: any_row(taking[1]), take, (jnp.int32(0), rows.running, loop.taken))
    kept = taken.rows.lengths - rows.lengths
    guessed, accepted = mask[:, 1:].sum(-1, dtype=jnp.int32), jnp.maximum(kept - 1, 0)
    if output.cache.is_recurrent:
        wrong = accepted < guessed
        cache = _read_again(model, output.cache.restored(before, wrong), tokens, jnp.where(wrong, kept, 0))
    else:
        cache = output.cache.cut(before.position + kept, before.tokens)
    # A row that meant to guess and could not has failed too, or it would try again at every token.
    guesser = guesser.judged(counts, accepted, cache.position)
    return _Loop(
        loop.passes + 1,
        cache,
        taken,
        guesser,
        loop.guessed + guessed.sum(dtype=jnp.int32),
        loop.accepted + accepted.sum(dtype=jnp.int32),
    )


def _read_again(model: Model, cache: Cache, tokens: jax.Array, counts: jax.Array) -> Cache:
    """Recurrent state cannot give back the wrong guesses alone. The loop runs at most once."""
    mask = jnp.arange(tokens.shape[1]) < counts[:, None]

    def read(state: Any) -> Any:
        return jnp.bool_(False), forward(model, tokens, state[1], mask=mask, logits="none").cache

    return jax.lax.while_loop(lambda state: state[0], read, (any_row(mask), cache))[1]


def admit(
    model: Model, state: State, staged: Cache, reading: Reading, rules: Rules, source: jax.Array, slot: jax.Array
) -> tuple[State, Progress]:
    """Begin one row, whose prompt is that `source` row of a `staged` cache, in the place of one that has ended."""
    cache, reading = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, source, 1), (staged, reading))
    rows, first = begin(model, reading, rules)
    progress = Progress(first, rows.finish)
    cache, rows = jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, slot, 0),
        (state.cache, state.rows),
        (cache, rows),
    )
    return State(cache, rows, state.guesser and state.guesser.restarted(jnp.arange(len(rows.token)) == slot)), progress
