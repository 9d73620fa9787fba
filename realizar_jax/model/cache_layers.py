"""What each layer of a cache holds, and how much room it takes."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float, Float32, Int8

from realizar_jax.model.config import Config
from realizar_jax.ops import storage

SLACK = 64
"""The least that a ring holds beyond its window, and so can take back."""


class KeysValues(NamedTuple):
    keys: Float[Array, "batch kv_heads room head_size"]
    """After the rotation."""
    values: Float[Array, "batch kv_heads room head_size"]


class ByteKeysValues(NamedTuple):
    """Each group of up to 32 bytes is multiplied by its scale."""

    keys: Int8[Array, "batch kv_heads room head_size"]
    values: Int8[Array, "batch kv_heads room head_size"]
    key_scales: BFloat16[Array, "batch kv_heads room groups"]
    value_scales: BFloat16[Array, "batch kv_heads room groups"]

    def dequantize(self) -> KeysValues:
        return KeysValues(*map(storage.from_bytes, self[:2], self[2:]))


class Recurrent(NamedTuple):
    """What a Gated DeltaNet layer keeps, however long the sequence."""

    recent: Float32[Array, "batch taps-1 channels"]
    """The convolution's last inputs."""
    state: Float32[Array, "batch heads key_size value_size"]


type AttentionCache = KeysValues | ByteKeysValues
type LayerCache = AttentionCache | Recurrent


class Span(NamedTuple):
    """What one attention layer sees, and what it keeps."""

    window: int | None
    sinks: int
    room: int
    ring: bool


@dataclass(frozen=True)
class CacheLayout:
    length: int
    layer_windows: tuple[int | None, ...]
    """The model's own."""
    window: int | None = None
    """Of a cache that is a ring in every layer."""
    sinks: int = 0

    def span(self, own_window: int | None) -> Span:
        keeps_own = self.window is None or (own_window is not None and own_window <= self.window)
        window, sinks = (own_window, 0) if keeps_own else (self.window, self.sinks)
        if window is None:
            return Span(None, 0, self.length, ring=False)
        slack = SLACK if self.window is None else self.length - storage.whole_blocks(self.sinks) - self.window
        room = storage.whole_blocks(sinks) + storage.whole_blocks(window + slack)
        ring = self.window is not None or room < self.length
        return Span(window, sinks, room if ring else self.length, ring)


def layer_windows(config: Config) -> tuple[int | None, ...]:
    return tuple(config.window if config.kind(layer) == "sliding_attention" else None for layer in range(config.layers))


def layer_types(config: Config, layout: CacheLayout, batch: int, dtype: jnp.dtype) -> tuple[LayerCache, ...]:
    """Each layer, with shapes and types in place of its arrays."""

    def of(layer: int) -> LayerCache:
        array: type = jax.ShapeDtypeStruct
        if config.kind(layer) == "linear_attention":
            recent = (batch, config.delta_taps - 1, config.delta_channels)
            state = (batch, config.delta_value_heads, config.delta_key_size, config.delta_value_size)
            return Recurrent(array(recent, jnp.float32), array(state, jnp.float32))
        places, size = (batch, config.kv_heads, layout.span(layout.layer_windows[layer]).room), config.head_size
        heads, scales = array((*places, size), dtype), (*places, size // storage.byte_group(size))
        if dtype == jnp.int8:
            return ByteKeysValues(heads, heads, array(scales, storage.SCALE_DTYPE), array(scales, storage.SCALE_DTYPE))
        return KeysValues(heads, heads)

    return tuple(map(of, range(config.layers)))
