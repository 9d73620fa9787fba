"""What each layer of a cache holds, and how much room it takes."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, BFloat16, Float, Float32, Int8

from realizar_jax.model.config import Config
from realizar_jax.model.placement import count_parts
from realizar_jax.model.splits import Heads
from realizar_jax.ops import storage
from realizar_jax.ops.mesh import row_axis
from realizar_jax.weights.split import MODEL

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
    heads: Heads | None = None
    """Of a cache that is split among devices. Its arrays hold the heads of each in turn."""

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

    held = layout.heads or Heads.of(config, 1)

    def of(layer: int) -> LayerCache:
        array: type = jax.ShapeDtypeStruct
        if config.kind(layer) == "linear_attention":
            recent = (batch, config.delta_taps - 1, held.channels.items.size)
            state = (batch, held.states.items.size, config.delta_key_size, config.delta_value_size)
            return Recurrent(array(recent, jnp.float32), array(state, jnp.float32))
        places, size = (batch, held.keys.items.size, layout.span(layout.layer_windows[layer]).room), config.head_size
        heads, scales = array((*places, size), dtype), (*places, size // storage.byte_group(size))
        if dtype == jnp.int8:
            return ByteKeysValues(heads, heads, array(scales, storage.SCALE_DTYPE), array(scales, storage.SCALE_DTYPE))
        return KeysValues(heads, heads)

    return tuple(map(of, range(config.layers)))


def layer_specs(layer: LayerCache, mesh: Mesh) -> Any:
    """Rows go along the `data` axis and heads along `model`."""
    rows, heads = row_axis(mesh, layer[0].shape[0]), MODEL if count_parts(mesh) > 1 else None
    specs: Any = [jax.P(rows, heads)] * len(layer)
    if isinstance(layer, Recurrent):
        return Recurrent(cast(Any, jax.P(rows, None, heads)), specs[1])
    return (KeysValues if len(layer) == 2 else ByteKeysValues)(*specs)
