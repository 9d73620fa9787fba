"""The matrix product in `jax.numpy`, written so that XLA makes good GPU code of it. It runs on any device."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.options import Options
from realizar_jax.weights.codes import EACH_BYTE
from realizar_jax.weights.packed import Weight, as_float32, format_of
from realizar_jax.weights.planes import CHUNK, PlaneArray, PlaneBlock

WEIGHTS_AT_ONCE = 1 << 26
"""Bounds what is unpacked at any moment."""
_ROW_MULTIPLE = 128
_FEW_TOKENS = 8
"""Up to this many meet each weight as it is unpacked, unless it comes from a table: XLA stores those for a second."""
_total = functools.partial(functools.reduce, operator.add)


def matmul(x: jax.Array, weight: Weight, options: Options) -> jax.Array:
    """Never rounds to 8 bits, which would only cost time here and lose more than bfloat16 products do."""
    tokens = x.reshape(-1, x.shape[-1])
    dtype = jnp.float32 if options.rounding(format_of(weight)) == "float32" else jnp.bfloat16

    def unpack_and_multiply(dealt: jax.Array, block: PlaneBlock) -> jax.Array:
        # Rounded before they are stacked, so that one thread writes all four values from the same word.
        matrix = jnp.stack([values.astype(dtype) for values in block.dealt_values()], 1)
        return _on_tensor_cores(dealt, matrix, dtype, options)

    if not isinstance(weight, PlaneArray):
        matrix = as_float32(weight)
        products = (matrix * tokens).sum(-1) if len(tokens) == 1 else _on_tensor_cores(tokens, matrix, dtype, options)
    elif len(tokens) == 1:
        products = _unpack_and_sum(weight.block.deal(tokens), weight.block)
    elif len(tokens) <= _FEW_TOKENS and not weight.block.format.levels:
        products = _by_slabs(_unpack_and_sum, weight.block.deal(tokens), weight.block)
    else:
        # Ties the unpacking to its input, or XLA may unpack many layers early and hold them all.
        tokens, tied = jax.lax.optimization_barrier((tokens, weight))
        products = _by_slabs(unpack_and_multiply, tied.block.deal(tokens), tied.block)
    return products.reshape(*x.shape[:-1], -1)


def _unpack_and_sum(dealt: jax.Array, block: PlaneBlock) -> jax.Array:
    """One sum and no dot, which XLA makes a single kernel of. Each of its terms covers a word of four codes."""
    format, words, zero = block.format, block.codes(), block.format.zero
    if format.levels:
        levels, shrink = [block.levels(words >> 8 * byte & 0xFF) for byte in range(4)], np.ones(4, np.float32)
    else:
        if format.signed:
            words, zero = words ^ np.uint32(0x80 * EACH_BYTE), 0x80
        # Each code stays where it is in its word, and its activation shrinks to match.
        levels = [(words & np.uint32(0xFF << 8 * byte)).astype(jnp.float32) for byte in range(4)]
        shrink = np.float32(256) ** -np.arange(4, dtype=np.float32)
    scale, minimum = block.place_scales(reused=len(dealt) > 1)
    # Stored once, or each row would work them out again. The fifth is what a zero or a minimum takes off.
    four = jnp.unstack(dealt, axis=1)
    columns = jnp.stack([*map(operator.mul, four, shrink), _total(four) * (zero or 1)], 1)
    columns = jax.lax.optimization_barrier(columns.ravel()).reshape(columns.shape)

    def terms(token: jax.Array) -> jax.Array:
        products = _total(map(operator.mul, levels, token[:4]))
        products = scale * (products - token[4] if zero else products)
        return jax.lax.collapse(products if minimum is None else products - minimum * token[4], 1)

    def add_each(left: Arrays, right: Arrays) -> Arrays:
        return tuple(map(operator.add, left, right))

    return jnp.stack(jax.lax.reduce(tuple(map(terms, columns)), (np.float32(0),) * len(dealt), add_each, [1]))


def _by_slabs(multiply: Callable[[jax.Array, PlaneBlock], jax.Array], dealt: jax.Array, block: PlaneBlock) -> jax.Array:
    """For an output head, which can have more weights than a layer. The last slab overlaps the one before it."""
    rows = len(block.data)
    count = -(-rows * block.chunks * CHUNK // WEIGHTS_AT_ONCE)
    size = -(-rows // count // _ROW_MULTIPLE) * _ROW_MULTIPLE
    if size >= rows:
        return multiply(dealt, block)

    def with_slab(index: jax.Array, products: jax.Array) -> jax.Array:
        slab = replace(block, data=jax.lax.dynamic_slice_in_dim(block.data, index * size, size))
        return jax.lax.dynamic_update_slice_in_dim(products, multiply(dealt, slab), index * size, 1)

    return jax.lax.fori_loop(0, count, with_slab, jnp.zeros((len(dealt), rows), jnp.float32))


def _on_tensor_cores(tokens: jax.Array, matrix: jax.Array, dtype: DTypeLike, options: Options) -> jax.Array:
    tokens, matrix = (jax.lax.collapse(x, 1).astype(dtype) for x in (tokens, matrix))
    precision = "highest" if options.precision == "exact" else "default"
    return jnp.matmul(tokens, matrix.T, precision=precision, preferred_element_type=jnp.float32)
