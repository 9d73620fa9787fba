"""Running a layer again in the backward pass, in place of keeping its activations.

`jax.checkpoint` does not do that on a CPU, where XLA drops its barrier and merges the two runs. Here the second run
depends on the cotangent, so it can be neither merged nor started early.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values


def rematerialised(layer: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose first argument is the activations. It then has no forward-mode derivative."""

    def forward(*primals: Any) -> tuple[Any, Any]:
        values = custom_vjp_primal_tree_values(primals)
        moving = {index: None for index, leaf in enumerate(jax.tree.leaves(primals)) if leaf.perturbed}
        return layer(*values), (values, moving)

    def backward(kept: Any, cotangents: Any) -> Any:
        (x, *others), moving = kept
        given = {i: leaf for i, leaf in enumerate(jax.tree.leaves(cotangents)) if not isinstance(leaf, SymbolicZero)}
        given = {index: leaf for index, leaf in given.items() if jnp.issubdtype(leaf.dtype, jnp.floating)}
        never = next(iter(given.values()), x).ravel()[0] > jnp.inf
        tree: Any
        leaves, tree = jax.tree.flatten((jnp.where(never, 0, x), *others))

        def again(moved: dict[int, jax.Array]) -> dict[int, jax.Array]:
            results = jax.tree.leaves(layer(*tree.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves))))
            return {index: results[index] for index in given}

        (found,) = jax.vjp(again, {index: leaves[index] for index in moving})[1](given)
        return tree.unflatten(map(found.get, range(len(leaves))))

    function = jax.custom_vjp(lambda *arguments: layer(*arguments))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
