"""Values that may be on the host, on a device, or being traced."""

import numbers
import operator
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.ops.mesh import shardings


def is_traced(*trees: Any) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def under_jit() -> bool:
    """There even a constant becomes a tracer, which catches a call whose arguments are all closed over."""
    return is_traced(jax.device_put(np.int32(0)))


def refuse_tracing(name: str, instead: str, *arguments: Any) -> None:
    if under_jit() or is_traced(*arguments):
        raise InputError(f"{name} needs the host: under jit, use {instead}")


def as_array(name: str, value: Any) -> Any:
    """Host values stay NumPy, so that a huge id is seen before it is cut to 32 bits."""
    if isinstance(value, jax.Array):
        return value
    try:
        return jax.numpy.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError):
        raise InputError(f"the rows of {name} differ in length: pad them and pass a mask") from None


def as_count(name: str, value: Any, least: int = 1, most: int = 2**30) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a static integer from {least} to {most:,}, not {value!r}")
    return int(value)


def bucket(size: int, smallest: int) -> int:
    """The next power of two, so that many sizes share one compiled program."""
    return max(smallest, 1 << (size - 1).bit_length())


def readable[Tree](result: Tree, mesh: jax.sharding.Mesh | None) -> Tree:
    """A host can read an array only if it has all of it. Under jit, a result stays as it is split."""
    is_spread = mesh and mesh.is_multi_process and not is_traced(result)
    return jax.device_put(result, shardings(result, mesh)) if mesh and is_spread else result


def signature(tree: Any) -> Hashable:
    """All but the values."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(operator.attrgetter("shape", "dtype"), leaves)


def select_rows(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)


def select_tokens(tree: Any, columns: jax.Array) -> Any:
    """Of arrays `[batch, tokens, ...]`, the tokens `columns[batch, count]` of each row."""
    return jax.tree.map(lambda array: array[jax.numpy.arange(len(columns))[:, None], columns], tree)


def where_rows(chosen: jax.Array, new: Any, old: Any) -> Any:
    """Of two pytrees, the chosen rows of the first and the other rows of the second. `chosen` may have more axes."""
    return jax.tree.map(
        lambda a, b: jax.numpy.where(chosen.reshape(*chosen.shape, *[1] * (a.ndim - chosen.ndim)), a, b), new, old
    )
