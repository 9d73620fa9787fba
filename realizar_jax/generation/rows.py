"""Values that belong to the rows of a batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model.values import is_traced


def for_each_row(name: str, value: Any, prompts: int, samples: int = 1, *, item_axes: int = 0) -> Any:
    """An item for every row, from one item, or one for each prompt, or one for each of its samples too."""
    xp, rows = jnp if is_traced(value) else np, prompts * samples
    value = xp.asarray(value)
    if value.ndim == item_axes:
        return xp.broadcast_to(value, (rows, *value.shape))
    if value.ndim > item_axes + 1 or len(value) not in (prompts, rows):
        wanted = f"{rows} rows" if samples == 1 else f"{prompts} prompts of {samples} samples"
        raise InputError(f"{name} has {len(value)} values for {wanted}")
    return value if len(value) == rows else xp.repeat(value, samples, 0)


@jax.custom_batching.custom_vmap
def any_row(flags: jax.Array) -> jax.Array:
    """Under vmap, any of all batches. A loop or branch that differed among them would copy caches or run both ways."""
    return flags.any()


@any_row.def_vmap
def _any_of_all_batches(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_row(flags), False
