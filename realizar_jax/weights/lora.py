"""A matrix with a low-rank update beside it."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from realizar_jax.errors import InputError
from realizar_jax.weights.packed import WrappedArray, as_float32, static, take_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Factors:
    """The update `scale * b @ a`."""

    a: Float32[Array | np.ndarray, "rank inputs"]
    b: Float32[Array | np.ndarray, "outputs rank"]
    scale: float = static()

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def update(self, rows: Int32[Array, " count"] | slice = slice(None)) -> Float32[Array, "outputs inputs"]:
        return self.scale * jnp.matmul(jnp.asarray(self.b)[rows], self.a, precision="highest")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LoraArray(WrappedArray):
    """`data` is the base matrix, packed or dense."""

    layout = "lora"
    factors: Factors = field(kw_only=True)

    def dequantize(self) -> Float32[Array, "outputs inputs"]:
        return as_float32(self.data) + self.factors.update()

    def take(self, rows: Int32[Array, " count"]) -> Float32[Array, "count inputs"]:
        return take_rows(self.data, rows) + self.factors.update(rows)

    def file_bytes(self) -> np.ndarray:
        raise InputError("a matrix with an adapter attached has no bytes of its own: use lora.merge first")
