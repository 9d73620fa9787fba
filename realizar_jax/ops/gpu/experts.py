"""Products with chosen experts, many at a time, written so that XLA makes good GPU code of them."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from realizar_jax.ops.experts import in_tiles
from realizar_jax.ops.gpu import fused
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.projection import Project
from realizar_jax.weights.packed import PackedArray, Weight, take_rows
from realizar_jax.weights.planes import PlaneArray

_TILES = (16, 32, 64, 128, 256)


def multiply(call: Project) -> Arrays:
    """The bare product with one stack. Each tile of tokens reads one expert, and a few tokens are a tile each."""
    (stack,), tokens = call.weights, jax.lax.collapse(call.x, 0, 2)
    experts, outputs, inputs = stack.shape
    assert call.choice is not None
    choice = call.choice.ravel().clip(0, experts - 1)

    def each_tile(tiles: jax.Array, owners: jax.Array) -> jax.Array:
        return jax.lax.map(
            lambda tile: fused.matmul(tile[0], _expert(stack, tile[1]), call.options),
            (tiles, owners),
            batch_size=min(len(tiles), max(fused.WEIGHTS_AT_ONCE // (outputs * inputs), 1)),
        )

    if len(tokens) <= experts:
        products = each_tile(tokens[:, None], choice)
    else:
        tile = next((size for size in _TILES if size * experts >= len(tokens)), _TILES[-1])
        tiles, owners, places = in_tiles(tokens, choice, experts, tile)
        products = each_tile(tiles, owners)[places]
    return (products.reshape(*call.real.shape, outputs),)


def _expert(stack: Weight, index: jax.Array) -> Weight:
    experts, outputs, _ = stack.shape
    if isinstance(stack, PlaneArray):
        return replace(stack, data=stack.data.reshape(experts, outputs, -1)[index], shape=stack.shape[1:])
    return take_rows(stack, index * outputs + jnp.arange(outputs)) if isinstance(stack, PackedArray) else stack[index]
