"""Changes to activations, for `edits=` and `Model.with_edits`.

`site` is a glob, or several. Every function can narrow its edit, by numbers that may be traced:

    layers: One or a list, among those that `site` matches.
    positions: One, a list, a list for each row, or a slice. A negative one counts from the end of the prompt.
    heads: One or a list.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model.editing import Edit, Positions
from realizar_jax.model.positions import as_indices, as_positions
from realizar_jax.model.sites import Patterns, as_patterns
from realizar_jax.model.values import as_array

__all__ = ["POSITIONS", "ablate", "add", "apply", "replace", "scale"]

POSITIONS = Positions()


class _Where(TypedDict, total=False):
    layers: Any
    positions: Any
    heads: Any


def add(site: Patterns, value: Any, *, strength: Any = 1.0, **where: Unpack[_Where]) -> Edit:
    """Add `strength * value`. The strength is one number, or one for each row. `replace` says what a value may be."""
    strength = _as_numbers("strength", strength).astype(np.float32)
    if strength.ndim > 1:
        raise InputError(f"strength must be one number, or one for each row, not of shape {list(strength.shape)}")
    return _edit(site, _add, {"values": (_as_value(value),), "row_values": (strength,)}, **where)


def replace(site: Patterns, value: Any, **where: Unpack[_Where]) -> Edit:
    """Put `value` in the activation's place.

    It broadcasts against `[batch, tokens, ...]`, and its axis of tokens may follow a list of `positions` instead.
    A mapping such as `.captured` gives each site its own.
    """
    return _edit(site, _replace, {"values": (_as_value(value),)}, **where)


def scale(site: Patterns, factor: Any, **where: Unpack[_Where]) -> Edit:
    """Multiply by `factor`, which broadcasts as in `replace`."""
    return _edit(site, _scale, {"values": (_as_value(factor),)}, **where)


def ablate(site: Patterns, **where: Unpack[_Where]) -> Edit:
    """Set to zero."""
    return _edit(site, _ablate, {}, **where)


def apply(site: Patterns, function: Callable[..., jax.Array], *arguments: Any, **where: Unpack[_Where]) -> Edit:
    """Use `function(activation, *arguments)`, which must be pure and keep the shape `[batch, tokens, ...]`.

    The arguments are pytrees and are traced. Of one that maps names of sites, the function gets this site's entry.
    In the place of `POSITIONS` it gets each token's position.
    """
    if not callable(function):
        raise InputError(f"apply takes a function of the activation, not {type(function).__name__}")
    arrays = jax.tree.map(lambda leaf: _as_numbers("an argument", leaf), arguments)
    return _edit(site, function, {"arguments": arrays}, **where)


def _add(x: jax.Array, value: jax.Array, strength: jax.Array) -> jax.Array:
    return x + strength * value


def _replace(x: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.broadcast_to(value, x.shape)


def _scale(x: jax.Array, factor: jax.Array) -> jax.Array:
    return x * factor


def _ablate(x: jax.Array) -> jax.Array:
    return jnp.zeros(x.shape, jnp.float32)


def _edit(
    site: Patterns,
    function: Callable[..., jax.Array],
    operands: Mapping[str, Any],
    layers: Any = None,
    positions: Any = None,
    heads: Any = None,
) -> Edit:
    return Edit(
        sites=as_patterns(site),
        function=function,
        layers=None if layers is None else as_indices("layers", layers),
        positions=as_positions(positions),
        heads=None if heads is None else as_indices("heads", heads),
        **operands,
    )


def _as_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_numbers(name, each) for name, each in value.items()}
    return _as_numbers("a value", value)


def _as_numbers(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    array = as_array(name, value)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise InputError(f"{name} of an edit must be numbers, not {type(value).__name__}")
    return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))
