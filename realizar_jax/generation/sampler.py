"""The settings of a draw, and the keys that it uses."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model.inputs import as_array, is_traced

# Each field's type, what it must be, and the test of that.
_FIELDS: dict[str, tuple[Any, str, Any]] = {
    "temperature": (np.float32, "a finite number, 0 or more", lambda x: (x >= 0) & (x <= np.finfo(np.float32).max)),
    "top_k": (np.int32, "an integer from 0 to 2**31 - 1", lambda x: (x >= 0) & (x < 2**31)),
    "top_p": (np.float32, "above 0 and at most 1", lambda x: (x > 0) & (x <= 1)),
    "min_p": (np.float32, "from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
}


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Sampler:
    """How to draw a token. The fields apply in order, and each is a number or one number for each row.

    They are traced values, so new ones compile nothing.
    """

    temperature: Any = 1.0
    """Divides the logits. 0 takes the most likely token."""
    top_k: Any = 0
    """Keeps this many of the most likely tokens, and any that tie with the last. 0 keeps all."""
    top_p: Any = 1.0
    """Of those, keeps the fewest that hold this share of their probability."""
    min_p: Any = 0.0
    """Of those, keeps the ones at least this many times as likely as the best."""

    def __post_init__(self) -> None:
        for name, (dtype, rule, holds) in _FIELDS.items():
            given = getattr(self, name)
            value = as_array(name, given)
            if value.ndim > 1:
                raise InputError(f"{name} must be a number or one for each row, not of shape {value.shape}")
            kinds = (jnp.integer,) if dtype is np.int32 else (jnp.integer, jnp.floating)
            typed = any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
            if not typed or not (is_traced(value) or holds(np.asarray(value)).all()):
                raise InputError(f"{name} must be {rule}, not {given if is_traced(value) else value.tolist()!r}")
            if not is_traced(value):
                value = np.asarray(value, np.int64 if dtype is np.int32 else np.float64)
                value = value if value.ndim else value.item()
            object.__setattr__(self, name, value)

    def for_rows(self, rows: int) -> Self:
        """The same sampler with a `[rows]` array in every field."""
        columns = []
        for name, (dtype, *_) in _FIELDS.items():
            value = getattr(self, name)
            if np.shape(value) not in ((), (rows,)):
                raise InputError(f"{name} has {len(value)} values for {rows} rows")
            xp = jnp if is_traced(value) else np
            columns.append(xp.broadcast_to(xp.asarray(value, dtype), (rows,)))
        return self.tree_unflatten(None, columns)

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [getattr(self, name) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, values: Any) -> Self:
        """Skips the checks, because JAX rebuilds pytrees round axes, shapes and placeholders."""
        sampler = object.__new__(cls)
        vars(sampler).update(zip(_FIELDS, values, strict=True))
        return sampler


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Draw:
    """A sampler with a value for each row, and a typed key or one for each row."""

    sampler: Sampler
    key: jax.Array

    def keys(self, counters: jax.Array) -> jax.Array:
        """A key for each row. A row with its own key draws as it would in a batch of one."""
        fold = jnp.vectorize(jax.random.fold_in)
        rows = jnp.arange(len(counters))
        return fold(fold(self.key, jnp.zeros_like(rows) if self.key.ndim else rows), counters)


def as_draw(sampler: Sampler | None, key: Any, rows: int) -> Draw | None:
    """Check a sampler and its key against the batch. None stands for greedy."""
    if sampler is None:
        return None
    if not isinstance(sampler, Sampler):
        raise InputError(f"sampler must be a Sampler or None, not {type(sampler).__name__}")
    sampler = sampler.for_rows(rows)
    if key is not None:
        return Draw(sampler, _as_key(key, rows))
    if is_traced(sampler.temperature) or sampler.temperature.any():
        raise InputError("a sampler that draws needs a key, such as key=jax.random.key(0)")
    return None


def _as_key(key: Any, rows: int) -> jax.Array:
    try:
        key = jnp.stack(key) if isinstance(key, list | tuple) else key
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
    except (AttributeError, TypeError, ValueError):
        raise InputError("key must come from jax.random.key or jax.random.PRNGKey") from None
    if key.shape not in ((), (rows,)):
        raise InputError(f"key must be one key or one for each of {rows} rows, not of shape {key.shape}")
    return key
