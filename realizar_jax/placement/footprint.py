"""What a generation holds on each device beside the weights."""

import bisect
import functools
import importlib.util
from dataclasses import dataclass

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from realizar_jax.model.cache_layers import CacheLayout, layer_types, layer_windows
from realizar_jax.model.config import Config
from realizar_jax.model.placement import count_parts
from realizar_jax.model.splits import Heads
from realizar_jax.ops.gpu.fused import WEIGHTS_AT_ONCE
from realizar_jax.ops.mesh import count_groups, row_groups
from realizar_jax.placement.layouts import outline_bytes
from realizar_jax.placement.pace import SHORTEST_CACHE, cache_length, pace_of

_RUNTIME_BYTES, _BYTES_A_LAYER, _CUDA_PLUGIN_BYTES = 345_000_000, 2_000_000, 330_000_000


@dataclass(frozen=True)
class Footprint:
    config: Config
    platform: str
    cache_dtype: jnp.dtype
    mesh: Mesh | AbstractMesh | None = None

    @property
    def runtime(self) -> int:
        """Python, JAX and what compiling leaves behind. They take none of an accelerator's memory."""
        if self.platform != "cpu":
            return 0
        process = _RUNTIME_BYTES + _BYTES_A_LAYER * self.config.layers + _CUDA_PLUGIN_BYTES * _has_plugin()
        return process // (self.mesh.size if self.mesh else 1)

    def cache(self, rows: int, length: int) -> int:
        return rows // row_groups(self.mesh, rows) * _row_bytes(self, length) + 4 * rows * length

    def scratch(self, rows: int, length: int) -> int:
        """For the largest piece of a prompt, or for a draw. The factors follow what XLA has compiled."""
        config, parts, own_rows = self.config, count_parts(self.mesh), rows // row_groups(self.mesh, rows)
        tokens = own_rows * pace_of(self.platform).chunk(rows, length)
        routed = config.active_experts * (config.expert_width + config.width)
        dense, channels = config.ffn_width // parts, config.delta_channels // parts
        if self.platform == "cpu":
            reading = tokens * (16 * config.width * (1 + config.post_norms) + max(6 * dense, 6 * routed, 9 * channels))
        else:
            unpacked = 2 * min(WEIGHTS_AT_ONCE, config.width * max(dense, routed))
            products = tokens * max(10 * dense, 18 * routed, 22 * channels) + unpacked
            # cuDNN's mask, and its copy of one layer's keys and values.
            attention = length * (2 * tokens + 4 * own_rows * -(-config.kv_heads // parts) * config.head_size)
            reading = 16 * tokens * config.width + max(products, attention)
        return max(reading, 16 * own_rows * config.vocab_size)

    def working(self, rows: int, length: int) -> int:
        return self.cache(rows, length) + self.scratch(rows, length)

    def length_for(self, needed: int, rows: int, room: int) -> int:
        """Few lengths are compiled for, unless the spare slots would not fit in `room` bytes."""
        usual = cache_length(needed, rows, self.config.context_length)
        return usual if self.working(rows, usual) <= room else min(usual, needed + -needed % SHORTEST_CACHE)

    def longest_context(self, rows: int, room: int) -> int:
        context = self.config.context_length
        lengths = range(SHORTEST_CACHE, context + SHORTEST_CACHE, SHORTEST_CACHE)
        count = bisect.bisect(lengths, room, key=lambda length: self.working(rows, min(length, context)))
        return min(count * SHORTEST_CACHE, context)

    def largest_batch(self, needed: int, room: int) -> int:
        """A multiple of the `data` axis."""
        step = count_groups(self.mesh)
        batches = range(step, 1 << 30, step)
        return step * bisect.bisect(
            batches, room, key=lambda rows: self.working(rows, self.length_for(needed, rows, 0))
        )


@functools.cache
def _has_plugin() -> bool:
    """JAX loads one that is installed, even to run on the CPU."""
    return importlib.util.find_spec("jax_plugins") is not None


@functools.lru_cache(maxsize=256)
def _row_bytes(footprint: Footprint, length: int) -> int:
    config, parts = footprint.config, count_parts(footprint.mesh)
    layout = CacheLayout(length, layer_windows(config), heads=Heads.of(config, parts))
    return outline_bytes(layer_types(config, layout, 1, footprint.cache_dtype)) // parts
