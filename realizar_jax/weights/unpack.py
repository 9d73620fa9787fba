"""The value of a block format's weights, in `jax.numpy`."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt8

from realizar_jax.weights.formats import FORMATS, BlockFormat, Integers

Fields = Mapping[str, UInt8[Array, "... bytes"]]


def split_fields(format: BlockFormat, blocks: UInt8[Array, "... block_bytes"]) -> Fields:
    return {name: blocks[..., span] for name, span in format.spans.items()}


def unpack_integers(integers: Integers, fields: Fields) -> Int32[Array, "... count"]:
    result, filled = jnp.uint8(0), 0
    for plane in integers.planes:
        lead = fields[plane.field].shape[:-1]
        runs = fields[plane.field].reshape(*lead, -1, 1, plane.run)
        shifts = jnp.arange(0, 8, plane.bits, dtype=jnp.uint8)[:, None]
        result |= (runs >> shifts & (1 << plane.bits) - 1).reshape(*lead, -1) << filled
        filled += plane.bits
    return (result.astype(jnp.int8) if integers.signed else result).astype(jnp.int32)


def unpack_half(field: UInt8[Array, "... 2"]) -> Float32[Array, "... 1"]:
    return jax.lax.bitcast_convert_type(field, jnp.float16).astype(jnp.float32)[..., None]


def unpack_blocks(format: BlockFormat, fields: Fields) -> Float32[Array, "... block"]:
    """Every product here is exact in float32, so the result does not depend on how a compiler fuses them."""
    codes = unpack_integers(format.codes, fields) - format.zero
    lead, groups = codes.shape[:-1], format.block // format.group
    factors = unpack_integers(format.factors, fields) if format.factors else jnp.ones(2 * groups, jnp.int32)
    scales = unpack_half(fields["d"]) * factors[..., :groups]
    values = scales[..., None] * codes.reshape(*lead, groups, format.group)
    if format.has_minimum:
        values -= (format.minimum_sign * unpack_half(fields["dmin"]) * factors[..., groups:])[..., None]
    return values.reshape(*lead, format.block)


def unpack_rows(type_name: str, raw: np.ndarray) -> np.ndarray:
    """A file's `uint8[rows, row_bytes]` as `float32[rows, columns]`, on the host."""
    format = FORMATS[type_name]
    if not isinstance(format, BlockFormat):
        return np.ascontiguousarray(raw).view(format.dtype).astype(np.float32)
    blocks = raw.reshape(-1, format.block_bytes)
    values, step = np.empty((len(blocks), format.block), np.float32), (1 << 16) // format.block
    with jax.default_device(jax.devices("cpu")[0]):
        for first in range(0, len(blocks), step):
            some = format.from_file(blocks[first : first + step])
            values[first : first + step] = np.asarray(_unpack(format, np.resize(some, (step, some.shape[1]))))[
                : len(some)
            ]
    return values.reshape(len(raw), -1)


@functools.partial(jax.jit, static_argnums=0)
def _unpack(format: BlockFormat, blocks: jax.Array) -> jax.Array:
    return unpack_blocks(format, split_fields(format, blocks))
