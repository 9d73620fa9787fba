"""Bytes to test with, and what they stand for according to others."""

import gguf
import numpy as np

from realizar_jax.weights.formats import FORMATS, BlockFormat

BLOCK_TYPES = [name for name, format in FORMATS.items() if isinstance(format, BlockFormat)]


def dequantize(name, raw):
    """By `gguf`, and for the three types that it lacks by their definitions."""
    if name not in ("Q1_0", "Q2_0", "APR_Q8"):
        return gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[name])
    blocks = raw.reshape(-1, 36 if name == "APR_Q8" else 18)
    if name == "APR_Q8":
        return (blocks[:, :4].view(np.float32) * blocks[:, 4:].view(np.int8)).reshape(len(raw), -1)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (blocks[:, :2].view(np.float16) * levels).reshape(len(raw), -1)


def any_finite_bytes(name, rows, columns, seed):
    """Random bytes, with many scales that are subnormal or zeros of either sign. No weight is infinite or NaN."""
    format, rng = FORMATS[name], np.random.default_rng(seed)
    if not isinstance(format, BlockFormat):
        return rng.standard_normal((rows, columns)).astype(format.dtype).view(np.uint8)
    count = rows * columns // format.block
    blocks = rng.integers(0, 256, (2 * count + 8, format.block_bytes), np.uint8)
    for field in {"d", "dmin"} & set(format.spans):
        scales = blocks[:, format.spans[field]]
        scales[:, -1] &= rng.choice(np.uint8([0xFF, 0xFF, 0x81, 0x80]), len(blocks))
        scales[rng.random(len(blocks)) < 0.2, :-1] = 0
    with np.errstate(all="ignore"):
        finite = np.isfinite(dequantize(name, blocks)).all(1)
    return blocks[finite][:count].reshape(rows, -1)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint32), expected.view(np.uint32), strict=True)
