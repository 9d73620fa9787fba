"""What the model remembers of the tokens seen so far, as an explicit value."""

import functools
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from realizar_jax.errors import InputError
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.ops.attention import CACHE_DTYPES
from realizar_jax.weights.packed import static


class KeysValues(NamedTuple):
    keys: Float[Array, "batch kv_heads length head_size"]
    """After the rotation."""
    values: Float[Array, "batch kv_heads length head_size"]


class Recurrent(NamedTuple):
    """What a Gated DeltaNet layer keeps, however long the sequence."""

    recent: Float32[Array, "batch taps-1 channels"]
    """The convolution's last inputs."""
    state: Float32[Array, "batch heads key_size value_size"]


LayerCache = KeysValues | Recurrent


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    layers: tuple[LayerCache, ...]
    position: Int32[Array, " batch"]
    """How many tokens each row holds. Padding takes no room."""
    length: int = static()
    """How many tokens each row has room for."""

    def __repr__(self) -> str:
        return f"Cache({len(self.layers)} layers, room for {self.length} tokens, at {self.position})"


def init_cache(model: Model, batch: int, length: int, *, dtype: DTypeLike | None = None) -> Cache:
    """An empty cache beside the model, with room for `length` tokens in each of `batch` rows.

    Keys and values are float32 in exact precision and float16 in fast precision, unless `dtype` says otherwise.
    Recurrent state is always float32.
    """
    for name, size in (("batch", batch), ("length", length)):
        if not isinstance(size, numbers.Integral) or size < 1:
            raise InputError(f"a cache's {name} must be a positive integer, not {size!r}")
    dtype = model.cache_dtype if dtype is None else jnp.dtype(dtype)
    if dtype.name not in CACHE_DTYPES:
        raise InputError(f"a cache's dtype must be one of {', '.join(CACHE_DTYPES)}, not {dtype.name}")
    return _zeros(jax.tree.leaves(model.embedding)[0], model.config, int(batch), int(length), dtype)


def _shapes(config: Config, layer: int, batch: int, length: int) -> tuple[tuple[int, ...], ...]:
    if config.kind(layer) == "linear_attention":
        state = (batch, config.delta_value_heads, config.delta_key_size, config.delta_value_size)
        return (batch, config.delta_taps - 1, config.delta_channels), state
    return ((batch, config.kv_heads, length, config.head_size),) * 2


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), keep_unused=True)
def _zeros(beside: jax.Array, config: Config, batch: int, length: int, dtype: jnp.dtype) -> Cache:
    """`beside` is there for its device, which jit gives to the results."""

    def empty(layer: int) -> LayerCache:
        shapes = _shapes(config, layer, batch, length)
        if config.kind(layer) == "linear_attention":
            return Recurrent(*(jnp.zeros(shape, jnp.float32) for shape in shapes))
        return KeysValues(*(jnp.zeros(shape, dtype) for shape in shapes))

    return Cache(tuple(map(empty, range(config.layers))), jnp.zeros(batch, jnp.int32), length)


def check_cache(model: Model, cache: Cache, batch: int) -> None:
    """Refuse a cache that was made for another model or batch."""
    if not isinstance(cache, Cache):
        raise InputError(f"cache must come from init_cache, and is {type(cache).__name__}")
    config = model.config
    if len(cache.layers) != config.layers:
        raise InputError(f"the cache was made for another model, with {len(cache.layers)} layers")
    if cache.position.shape != (batch,):
        raise InputError(f"the cache has {cache.position.size} rows and the input has {batch}")
    for index, (first, second) in enumerate(cache.layers):
        if (first.shape, second.shape) != _shapes(config, index, batch, cache.length):
            raise InputError(f"the cache was made for another model: layer {index} holds {first.shape}, {second.shape}")
