"""An identity that XLA cannot see through on a CPU, where it drops optimisation barriers before it fuses."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax

from realizar_jax.ops.operation import Operation, PlainCall
from realizar_jax.ops.options import Options
from realizar_jax.weights.packed import static


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settle(PlainCall):
    row_fields: ClassVar[tuple[str, ...]] = ("x",)

    x: jax.Array
    options: Options = static()


_settle: Operation[Settle] = Operation(
    "settle",
    lambda call: (call.x,),
    derivative=lambda call, moved: ((call.x,), _settle(moved)),
    transpose=lambda call, xs: {"x": _settle(replace(call, x=xs[0]))[0]},
)


def settled(x: jax.Array, options: Options) -> jax.Array:
    """`x` itself, computed once and as it is written."""
    return _settle(Settle(x, options))[0]


def with_settled_derivative(x: jax.Array, options: Options) -> jax.Array:
    """For the residual, whose cotangent is a chain of sums. XLA would add up the whole chain again in every layer."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda xs, slopes: (xs[0], settled(slopes[0], options)))
    return identity(x)
