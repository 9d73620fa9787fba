"""Random weights of any type, as a file would hold them."""

import math

import numpy as np

from realizar_jax.weights.formats import BlockFormat, Format


def random_matrix(format: Format, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """File bytes `[rows, row_bytes]` whose weights roughly keep the size of what they multiply."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    spread = columns**-0.5
    if not isinstance(format, BlockFormat):
        uniform = _random_bytes(2 * rows * columns, rng).view(np.int16).reshape(rows, columns)
        return (uniform * np.float32(spread * 12**0.5 / 2**16)).astype(format.dtype).view(np.uint8)
    count = rows * columns // format.block
    blocks = _random_bytes(count * format.block_bytes, rng).reshape(count, format.block_bytes)
    levels = 2**format.codes.bits
    typical_scale = 2**format.factors.bits / 2 if format.factors else 1
    d = rng.uniform(-6, 6, (count, 1)) * spread / (levels * typical_scale)
    blocks[:, format.spans["d"]] = d.astype(np.float16).view(np.uint8)
    if format.has_minimum:
        blocks[:, format.spans["dmin"]] = (format.minimum_sign * d * (levels - 1) / 2).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def _random_bytes(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
