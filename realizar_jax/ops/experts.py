"""A matrix product in which each token picks its own matrix from a stack."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from realizar_jax.weights.packed import Weight, take_rows

_LARGEST_TILE = 256


def matmul_chosen(
    x: Float32[Array, "tokens inputs"], stack: Weight, choice: Int32[Array, " tokens"]
) -> Float32[Array, "tokens outputs"]:
    """Tokens are sorted into tiles that share an expert, and each tile unpacks that expert alone."""
    (experts, outputs, inputs), count = stack.shape, len(x)
    tile = min(max(count // experts, 1), _LARGEST_TILE)
    tiles = min(count, (count + experts * (tile - 1)) // tile)

    sizes = jnp.bincount(choice, length=experts)
    ends = jnp.cumsum(-(-sizes // tile))
    spare = -sizes % tile
    place = jnp.argsort(jnp.argsort(choice)) + (jnp.cumsum(spare) - spare)[choice]
    tiled = jnp.zeros((tiles * tile, inputs), x.dtype).at[place].set(x).reshape(tiles, tile, inputs)
    owners = jnp.searchsorted(ends, jnp.arange(tiles), "right").clip(max=experts - 1)
    matrix = stack.reshape(-1, inputs) if isinstance(stack, jax.Array) else stack

    @jax.checkpoint
    def multiply(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
        tokens, owner = arrays
        return jnp.matmul(tokens, take_rows(matrix, owner * outputs + jnp.arange(outputs)).T, precision="highest")

    return jax.lax.map(multiply, (tiled, owners)).reshape(-1, outputs)[place]
