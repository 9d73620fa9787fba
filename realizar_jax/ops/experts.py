"""A matrix product in which each token picks its own matrix from a stack."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from realizar_jax.weights.packed import Weight, take_rows

_LARGEST_TILE = 256


def matmul_chosen(
    x: Float32[Array, "tokens inputs"], stack: Weight, choice: Int32[Array, " tokens"], *, back: bool = False
) -> Float32[Array, "tokens outputs"]:
    """Tokens are sorted into tiles that share an expert, and each tile unpacks that expert alone.

    With `back`, the product goes the other way, from a matrix's outputs to its inputs.
    """
    (experts, outputs, inputs), count = stack.shape, len(x)
    tile = min(max(count // experts, 1), _LARGEST_TILE)
    matrix = stack.reshape(-1, inputs) if isinstance(stack, jax.Array) else stack

    @jax.checkpoint
    def multiply(arrays: tuple[jax.Array, jax.Array]) -> jax.Array:
        tokens, owner = arrays
        expert = take_rows(matrix, owner * outputs + jnp.arange(outputs))
        return jnp.matmul(tokens, expert if back else expert.T, precision="highest")

    tiles, owners, places = in_tiles(x, choice, experts, tile)
    return jax.lax.map(multiply, (tiles, owners))[places]


def in_tiles(
    x: Float32[Array, "tokens inputs"], choice: Int32[Array, " tokens"], experts: int, tile: int
) -> tuple[Float32[Array, "tiles tile inputs"], Int32[Array, " tiles"], tuple[jax.Array, jax.Array]]:
    """The tokens in tiles that each share an expert, each tile's expert, and each token's tile and place in it."""
    so_far = jnp.cumsum(choice[:, None] == jnp.arange(experts), 0, jnp.int32)
    needed = -(-so_far[-1] // tile)
    ends = jnp.cumsum(needed)
    own_tile, place = jnp.divmod(so_far[jnp.arange(len(x)), choice] - 1, tile)
    places = ((ends - needed)[choice] + own_tile, place)
    most_tiles = min(len(x), (len(x) + experts * (tile - 1)) // tile)
    owners = (jnp.arange(most_tiles)[:, None] >= ends[:-1]).sum(-1)
    return jnp.zeros((most_tiles, tile, x.shape[1]), x.dtype).at[places].set(x, unique_indices=True), owners, places
