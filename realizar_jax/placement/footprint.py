"""What a generation holds on each device beside the weights."""

import bisect
import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from realizar_jax.model.cache_layers import CacheLayout, layer_types, layer_windows
from realizar_jax.model.config import Config
from realizar_jax.model.placement import count_parts
from realizar_jax.model.splits import Heads
from realizar_jax.ops.gpu.fused import WEIGHTS_AT_ONCE
from realizar_jax.ops.mesh import row_groups
from realizar_jax.placement.layouts import outline_bytes
from realizar_jax.placement.pace import SHORTEST_CACHE, cache_length, pace_of

_RUNTIME_BYTES, _RUNTIME_BYTES_A_LAYER = 400e6, 2e6


@dataclass(frozen=True)
class Footprint:
    config: Config
    platform: str
    cache_dtype: jnp.dtype
    mesh: Mesh | AbstractMesh | None = None

    @property
    def runtime(self) -> int:
        """Python, JAX and what compiling leaves behind. They take none of an accelerator's memory."""
        on_the_host = _RUNTIME_BYTES + _RUNTIME_BYTES_A_LAYER * self.config.layers
        return int(on_the_host * (self.platform == "cpu")) // (self.mesh.size if self.mesh else 1)

    def cache(self, rows: int, length: int) -> int:
        return rows // row_groups(self.mesh, rows) * _row_bytes(self, length) + 4 * rows * length

    def scratch(self, rows: int, length: int) -> int:
        """The activations of the largest piece of a prompt, and the logits."""
        config, parts, own_rows = self.config, count_parts(self.mesh), rows // row_groups(self.mesh, rows)
        tokens = own_rows * pace_of(self.platform).chunk(rows, length)
        routed = config.active_experts * (config.expert_width + 2 * config.width)
        widest = max(config.ffn_width // parts, routed, config.delta_channels // parts)
        numbers = tokens * (3 * config.width + 2 * widest) + 3 * rows * config.vocab_size
        if self.platform != "cpu":
            numbers += tokens * widest + min(WEIGHTS_AT_ONCE, config.width * widest)
        return 4 * numbers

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
        step = self.mesh.size // count_parts(self.mesh) if self.mesh else 1
        batches = range(step, 1 << 30, step)
        return step * bisect.bisect(
            batches, room, key=lambda rows: self.working(rows, self.length_for(needed, rows, 0))
        )


@functools.lru_cache(maxsize=256)
def _row_bytes(footprint: Footprint, length: int) -> int:
    config, parts = footprint.config, count_parts(footprint.mesh)
    layout = CacheLayout(length, layer_windows(config), heads=Heads.of(config, parts))
    return outline_bytes(layer_types(config, layout, 1, footprint.cache_dtype)) // parts
