"""The derivative of a function that makes one number of each token."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float32

from realizar_jax.ops.operation import jvp_where_moved


def one_number_each(
    function: Callable[[jax.Array, Any], jax.Array], x: Float32[Array, "... width"], others: Any
) -> Float32[Array, "... 1"]:
    """`function(x, others)`, in which each result depends on its own row of `x` alone. It must close over no array.

    One backward pass gives the gradients of all the rows. Taken at once, it leaves nothing large to keep or recompute.
    """

    def derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        moved = jax.tree.map(lambda tangent: None if isinstance(tangent, SymbolicZero) else tangent, tangents)
        if jax.tree.leaves(moved[1]):
            return jvp_where_moved(lambda arguments: jax.checkpoint(function)(*arguments), primals, moved)
        results, backward = jax.vjp(lambda x: function(x, primals[1]), primals[0])
        return results, (backward(jnp.ones_like(results))[0] * moved[0]).sum(-1, keepdims=True)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(derivative, symbolic_zeros=True)
    return wrapped(x, others)
