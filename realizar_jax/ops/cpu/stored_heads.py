"""Reading and writing the keys or the values of a cache, in any of its types."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from realizar_jax.ops import storage
from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I8, I32, Value
from realizar_jax.weights.packed import static


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StoredHeads:
    """One head at each place, one after another."""

    data: Value
    scales: Value | None
    size: int = static()
    dtype: str = static()

    @property
    def head_bytes(self) -> int:
        return self.size * jnp.dtype(self.dtype).itemsize

    def at(self, place: Value | int) -> Self:
        """The heads from that place on."""
        scale_bytes = self.size // storage.byte_group(self.size) * storage.SCALE_DTYPE.itemsize
        scales = None if self.scales is None else self.scales + place * scale_bytes
        return type(self)(self.data + place * self.head_bytes, scales, self.size, self.dtype)

    def load(self, dimension: Value | int, lanes: int) -> Value:
        """One register of the first head, as float32."""
        address = self.data + dimension * (self.head_bytes // self.size)
        if self.scales is None:
            return maths.load_floats(address, self.dtype, lanes)
        scale = self.scales + dimension // storage.byte_group(self.size) * storage.SCALE_DTYPE.itemsize
        return address.load(I8, lanes).to(F32) * maths.load_floats(scale, "bfloat16", 1)

    def prefetch(self, first: Value, count: int) -> None:
        """Ask for `count` bytes, from the `first` on."""
        for line in range(0, count, CACHE_LINE):
            (self.data + first + line).prefetch(2)

    def store(self, head: Value) -> None:
        if self.scales is None:
            self.data.store(maths.narrow(head, self.dtype))
            return
        group = storage.byte_group(self.size)
        for index, values in enumerate(head.split(self.size // group)):
            scale = maths.narrow(maths.largest_magnitude(values) * (1 / 127), "bfloat16")
            divisor = (scale.to(I32) << 16).view(F32).maximum(storage.SMALLEST_SCALE)
            (self.scales + 2 * index).store(scale)
            (self.data + group * index).store(maths.nearest_integer(values / divisor).to(I8))
