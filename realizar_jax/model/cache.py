"""The keys and values of the tokens seen so far, as an explicit value."""

import functools
import numbers
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from realizar_jax.errors import InputError
from realizar_jax.model.model import Model
from realizar_jax.ops.attention import CACHE_DTYPES


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    keys: tuple[Float[Array, "batch kv_heads length head_size"], ...]
    """One array for each layer, after the rotation."""
    values: tuple[Float[Array, "batch kv_heads length head_size"], ...]
    position: Int32[Array, " batch"]
    """How many tokens each row holds. Padding takes no room."""

    @property
    def length(self) -> int:
        return self.keys[0].shape[-2]

    def __repr__(self) -> str:
        return f"Cache({len(self.keys)} layers of {self.keys[0].dtype}{list(self.keys[0].shape)}, at {self.position})"


def init_cache(model: Model, batch: int, length: int, *, dtype: DTypeLike | None = None) -> Cache:
    """An empty cache beside the model, with room for `length` tokens in each of `batch` rows.

    It is float32 in exact precision and float16 in fast precision, unless `dtype` says otherwise.
    """
    for name, size in (("batch", batch), ("length", length)):
        if not isinstance(size, numbers.Integral) or size < 1:
            raise InputError(f"a cache's {name} must be a positive integer, not {size!r}")
    dtype = model.cache_dtype if dtype is None else jnp.dtype(dtype)
    if dtype.name not in CACHE_DTYPES:
        raise InputError(f"a cache's dtype must be one of {', '.join(CACHE_DTYPES)}, not {dtype.name}")
    config = model.config
    shape = (int(batch), config.kv_heads, int(length), config.head_size)
    return _zeros(jax.tree.leaves(model.embedding)[0], config.layers, shape, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3), keep_unused=True)
def _zeros(beside: jax.Array, layers: int, shape: tuple[int, ...], dtype: jnp.dtype) -> Cache:
    """`beside` is there for its device, which jit gives to the results."""
    keys, values = (tuple(jnp.zeros(shape, dtype) for _ in range(layers)) for _ in range(2))
    return Cache(keys, values, jnp.zeros(shape[0], jnp.int32))


def check_cache(model: Model, cache: Cache, batch: int) -> None:
    """Refuse a cache that was made for another model or batch."""
    if not isinstance(cache, Cache):
        raise InputError(f"cache must come from init_cache, and is {type(cache).__name__}")
    config = model.config
    found = (len(cache.keys), *cache.keys[0].shape)
    if found != (config.layers, found[1], config.kv_heads, cache.length, config.head_size):
        raise InputError(f"the cache was made for another model: {cache.keys[0].shape} in {len(cache.keys)} layers")
    if found[1] != batch:
        raise InputError(f"the cache has {found[1]} rows and the input has {batch}")
