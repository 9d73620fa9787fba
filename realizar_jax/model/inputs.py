"""Checks of what users pass in. Shapes are always checked, and values whenever they are not being traced."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from realizar_jax.errors import InputError, NumericalError
from realizar_jax.model.cache import Cache
from realizar_jax.model.capture import Capture
from realizar_jax.model.config import Config
from realizar_jax.model.editing import Edit
from realizar_jax.model.positions import Span, check_indices
from realizar_jax.model.values import as_array, is_traced


def as_integers(name: str, value: Any) -> Any:
    array = as_array(name, value)
    if array.size == 0:
        raise InputError(f"{name} is empty: a model needs at least one token")
    if array.ndim != 2 or not np.issubdtype(array.dtype, np.integer):
        raise InputError(f"{name} must be integers of shape [batch, tokens], not {array.dtype}{list(array.shape)}")
    return array


def as_mask(mask: Any, shape: tuple[int, ...]) -> Any:
    if mask is None:
        return np.ones(shape, bool)
    mask = as_array("mask", mask)
    if mask.shape != shape:
        raise InputError(f"mask has shape {mask.shape} and the tokens have {shape}")
    # An additive mask is zero on real tokens, so reading it as true and false would invert it.
    if not is_traced(mask) and not np.isin(mask, (0, 1)).all():
        raise InputError("mask must be true or 1 on real tokens, and false or 0 on padding")
    return mask.astype(bool)


def check_ids(tokens: Any, mask: Any, vocab_size: int) -> None:
    if is_traced(tokens, mask):
        return
    ids = np.asarray(tokens)[np.asarray(mask)]
    if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise InputError(f"token id {unknown[0]} is outside the vocabulary of {vocab_size}")


def check_room(cache: Cache, mask: Any) -> None:
    if not is_traced(mask):
        check_counts(cache, np.asarray(mask).sum(-1))


def check_counts(cache: Cache, new: np.ndarray) -> None:
    """`new` says how many tokens each row is to take."""
    if is_traced(cache.position, limit := cache.limit):
        return
    held, limit = np.asarray(cache.position), np.broadcast_to(limit, new.shape)
    if held.min() < 0:
        raise InputError(f"a cache's position cannot be {held.min()}")
    row = np.argmax(held + new - limit)
    if held[row] + new[row] > limit[row]:
        why = " (it was begun with LongRoPE's short divisors)" if limit[row] < cache.length else ": see `.grown`"
        raise InputError(f"{new[row]} tokens do not fit in a cache of {limit[row]} that holds {held[row]}{why}")


def check_positions(config: Config, cache: Cache | None, mask: Any, positions: Any) -> None:
    """Learned positions end with their table. Rotary ones go on."""
    held = 0 if cache is None else cache.position
    if config.rope_base is not None or is_traced(held, mask, positions):
        return
    if positions is None:
        positions = np.asarray(held)[..., None] + np.asarray(mask).cumsum(-1) - 1
    used = np.asarray(positions)[np.asarray(mask)]
    if (unknown := used[(used < 0) | (used >= config.context_length)]).size:
        raise InputError(f"position {unknown[0]} is outside the {config.context_length} that this model has learned")


def check_chosen(choosers: Iterable[Capture | Edit], ends: Any, first: Any = 0, more: Any = 0) -> None:
    """Each position that they list must be in some row, which is read from `first` to its end and `more` beyond."""
    for chooser in choosers:
        if chooser.positions is not None and not is_traced(ends, first):
            end, start = np.max(np.asarray(ends), initial=0), np.min(np.asarray(first))
            check_indices("position", chooser.positions, end, start, np.max(np.asarray(ends) + more, initial=0))


def check_scored(edits: Iterable[Edit]) -> None:
    """A generation's `slice(-1, None)` would look as if it had worked."""
    for edit in edits:
        first = edit.positions.start if isinstance(edit.positions, Span) else edit.positions
        if edit.frame is None and first is not None and not is_traced(first) and np.unique(first).tolist() == [-1]:
            raise InputError(
                "an edit of the last token alone changes no score: count its positions from the start, as in "
                "slice(len(prompt) - 1, None), or use score_continuations"
            )


def check_finite(values: jax.Array) -> None:
    if not is_traced(values) and not is_traced(finite := _all_finite(values)) and not finite:
        raise NumericalError("the logits are not finite: a weight or an input holds NaN, or an activation overflowed")


@jax.jit
def _all_finite(values: jax.Array) -> jax.Array:
    return jax.numpy.isfinite(values).all()
