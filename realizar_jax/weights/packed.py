"""A matrix that stays in its file's type, and what any weight can do whether packed or not."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from realizar_jax.errors import InputError
from realizar_jax.weights.formats import FORMATS, FloatFormat, Format

COLUMN_MULTIPLE = 32
PACKING_BYTES = 1 << 19  # Packing a little at a time keeps the temporaries in cache.


def static(**kwargs: Any) -> Any:
    """A dataclass field that belongs to a pytree's structure and is not one of its leaves."""
    return field(metadata={"static": True}, **kwargs)


def count_rows(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1])


@dataclass(frozen=True, eq=False, repr=False)
class PackedArray(ABC):
    """A matrix `[outputs, inputs]`, or a stack `[experts, outputs, inputs]` held as one matrix of all their rows.

    Each subclass is one layout of the same bits, made for one kind of device.
    """

    layout: ClassVar[str]
    data: Any
    type: str = static()
    shape: tuple[int, ...] = static()

    @property
    def format(self) -> Format:
        return FORMATS[self.type]

    @property
    def rows(self) -> int:
        return count_rows(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @classmethod
    @abstractmethod
    def storage(cls, format: Format, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        """What `data` is for such a matrix."""

    def check(self) -> None:
        """Kernels trust `data` to match `shape`. Only floats may have been cast, and no kernel takes those."""
        expected = self.storage(self.format, self.shape)
        if self.shape[-1] % max(self.format.block, COLUMN_MULTIPLE) or self.data.shape != expected.shape:
            raise InputError(f"{self} cannot be held in data of shape {self.data.shape}")
        if self.data.dtype != expected.dtype and not isinstance(self.format, FloatFormat):
            raise InputError(f"{self} is quantised, and its data cannot be cast to {self.data.dtype}")

    @abstractmethod
    def dequantize(self) -> Float32[Array, "*stack outputs inputs"]:
        """The whole matrix."""

    @abstractmethod
    def take(self, rows: Int32[Array, " count"]) -> Float32[Array, "count inputs"]:
        """Some rows, counted through the whole stack, without unpacking the others. The indices must be in range."""

    @abstractmethod
    def file_bytes(self) -> np.ndarray:
        """The bytes that a GGUF file holds for this matrix, as `uint8[rows, row_bytes]`."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(jax.jit(as_float32)(self), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"PackedArray({self.type}{list(self.shape)}, layout={self.layout!r})"


@dataclass(frozen=True, eq=False, repr=False)
class WrappedArray(PackedArray):
    """`data` is another weight, which is what kernels multiply by."""

    @classmethod
    def storage(cls, format: Format, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        raise TypeError(f"a {cls.layout} matrix is stored as the matrix inside it is")

    def check(self) -> None:
        if isinstance(self.data, PackedArray):
            self.data.check()


Weight = PackedArray | jax.Array


def unwrapped(weight: Weight) -> Weight:
    """The matrix that kernels see."""
    return unwrapped(weight.data) if isinstance(weight, WrappedArray) else weight


def is_on_the_host(array: Any) -> bool:
    """As the streamed layers of an accelerator are."""
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def fetched[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Device) if is_on_the_host(x) else x, tree)


def as_float32(weight: Weight) -> jax.Array:
    weight = fetched(weight)
    return weight.dequantize() if isinstance(weight, PackedArray) else weight.astype(jnp.float32)


def tied_to(weight: Weight, x: jax.Array) -> Weight:
    """The same weight, but XLA cannot unpack it before `x` is known.

    It would otherwise unpack every layer ahead of a decode loop, and hold them all. On a CPU no barrier stops that.
    """
    if not isinstance(weight, PackedArray):
        return weight
    never = (x[..., :1] > jnp.inf).any()
    return jax.tree.map(lambda data: jnp.where(never, jnp.zeros_like(data), data), weight)


def take_rows(weight: Weight, rows: Int32[Array, " count"]) -> jax.Array:
    # Or XLA may lift a widening of the whole bfloat16 matrix out of a decode loop, and run it at every call.
    weight, rows = jax.lax.optimization_barrier((weight, rows))
    return weight.take(rows) if isinstance(weight, PackedArray) else weight[rows].astype(jnp.float32)


def format_of(weight: Weight) -> Format:
    if isinstance(weight, PackedArray):
        return weight.format
    floats = (format for format in FORMATS.values() if isinstance(format, FloatFormat))
    return next((format for format in floats if format.dtype == weight.dtype), FORMATS["F32"])
