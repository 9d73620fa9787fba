"""Checks of what users pass in. Shapes are always checked, and values whenever they are not being traced."""

from typing import Any

import jax
import numpy as np

from realizar_jax.errors import InputError, NumericalError
from realizar_jax.model.cache import Cache
from realizar_jax.model.config import Config


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def as_array(name: str, value: Any) -> Any:
    """Host values stay NumPy, so that a huge id is seen before it is cut to 32 bits."""
    if isinstance(value, jax.Array):
        return value
    try:
        return jax.numpy.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError):
        raise InputError(f"the rows of {name} differ in length: pad them and pass a mask") from None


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
    if is_traced(cache.position, mask):
        return
    held, new = np.asarray(cache.position), np.asarray(mask).sum(-1)
    if held.min() < 0:
        raise InputError(f"a cache's position cannot be {held.min()}")
    row = np.argmax(held + new)
    if held[row] + new[row] > cache.length:
        raise InputError(f"{new[row]} tokens do not fit in a cache of {cache.length} that holds {held[row]}")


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


def check_finite(values: jax.Array) -> None:
    if not is_traced(values) and not is_traced(finite := _all_finite(values)) and not finite:
        raise NumericalError("the logits are not finite: a weight or an input holds NaN, or an activation overflowed")


@jax.jit
def _all_finite(values: jax.Array) -> jax.Array:
    return jax.numpy.isfinite(values).all()
