"""Which activations to keep, and how much of each."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from realizar_jax.errors import InputError
from realizar_jax.model.config import Config
from realizar_jax.model.positions import Tokens, as_positions
from realizar_jax.model.sites import Patterns, all_sites, as_patterns, matching
from realizar_jax.model.values import select_tokens, where_rows


@jax.tree_util.register_pytree_node_class
class Capture:
    """Part of some sites, where a bare name keeps the whole.

    Args:
        sites: A glob, or several.
        positions: An integer, a list or range, or a list for each row. The axis of tokens then holds just these.
        reduce: A pure function of each site's array, which runs on the device. What it gives is kept.
    """

    def __init__(
        self, sites: Patterns, positions: Any = None, reduce: Callable[[jax.Array], Any] | None = None
    ) -> None:
        if isinstance(positions, slice):
            raise InputError("a capture needs a known number of positions: pass a range, such as range(-3, 0)")
        if not (reduce is None or callable(reduce)):
            raise InputError(f"reduce must be a function of an array, not {reduce!r}")
        self.sites, self.positions, self.reduce = as_patterns(sites), as_positions(positions), reduce

    def kept(self, x: jax.Array, tokens: Tokens) -> Any:
        present = tokens.real
        if self.positions is not None:
            if len(self.positions) not in (1, len(x)):
                raise InputError(f"a capture has positions for {len(self.positions)} rows, and there are {len(x)}")
            found = tokens.among(self.positions)
            x, present = select_tokens(x, found.argmax(1)), found.any(1)
        x = where_rows(present, x, jnp.zeros_like(x))
        return x if self.reduce is None else self.reduce(x)

    def tree_flatten(self) -> tuple[tuple[Any], tuple[Any, ...]]:
        return (self.positions,), (self.sites, self.reduce)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any]) -> Self:
        capture = object.__new__(cls)
        (capture.sites, capture.reduce), (capture.positions,) = static, children
        return capture

    def __repr__(self) -> str:
        return f"Capture({self.sites}, positions={self.positions}, reduce={self.reduce})"


type Captures = tuple[Capture, ...]
type Wanted = str | Capture | Iterable[str | Capture]
"""What `capture=` takes."""


def as_captures(wanted: Wanted) -> Captures:
    items = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    return tuple(item if isinstance(item, Capture) else Capture([item]) for item in items)


def by_site(config: Config, captures: Captures) -> dict[str, Capture]:
    """Where two speak of one site, the later counts."""
    return {name: capture for capture in captures for name in matching(config, capture.sites)}


def in_order(config: Config, captured: Mapping[str, Any]) -> dict[str, Any]:
    """jit would sort a plain dict, and put layer 10 before layer 2."""
    return OrderedDict((name, captured[name]) for name in all_sites(config) if name in captured)
