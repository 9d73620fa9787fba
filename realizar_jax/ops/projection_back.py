"""Matrix products from outputs back to inputs, which is what reverse mode makes of `project`."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.ops.experts import matmul_chosen
from realizar_jax.ops.operation import Arrays, conform
from realizar_jax.ops.options import EXACT_REFERENCE, Options
from realizar_jax.weights.packed import Weight, as_float32, static, tied_to


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class ProjectBack:
    """One result, the sum of each `y @ weight`, in float32 whatever the precision. See `Project`."""

    row_fields: ClassVar[tuple[str, ...]] = ("ys", "real", "choice")
    cache_fields: ClassVar[tuple[str, ...]] = ()
    mapped_axes: ClassVar[int] = 0

    ys: tuple[Float32[Array, "batch tokens outputs"], ...]
    weights: tuple[Weight, ...]
    real: Bool[Array, "batch tokens"]
    choice: Int32[Array, "batch tokens"] | None = None
    options: Options = static()

    def checked(self) -> Self:
        pairs = zip(self.ys, self.weights, strict=True)
        return replace(self, ys=tuple(conform("a cotangent", y, (*self.real.shape, w.shape[-2])) for y, w in pairs))

    def exact(self) -> Self:
        return replace(self, options=EXACT_REFERENCE)


def project_back_unfused(call: ProjectBack) -> Arrays:
    """The definition."""

    def product(y: jax.Array, weight: Weight) -> jax.Array:
        if call.choice is None:
            return jnp.matmul(y, as_float32(tied_to(weight, y)), precision="highest")
        choice = call.choice.ravel().clip(0, weight.shape[0] - 1)
        products = matmul_chosen(jax.lax.collapse(y, 0, 2), weight, choice, back=True)
        return products.reshape(*call.real.shape, weight.shape[-1])

    return (jnp.where(call.real[..., None], functools.reduce(operator.add, map(product, call.ys, call.weights)), 0),)
