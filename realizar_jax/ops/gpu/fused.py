"""The matrix product in `jax.numpy`, written so that XLA makes good GPU code of it. It runs on any device."""

import jax
import jax.numpy as jnp

from realizar_jax.ops.options import Options
from realizar_jax.weights.formats import LinearFormat
from realizar_jax.weights.packed import PackedArray, Weight, as_float32, format_of, tied_to
from realizar_jax.weights.planes import PlaneArray, deal_columns

_FEW_TOKENS = 2


def matmul(x: jax.Array, weight: Weight, options: Options) -> jax.Array:
    """Never rounds to 8 bits, which would only cost time here and lose more than bfloat16 products do."""
    tokens = x.reshape(-1, x.shape[-1])
    few = len(tokens) <= _FEW_TOKENS
    if few:
        weight = tied_to(weight, tokens)
    elif isinstance(weight, PackedArray):
        # Ties the unpacking to its input, or XLA may unpack many layers early and hold them all.
        tokens, weight = jax.lax.optimization_barrier((tokens, weight))
    if isinstance(weight, PlaneArray) and isinstance(weight.format, LinearFormat):
        tokens, matrix = deal_columns(tokens), weight.dealt_values()
    else:
        matrix = as_float32(weight)

    if few:
        # One sum, and no dot: XLA then unpacks, multiplies and adds in one kernel.
        products = jnp.stack([(matrix * token).sum(-1) for token in tokens])
    elif options.rounding(format_of(weight)) == "float32":
        products = jnp.matmul(tokens, matrix.T, precision="highest" if options.precision == "exact" else "default")
    else:
        products = jnp.matmul(
            tokens.astype(jnp.bfloat16), matrix.astype(jnp.bfloat16).T, preferred_element_type=jnp.float32
        )
    return products.reshape(*x.shape[:-1], -1)
