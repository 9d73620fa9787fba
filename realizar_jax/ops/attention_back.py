"""The derivative of attention, as a linear operation and its transpose, so that reverse mode can have a kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
from jaxtyping import Array, Float32, Int32

from realizar_jax.ops.operation import Arrays, Operation, conform
from realizar_jax.ops.options import EXACT_REFERENCE, Options
from realizar_jax.weights.packed import static


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Mix:
    """Attention once the queries are normed and the tokens stored, in a cache that is no ring. See `Attend`."""

    row_fields: ClassVar[tuple[str, ...]] = ("q", "keys", "values", "slots", "cos", "sin", "slopes")
    cache_fields: ClassVar[tuple[str, ...]] = ()
    mapped_axes: ClassVar[int] = 0

    q: Float32[Array, "batch tokens heads size"]
    keys: Float32[Array, "batch kv_heads length size"]
    values: Float32[Array, "batch kv_heads length size"]
    slots: Int32[Array, "batch tokens"]
    """Within the cache, or negative."""
    cos: Float32[Array, "batch tokens pairs"] | None
    sin: Float32[Array, "batch tokens pairs"] | None
    slopes: Arrays
    """Going forward, the tangents of `q`, `keys` and `values`. Going back, the cotangent of the result."""
    definition: Callable[["Mix"], jax.Array] = static()
    scale: float = static()
    cap: float | None = static()
    window: int | None = static()
    options: Options = static()

    def checked(self) -> Self:
        pairs = zip(self.slopes, (self.q, self.keys, self.values), strict=False)
        return replace(self, slopes=tuple(conform("a tangent", slope, array.shape) for slope, array in pairs))

    def exact(self) -> Self:
        return replace(self, options=EXACT_REFERENCE)

    def at(self, q: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        return self.definition(replace(self, q=q, keys=keys, values=values))


def _attend_forward_unfused(call: Mix) -> Arrays:
    return (jax.jvp(call.at, (call.q, call.keys, call.values), call.slopes)[1],)


def attend_back_unfused(call: Mix) -> Arrays:
    return jax.vjp(call.at, call.q, call.keys, call.values)[1](*call.slopes)


attend_forward: Operation[Mix] = Operation(
    "attend_forward",
    _attend_forward_unfused,
    transpose=lambda call, slopes: {"slopes": _attend_back(replace(call, slopes=slopes))},
)
_attend_back: Operation[Mix] = Operation(
    "attend_back",
    attend_back_unfused,
    transpose=lambda call, slopes: {"slopes": attend_forward(replace(call, slopes=slopes))},
)
