"""A packed matrix whose columns lie in another order than the model's, or among unused ones."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from realizar_jax.weights.packed import WrappedArray, static


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class RearrangedArray(WrappedArray):
    """`data` is the packed matrix as stored. Its blocks cannot be cut, so the activations move to meet it."""

    layout = "rearranged"
    columns: Any = static()
    """`Columns`, or for one device's part of a matrix, which is only multiplied by, a `Cover`."""

    def dequantize(self) -> Float32[Array, "outputs inputs"]:
        return self.columns.restored(self.data.dequantize())

    def take(self, rows: Int32[Array, " count"]) -> Float32[Array, "count inputs"]:
        return self.columns.restored(self.data.take(rows))

    def file_bytes(self) -> np.ndarray:
        return self.data.file_bytes()

    def arrange(self, x: Float32[Array, "batch tokens inputs"]) -> Float32[Array, "batch tokens stored"]:
        stored = self.columns.stored(x)
        return jnp.pad(stored, ((0, 0), (0, 0), (0, self.data.shape[-1] - stored.shape[-1])))
