"""Choosing tokens by their positions. A position counts a row's real tokens, and a negative one counts from its end."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from realizar_jax.errors import InputError
from realizar_jax.model.values import as_array, is_traced
from realizar_jax.weights.packed import static

_FURTHEST = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Tokens:
    """Where each token of a pass stands. The arrays can be cut up or gathered along with the activations."""

    rows: Int32[Array, "batch tokens"]
    columns: Int32[Array, "batch tokens"]
    slots: Int32[Array, "batch tokens"]
    """-1 on padding."""
    ends: Int32[Array, "batch tokens"]
    """The slot after its row's last."""
    shape: tuple[int, ...] = static()
    """Of the whole pass."""

    @classmethod
    def at(cls, slots: Int32[Array, "batch tokens"]) -> Self:
        rows, columns = jnp.indices(slots.shape, jnp.int32)
        return cls(rows, columns, slots, jnp.broadcast_to(slots.max(-1, keepdims=True) + 1, slots.shape), slots.shape)

    @property
    def real(self) -> Bool[Array, "batch tokens"]:
        return self.slots != -1  # A spoilt row has other negative slots, and its NaN must show.

    def among(self, positions: Int32[Array, "rows count"]) -> Bool[Array, "batch tokens count"]:
        """Which of the positions each token has."""
        own = positions if len(positions) == 1 else jnp.asarray(positions)[self.rows]
        return (self.slots[..., None] == _from_start(own, self.ends[..., None])) & self.real[..., None]

    def within(self, span: "Span") -> Bool[Array, "batch tokens"]:
        start, stop = (_from_start(bound, self.ends) for bound in span)
        return (self.slots >= start) & (self.slots < stop) & self.real


class Span(NamedTuple):
    """A slice whose bounds can be traced."""

    start: Any
    stop: Any


def as_indices(name: str, given: Any, most_axes: int = 1) -> Any:
    """int32, with exactly that many axes."""
    array = as_array(name, given)
    array = array if array.size else array.astype(np.int32)
    if array.ndim > most_axes or not np.issubdtype(array.dtype, np.integer):
        raise InputError(f"{name} must be an integer or a list of integers, not {array.dtype}{list(array.shape)}")
    if not is_traced(array):
        array = np.asarray(array, np.int64).clip(-_FURTHEST, _FURTHEST)
    return array.astype(np.int32).reshape((1,) * (most_axes - array.ndim) + array.shape)


def as_positions(given: Any) -> Any:
    """None for all, a `Span` for a slice, and otherwise `[1, count]` or `[rows, count]`."""
    if not isinstance(given, slice):
        return None if given is None else as_indices("positions", given, most_axes=2)
    if given.step is not None:
        raise InputError("a slice of positions has no step: pass a range")
    bounds = (0 if given.start is None else given.start, _FURTHEST if given.stop is None else given.stop)
    return Span(*(as_indices("a slice's bound", bound, most_axes=0) for bound in bounds))


def check_indices(name: str, indices: Any, count: Any, first: Any = 0, stop: Any = None) -> None:
    """Negative ones count back from `count`. All must lie from `first` up to `stop`, unless they are traced."""
    if indices is None or isinstance(indices, Span) or is_traced(indices):
        return
    indices, stop = np.asarray(indices), count if stop is None else stop
    if (outside := indices[(indices >= stop) | (np.where(indices < 0, indices + count, indices) < first)]).size:
        raise InputError(f"there is no {name} {outside[0]} here: they go from {first} to {stop - 1}")


def is_among(index: Any, indices: jax.Array, count: int) -> jax.Array:
    return (jnp.asarray(index)[..., None] == _from_start(indices, count)).any(-1)


def _from_start(indices: Any, count: Any) -> jax.Array:
    return jnp.where(indices < 0, indices + count, indices)
