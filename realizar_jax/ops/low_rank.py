"""Products with low-rank updates, which are never made whole."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from realizar_jax.ops.operation import Operation, PlainCall
from realizar_jax.ops.options import Options
from realizar_jax.ops.settling import settled
from realizar_jax.weights.lora import Factors
from realizar_jax.weights.packed import static


def updates(x: Float32[Array, "... inputs"], all_factors: Sequence[Factors], options: Options) -> list[jax.Array]:
    """`x @ update.T` for each. They share their first product."""
    narrow = _matmul(x.reshape(-1, x.shape[-1]), jnp.concatenate([factors.a for factors in all_factors]).T)
    parts = jnp.split(narrow, list(itertools.accumulate(factors.rank for factors in all_factors[:-1])), -1)

    @jax.custom_jvp
    def widen(part: jax.Array, wide: jax.Array) -> jax.Array:
        return _matmul(part, wide)

    widen.defjvps(
        lambda slope, _, part, wide: _matmul(slope, wide),
        lambda slope, _, part, wide: _widen(_Widen(part, slope, options))[0],
    )
    return [
        widen(part, factors.scale * jnp.asarray(factors.b, jnp.float32).T).reshape(*x.shape[:-1], len(factors.b))
        for factors, part in zip(all_factors, parts, strict=True)
    ]


def _matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Widen(PlainCall):
    """`narrow @ wide`. JAX's own transpose puts the large cotangent on the left, where a CPU is slow to turn it."""

    row_fields: ClassVar[tuple[str, ...]] = ("narrow",)

    narrow: Float32[Array, "tokens rank"]
    wide: Float32[Array, "rank outputs"]
    options: Options = static()


_widen = Operation[_Widen](
    "widen",
    lambda call: (_matmul(call.narrow, call.wide),),
    transpose=lambda call, ys: {"wide": settled(_matmul(call.narrow.T, ys[0]), call.options)},
)
