"""From a tensor's file bytes to a weight on a device or a mesh."""

import functools
import mmap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from realizar_jax.model.placement import Where
from realizar_jax.placement.heap import prefer_huge_pages
from realizar_jax.placement.layouts import packed_as
from realizar_jax.weights.host import HostWeight
from realizar_jax.weights.packed import Weight, unwrapped
from realizar_jax.weights.split import MODEL
from realizar_jax.weights.split_array import SplitArray

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64


class Uploader:
    """Use one for all of a model's tensors: on the CPU they share slabs, so that small ones get huge pages too."""

    def __init__(self, where: Where) -> None:
        self._where = where
        self._slab = np.empty(0, np.uint8)

    def whole(self, outline: Any, weight: HostWeight) -> Weight:
        data = packed_as(unwrapped(outline), weight, self._allocate_zeros)
        if isinstance(self._where, jax.NamedSharding):  # `device_put` would compare it among the hosts.
            return _filled(outline, jax.make_array_from_callback(data.shape, self._where, lambda _: data))
        return _filled(outline, jax.device_put(data, self._where, may_alias=True))

    def in_parts(self, outline: SplitArray, read_part: Callable[[int], HostWeight]) -> Weight:
        """Only the parts of this host's devices are read."""
        assert isinstance(self._where, jax.NamedSharding)
        (stacked,) = jax.tree.leaves(outline)
        pack = functools.cache(lambda part: packed_as(outline.data, read_part(part), self._allocate_zeros))
        sharding, height = self._where.update(spec=jax.P(MODEL)), stacked.shape[0] // outline.split.parts

        def part_at(index: Any) -> np.ndarray:
            return pack(index[0].start // height)

        return _filled(outline, jax.make_array_from_callback(stacked.shape, sharding, part_at))

    def streamed(self, outline: Any, weight: HostWeight, spill: Callable[[np.ndarray], np.ndarray] | None) -> Weight:
        """In a CPU's `spill`, or else in pinned memory on the host."""
        assert isinstance(self._where, jax.Device)
        data = packed_as(unwrapped(outline), weight, functools.partial(np.zeros, dtype=np.uint8))
        if spill:
            return _filled(outline, jax.device_put(spill(data), self._where, may_alias=True))
        host = jax.sharding.make_single_device_sharding(self._where, memory_kind="pinned_host")
        return _filled(outline, jax.device_put(data, host).block_until_ready())

    def _allocate_zeros(self, size: int) -> np.ndarray:
        if size > len(self._slab):
            memory = mmap.mmap(-1, max(size, _SLAB_BYTES), access=mmap.ACCESS_COPY)
            prefer_huge_pages(memory)
            self._slab = np.frombuffer(memory, np.uint8)
        taken, self._slab = self._slab[:size], self._slab[size + -size % _ALIGNMENT :]
        return taken


def _filled(outline: Any, data: jax.Array) -> Weight:
    return jax.tree.map(lambda _: data, outline)
