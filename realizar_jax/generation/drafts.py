"""Guessing the next tokens, from a row's own past or with a smaller model, and how many are worth guessing."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from realizar_jax.errors import InputError
from realizar_jax.generation.choosing import Rows, Rules
from realizar_jax.generation.penalties import penalised
from realizar_jax.generation.rows import any_row
from realizar_jax.generation.steps import Last, decode_step, logits_of, read_chunk
from realizar_jax.model.cache import Cache, init_cache
from realizar_jax.model.model import Model

type Guesses = Int32[Array, "batch most"]
"""Each row's come first, and -1 after them."""
type PerRow = Int32[Array, " batch"]

MOST_GUESSES = 7
CATCH_UP = 16
"""The tokens that a draft model reads at a time within the loop."""
_FIRST_GUESSES = 3
# Of the last tokens that are compared with the past: how many in a row make a match, how many anywhere, which
# bridges a replaced word, and how many make it close.
_COMPARED, _IN_A_ROW, _ANYWHERE, _CLOSE = 8, 2, 6, 7
_MOST_FAILURES = 6  # A row then rests for 31 tokens after each.
VOCABULARY_PADDING = 1024
"""How far two sizes of the same vocabulary may differ."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Draft:
    model: Model | None
    """None looks tokens up."""


def as_draft(draft: Any, model: Model) -> Draft | None:
    if isinstance(draft, Model):
        ours, theirs = model.config.vocab_size, draft.config.vocab_size
        if abs(ours - theirs) > VOCABULARY_PADDING:
            raise InputError(f"a draft model needs the model's own vocabulary of {ours}, and has {theirs} tokens")
        return Draft(draft)
    if draft is not None and not (isinstance(draft, str) and draft == "lookup"):
        raise InputError(f"draft must be 'lookup', a Model or None, not {draft!r}")
    return None if draft is None else Draft(None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Guesser:
    trust: PerRow
    """How many tokens a row guesses next."""
    failures: PerRow
    """Its rounds with no right guess, less those with some."""
    resumes: PerRow
    """The position before which it does not guess."""
    cache: Cache | None
    """The draft model's. It holds only tokens that the model has chosen, and may lag behind."""
    read: PerRow
    """The model's position up to which the draft model has read."""

    def restarted(self, rows: Bool[Array, " batch"]) -> Self:
        failures, resumes, read = (jnp.where(rows, 0, part) for part in (self.failures, self.resumes, self.read))
        trust = jnp.where(rows, _FIRST_GUESSES, self.trust)
        return type(self)(trust, failures, resumes, self.cache and self.cache.emptied(rows), read)

    def judged(self, guessed: PerRow, accepted: PerRow, position: PerRow) -> Self:
        """Right guesses double the next number. Wrong ones halve it, and more and more of them bring longer rests."""
        failed = accepted == 0
        trust = jnp.where(accepted == guessed, 2 * self.trust + 1, (self.trust + accepted) // 2).clip(1, MOST_GUESSES)
        failures = (self.failures + 2 * failed.astype(jnp.int32) - 1).clip(0, _MOST_FAILURES)
        resumes = position + jnp.where(failed, (1 << failures) // 2 - 1, 0)
        new, old = (trust, failures, resumes), (self.trust, self.failures, self.resumes)
        trust, failures, resumes = (jnp.where(guessed > 0, *pair) for pair in zip(new, old, strict=True))
        return replace(self, trust=trust, failures=failures, resumes=resumes)


def start(draft: Draft, beside: Cache) -> Guesser:
    zeros, layout = jnp.zeros_like(beside.position), beside.layout
    shape: dict[str, Any] = {"length": layout.length, "window": layout.window, "sinks": layout.sinks}
    own = None if draft.model is None else init_cache(draft.model, len(zeros), **shape)
    return Guesser(zeros + _FIRST_GUESSES, zeros, zeros, own, zeros)


def wanted(draft: Draft, guesser: Guesser, cache: Cache, rows: Rows, rules: Rules) -> PerRow:
    """How many tokens each row would guess now."""
    room = jnp.minimum(rules.max_new_tokens - rows.lengths, rows.context - cache.position) - 1
    ready = rows.running & (cache.position >= guesser.resumes)
    trust = guesser.trust
    if draft.model is None:
        match = _match(cache, rows.token)
        ready, trust = ready & match.is_found, jnp.where(match.is_close, MOST_GUESSES, trust)
    # A pass with guesses costs every row more, so a few that are ready wait for the others.
    return jnp.where(ready & (2 * ready.sum() >= rows.running.sum()), jnp.minimum(trust, room), 0)


def guess(
    draft: Draft, guesser: Guesser, cache: Cache, rows: Rows, rules: Rules, counts: PerRow
) -> tuple[Guesses, Guesser]:
    if draft.model is not None:
        return _by_model(draft.model, guesser, cache, rows, rules, counts)
    # Past the end of what is known, the tokens since the match are taken to repeat.
    distance = _match(cache, rows.token).distance[:, None]
    ahead = jnp.arange(MOST_GUESSES, dtype=jnp.int32)
    guesses = _tokens_at(cache, rows.token, cache.position[:, None] + 1 - distance + ahead % distance)
    return jnp.where((ahead < counts[:, None]) & (jax.lax.cummin(guesses, 1) >= 0), guesses, -1), guesser


def _tokens_at(cache: Cache, latest: PerRow, slots: jax.Array) -> jax.Array:
    held = jnp.take_along_axis(cache.tokens, slots % cache.length, 1)
    return jnp.where(slots == cache.position[:, None], latest[:, None], held)


class _Match(NamedTuple):
    is_found: Bool[Array, " batch"]
    is_close: Bool[Array, " batch"]
    distance: PerRow
    """How far back it ends. One if there is none."""


def _match(cache: Cache, latest: PerRow) -> _Match:
    """The stretch of the past that is most like the last tokens, the nearest among equals."""
    length, position = cache.length, cache.position[:, None]
    ending = _tokens_at(cache, latest, position - jnp.arange(_COMPARED))
    newest = (position - 1) % length - jnp.arange(length)
    distance = 1 + jnp.where(newest < 0, newest + length, newest)
    # Reduced as floats, for which XLA has vector code.
    unbroken, in_a_row = jnp.ones(cache.tokens.shape, bool), jnp.zeros(cache.tokens.shape, jnp.float32)
    anywhere = in_a_row
    for back in range(_COMPARED):
        same = (jnp.roll(cache.tokens, back, 1) == ending[:, back, None]) & (distance + back <= position)
        unbroken &= same
        in_a_row, anywhere = in_a_row + unbroken, anywhere + same
    close = 2 * _COMPARED
    scores = (in_a_row + anywhere + close * (anywhere >= _CLOSE)) * ((in_a_row >= _IN_A_ROW) | (anywhere >= _ANYWHERE))
    best = scores.max(-1)
    nearest = jnp.where(scores == best[:, None], distance.astype(jnp.float32), length).min(-1)
    return _Match(best > 0, best > close, nearest.astype(jnp.int32))


def catch_up(
    model: Model, guesser: Guesser, cache: Cache, rows: Rows, end: PerRow, last: Last, width: int
) -> tuple[Guesser, Last]:
    """The draft model reads up to `width` more of the model's tokens, before the position `end`."""
    assert guesser.cache is not None
    slots = jnp.maximum(guesser.read, cache.position - cache.length)[:, None] + jnp.arange(width, dtype=jnp.int32)
    tokens, missed = _tokens_at(cache, rows.token, slots), slots < end[:, None]
    known = (tokens >= 0) & (tokens < model.config.vocab_size)
    last, own = read_chunk(model, tokens, missed & known, guesser.cache, last)
    return replace(guesser, cache=own, read=jnp.where(missed, slots + 1, guesser.read[:, None]).max(-1)), last


def _by_model(
    model: Model, guesser: Guesser, cache: Cache, rows: Rows, rules: Rules, counts: PerRow
) -> tuple[Guesses, Guesser]:
    """The draft model reads what it has missed, and then draws with the very keys that will judge its guesses."""
    end, vocab_size = jnp.where(counts > 0, cache.position + 1, 0), model.config.vocab_size
    guesser, last = jax.lax.while_loop(
        lambda state: any_row(state[0].read < end),
        lambda state: catch_up(model, state[0], cache, rows, end, state[1], CATCH_UP),
        (guesser, Last.unread(model, len(counts))),
    )
    assert guesser.cache is not None
    own = guesser.cache

    def drawn(logits: jax.Array, index: Any, active: jax.Array) -> jax.Array:
        if rules.draw is not None and rows.past is not None:
            width = rows.past.prompted.shape[1]
            logits = jnp.pad(logits[:, :width], ((0, 0), (0, max(0, width - vocab_size))), constant_values=-jnp.inf)
            logits = penalised(logits, rules.draw.sampler, rows.past)
        return rules.choose(logits, end + index, active)

    def goes_on(state: Any) -> jax.Array:
        index, guesses, _ = state
        return (index < counts) & (guesses[:, index - 1] >= 0)

    def step(state: Any) -> Any:
        index, guesses, ahead = state
        logits, ahead = decode_step(model, guesses[:, index - 1], ahead, mask=goes_on(state))
        return index + 1, guesses.at[:, index].set(drawn(logits, index, goes_on(state))), ahead

    first = drawn(logits_of(model, last, own.position)[0], 0, counts > 0)
    guesses, before = jnp.full((len(counts), MOST_GUESSES), -1, jnp.int32).at[:, 0].set(first), own.snapshot()
    _, guesses, ahead = jax.lax.while_loop(lambda state: any_row(goes_on(state)), step, (jnp.int32(1), guesses, own))
    return guesses, replace(guesser, cache=ahead.restored(before, jnp.ones_like(counts, bool)))
