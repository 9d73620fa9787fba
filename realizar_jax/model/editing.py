"""An edit as a pytree, and what it does to one site. `edits.py` has the functions that make them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from realizar_jax.errors import InputError
from realizar_jax.model.config import Config
from realizar_jax.model.positions import Span, Tokens, check_indices, is_among
from realizar_jax.model.sites import all_sites, matching
from realizar_jax.model.values import is_traced, where_rows
from realizar_jax.weights.packed import static


@jax.tree_util.register_static
@dataclass(frozen=True)
class Positions:
    """Stands among a function's arguments for each token's position, `[batch, tokens]`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Frame:
    """For prompts that are read in pieces and then continued: the prompt of each row of a pass, and its end."""

    prompts: Int32[Array, " batch"]
    ends: Int32[Array, " batch"]
    count: int | None = static()
    """Of all prompts. None if no edit needs it, so that it compiles nothing."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Edit:
    """`function(activation, *values, *arguments)` takes the place of the chosen part of each site.

    Only the sites and the function are static, so other numbers, positions, layers and heads compile nothing.
    """

    sites: tuple[str, ...] = static()
    function: Callable[..., jax.Array] = static()
    values: tuple[Any, ...] = ()
    """Each broadcasts against the site, or maps names of sites to such arrays."""
    row_values: tuple[Any, ...] = ()
    """Each is one number, or one for each row."""
    arguments: tuple[Any, ...] = ()
    """Passed as they are."""
    layers: Any = None
    positions: Any = None
    heads: Any = None
    frame: Frame | None = None

    def check(self, config: Config) -> None:
        found = matching(config, self.sites)
        check_indices("layer", self.layers, config.layers)
        mappings = (each for each in self.arguments if isinstance(each, Mapping))
        by_site = [*self.values, *(each for each in mappings if each.keys() & all_sites(config).keys())]
        for name, site in found.items():
            if self.layers is not None and site.layer is None:
                raise InputError(f"an edit chooses layers, and {name} is in none")
            if self.heads is not None and not site.has_heads:
                raise InputError(f"an edit chooses heads, and {name} has none: see attention.heads")
            check_indices("head", self.heads, site.shape[0])
            if any(isinstance(value, Mapping) and name not in value for value in by_site):
                raise InputError(f"an edit has values for some sites, and none for {name}")
            if site.part == "mlp.choice":
                for chosen in self.at(name).values:
                    check_indices("expert", chosen, 0, stop=config.experts)
        if self.layers is not None and not is_traced(self.layers):
            missed = set(np.ravel(self.layers) % config.layers) - {site.layer for site in found.values()}
            if missed:
                raise InputError(f"an edit chooses layer {min(missed)}, and none of its sites is there: use layers.*")

    def at(self, name: str) -> Self:
        """For one site. It keeps no name, so that layers that are edited alike are traced once."""

        def own(items: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(item[name] if isinstance(item, Mapping) and name in item else item for item in items)

        return replace(self, sites=(), values=own(self.values), arguments=own(self.arguments))

    def applied(self, x: jax.Array, part: str, tokens: Tokens, layer: jax.Array, layers: int) -> jax.Array:
        if frame := self.frame:
            shape = (frame.count or 1, 1)
            tokens = replace(tokens, rows=frame.prompts[tokens.rows], ends=frame.ends[tokens.rows], shape=shape)
        chosen, turns = self._chosen(tokens)
        values = [self._for_tokens(value, x, part, tokens, turns) for value in self.values]
        if wrong := [v.size for v in self.row_values if v.size not in (1, tokens.shape[0])]:
            raise InputError(f"an edit's strength of {wrong[0]} numbers does not fit {tokens.shape[0]} rows or prompts")
        row_values = [self._for_tokens(v.reshape(-1, *[1] * (x.ndim - 1)), x, part, tokens) for v in self.row_values]

        def change(x: jax.Array, slots: jax.Array) -> jax.Array:
            arguments = (slots if isinstance(each, Positions) else each for each in self.arguments)
            changed = jnp.asarray(self.function(x, *values, *row_values, *arguments))
            if changed.shape != x.shape:
                why = "; here it is given one token of one row at a time" * bool(self.frame)
                raise InputError(f"an edit of {part} must keep its shape {x.shape}, and gave {changed.shape}{why}")
            return changed

        if self.frame and not values:  # A user's function must not see how the work is cut up and padded.
            each_token = (array.reshape(-1, 1, 1, *array.shape[2:]) for array in (x, tokens.slots))
            changed = jax.vmap(change)(*each_token).reshape(x.shape)
        else:
            changed = change(x, tokens.slots)
        if jnp.issubdtype(x.dtype, jnp.integer) and not jnp.issubdtype(changed.dtype, jnp.integer):
            raise InputError(f"{part} holds the numbers of experts, and an edit gave {changed.dtype}")
        if self.layers is not None:
            chosen &= is_among(layer, self.layers, layers)
        if self.heads is not None:
            chosen = chosen[..., None] & is_among(jnp.arange(x.shape[2]), self.heads, x.shape[2])
        return where_rows(chosen, changed.astype(x.dtype), x)

    def _chosen(self, tokens: Tokens) -> tuple[jax.Array, jax.Array | None]:
        """Which tokens change, and with a list of positions, each one's place in it."""
        if self.positions is None:
            return tokens.real, None
        if isinstance(self.positions, Span):
            return tokens.within(self.positions), None
        if len(self.positions) not in (1, tokens.shape[0]):
            raise InputError(f"an edit has positions for {len(self.positions)} rows, and there are {tokens.shape[0]}")
        found = tokens.among(self.positions)
        return found.any(-1), found.argmax(-1) if found.size else None

    def _for_tokens(
        self, value: jax.Array, x: jax.Array, part: str, tokens: Tokens, turns: jax.Array | None = None
    ) -> jax.Array:
        shape = (1,) * (x.ndim - value.ndim) + value.shape
        columns = {tokens.shape[1]: tokens.columns} | ({} if turns is None else {self.positions.shape[1]: turns})
        allowed = [(1, tokens.shape[0]), (1, *columns), *((1, size) for size in x.shape[2:])]
        if len(shape) != x.ndim or any(size not in sizes for size, sizes in zip(shape, allowed, strict=True)):
            wanted = ", ".join(" or ".join(map(str, sorted(set(sizes)))) for sizes in allowed)
            raise InputError(
                f"an edit's value of shape {list(value.shape)} does not fit {part}, which takes [{wanted}]"
                + "; in generation, the second axis is 1 or follows a list of `positions`" * bool(self.frame)
            )
        if shape[:2] == (1, 1):
            return value.reshape(shape)
        row, column = tokens.rows if shape[0] > 1 else 0, columns[shape[1]] if shape[1] > 1 else 0
        return jnp.reshape(value, shape)[row, column]

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", "function").lstrip("_")
        return f"Edit({name}, {', '.join(map(repr, self.sites))})"


type Edits = Edit | Iterable[Edit]
"""What `edits=` takes."""


def as_edits(given: Edits, config: Config) -> tuple[Edit, ...]:
    edits = tuple(given) if isinstance(given, Iterable) else (given,)
    for edit in edits:
        if not isinstance(edit, Edit):
            raise InputError(f"an edit is made by a function of `realizar_jax.edits`, and is not {type(edit).__name__}")
        edit.check(config)
    return edits


def framed(edits: tuple[Edit, ...], prompts: Any, ends: Any) -> tuple[Edit, ...]:
    """For a pass whose rows belong to these `prompts`. `ends` has the slot after the last token of every prompt."""

    def differs_by_row(edit: Edit) -> bool:
        listed = None if isinstance(edit.positions, Span) else edit.positions
        arrays = jax.tree.leaves((edit.values, listed))
        return any(array.ndim > 1 and len(array) > 1 for array in arrays) or any(v.size > 1 for v in edit.row_values)

    prompts = prompts.astype(jnp.int32)
    return tuple(
        replace(
            edit, frame=Frame(prompts, ends.take(prompts, mode="clip"), len(ends) if differs_by_row(edit) else None)
        )
        for edit in edits
    )
