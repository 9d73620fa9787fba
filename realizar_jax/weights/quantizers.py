"""From floats to the bytes that a file holds."""

import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.weights.formats import FORMATS, FloatFormat, Integers, LinearFormat
from realizar_jax.weights.quantizers_search import SLICE, Blocks, search

QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "F32", "F16", "BF16")


def quantize_rows(type_name: str, values: np.ndarray) -> np.ndarray:
    """Floats `[rows, columns]` as `uint8[rows, row_bytes]`. They are read a slice at a time, so they may be mapped."""
    if type_name not in QUANTIZED_TYPES:
        raise InputError(f"cannot quantise to {type_name!r}: choose from {', '.join(QUANTIZED_TYPES)}")
    format = FORMATS[type_name]
    assert isinstance(format, FloatFormat | LinearFormat)
    rows, columns = values.shape
    if columns % format.block:
        raise InputError(f"{type_name} needs rows that are a multiple of {format.block} long, not {columns}")
    result = np.empty((rows * columns // format.block, format.block_bytes), np.uint8)
    for start in range(0, values.size, SLICE):
        # Overflow shows as infinity, which is refused.
        with np.errstate(all="ignore"):
            part = _slice(values, start)
            if not np.isfinite(part).all():
                raise InputError(f"cannot quantise NaN or infinity to {type_name}")
            if isinstance(format, FloatFormat):
                encoded = _narrowed(part, format.dtype, type_name)
            else:
                choose = search if format.factors else _rounded
                encoded = _packed(format, choose(format, part.reshape(-1, format.block)))
        result[start // format.block :][: len(encoded)] = encoded
    return result.reshape(rows, columns // format.block * format.block_bytes)


def _slice(values: np.ndarray, start: int) -> np.ndarray:
    """`SLICE` values from a flat index on. Flattening the whole matrix would copy one that is transposed."""
    row, column = divmod(start, values.shape[1])
    rows = values[row : (start + SLICE - 1) // values.shape[1] + 1]
    return rows.reshape(-1)[column : column + SLICE].astype(np.float32, copy=False)


def _rounded(format: LinearFormat, blocks: np.ndarray) -> Blocks:
    """The types with one scale a block. NumPy rounds each step as ggml does, where XLA would fuse some."""
    values = blocks.T.copy()
    low, high, top = values.min(0), values.max(0), 2**format.codes.bits - 1
    if format.has_minimum:
        values -= low
        d = (high - low) / top
    elif format.codes.signed:
        d = np.maximum(np.abs(low), np.abs(high)) / (top // 2)
    else:
        extreme, tied = np.where(high > -low, high, low), np.flatnonzero(high == -low)
        extreme[tied] = blocks[tied, np.abs(blocks[tied]).argmax(1)]
        d = extreme / -format.zero
    inverse = 1 / d
    values *= np.where(np.isinf(inverse), 0, inverse)
    if format.codes.signed:
        # Truncating twice a value, less the value truncated, rounds halves away from zero.
        codes = (2 * values).astype(np.int16) - values.astype(np.int16)
    else:
        values += format.zero + 0.5
        codes = values.clip(0, top, out=values)
    return Blocks(codes.astype(np.uint8), {"d": d, "dmin": low} if format.has_minimum else {"d": d})


def _narrowed(values: np.ndarray, dtype: np.dtype, type_name: str) -> np.ndarray:
    """`uint8[values, itemsize]`."""
    narrow = values.astype(dtype)
    if not np.isfinite(narrow).all():
        raise InputError(f"a value is too large for {type_name}")
    return narrow[:, None].view(np.uint8)


def _packed(format: LinearFormat, blocks: Blocks) -> np.ndarray:
    fields = {name: _narrowed(half, np.dtype(np.float16), format.name).T for name, half in blocks.halves.items()}
    fields |= _planes(format.codes, blocks.codes)
    if format.factors and blocks.factors is not None:
        fields |= _planes(format.factors, blocks.factors)
    return format.to_file(np.concatenate([fields[name] for name in format.spans]).T.copy())


def _planes(integers: Integers, values: np.ndarray) -> dict[str, np.ndarray]:
    """The inverse of `unpack_integers`: each field as `uint8[bytes, blocks]`."""
    fields, blocks = {}, values.shape[1]
    for plane in integers.planes:
        levels = (values & 2**plane.bits - 1).reshape(-1, 8 // plane.bits, plane.run * blocks)
        places = 1 << np.arange(0, 8, plane.bits, dtype=np.uint8)[:, None]
        fields[plane.field] = np.bitwise_or.reduce(levels * places, axis=1).reshape(-1, blocks)
        values = values >> plane.bits
    return fields
