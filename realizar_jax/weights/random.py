"""Random weights of any type, as a file would hold them."""

import functools

import numpy as np

from realizar_jax.weights.formats import BlockFormat, Format, LinearFormat
from realizar_jax.weights.packed import count_rows
from realizar_jax.weights.unpack import unpack_rows


def random_matrix(format: Format, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """File bytes `[rows, row_bytes]` whose weights roughly keep the size of what they multiply."""
    rows, columns = count_rows(shape), shape[-1]
    spread = columns**-0.5
    if not isinstance(format, BlockFormat):
        uniform = _random_bytes(2 * rows * columns, rng).view(np.int16).reshape(rows, columns)
        return (uniform * np.float32(spread * 12**0.5 / 2**16)).astype(format.dtype).view(np.uint8)
    count = rows * columns // format.block
    blocks = _random_bytes(count * format.block_bytes, rng).reshape(count, format.block_bytes)
    _set_scales(format, blocks, rng.uniform(-1, 1, (count, 1)) * (3**0.5 * spread / _unit_spread(format)))
    return blocks.reshape(rows, -1)


def _set_scales(format: BlockFormat, blocks: np.ndarray, d: np.ndarray) -> None:
    """Write `d[count, 1]` into `blocks[count, block_bytes]`, with a `dmin` that centres the weights on zero."""
    unsigned = np.dtype(format.d_type).itemsize == 1
    stored = (np.abs(d) if unsigned else d).astype(format.d_type)
    if "d" in format.fields:
        blocks[:, format.spans["d"]] = stored.view(np.uint8)
    else:  # IQ1_M keeps it in the top bits of its factors.
        quarters = blocks[:, format.spans["factors"]].view(np.uint16)
        quarters[...] = quarters & 0xFFF | stored.view(np.uint16) >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    if isinstance(format, LinearFormat) and format.has_minimum:
        middle = (2**format.codes.bits - 1) / 2 * (1 if format.factors else -1)
        blocks[:, format.spans["dmin"]] = (d * middle).astype(np.float16).view(np.uint8)


@functools.cache
def _unit_spread(format: BlockFormat) -> float:
    """The root mean square of random weights whose `d` is 1."""
    blocks = _random_bytes(64 * format.block_bytes, np.random.default_rng(0)).reshape(64, -1)
    _set_scales(format, blocks, np.ones((64, 1)))
    return float(np.sqrt(np.mean(unpack_rows(format.name, blocks) ** 2)))


def _random_bytes(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
