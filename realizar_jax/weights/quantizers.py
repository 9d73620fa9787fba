"""From floats to the bytes that a file holds."""

import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.weights.formats import FORMATS, BlockFormat, FloatFormat, Integers
from realizar_jax.weights.quantizers_search import SLICE, Blocks, search

QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "F32", "F16", "BF16")


def quantize_rows(type_name: str, values: np.ndarray) -> np.ndarray:
    """Floats `[rows, columns]` as `uint8[rows, row_bytes]`. They are read a slice at a time, so they may be mapped."""
    if type_name not in QUANTIZED_TYPES:
        raise InputError(f"cannot quantise to {type_name!r}: choose from {', '.join(QUANTIZED_TYPES)}")
    format = FORMATS[type_name]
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
                encoded = _narrowed(part[:, None], format.dtype, type_name)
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


def _rounded(format: BlockFormat, values: np.ndarray) -> Blocks:
    """The types with one scale a block. NumPy rounds each step as ggml does, where XLA would fuse some."""
    top = 2**format.codes.bits - 1
    dmin = None
    if format.has_minimum:
        dmin = _picked(values, values.argmin(1))
        d = (_picked(values, values.argmax(1)) - dmin) / top
        values = values - dmin
    else:
        extreme = _picked(values, np.abs(values).argmax(1))
        d = np.abs(extreme) / (top // 2) if format.codes.signed else extreme / -format.zero
    inverse = 1 / d
    steps = values * np.where(np.isfinite(inverse), inverse, 0)
    if format.codes.signed:
        # Halves go away from zero. Adding 0.5 itself would also carry the float just below a half.
        steps += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), steps)
        return Blocks(steps.astype(np.int8), d)
    steps += format.zero + 0.5
    return Blocks(steps.clip(0, top, out=steps).astype(np.uint8), d, dmin)


def _picked(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, columns[:, None], 1)


def _narrowed(values: np.ndarray, dtype: np.dtype, type_name: str) -> np.ndarray:
    narrow = values.astype(dtype, order="C")
    if not np.isfinite(narrow).all():
        raise InputError(f"a value is too large for {type_name}")
    return narrow.view(np.uint8)


def _packed(format: BlockFormat, blocks: Blocks) -> np.ndarray:
    fields = _planes(format.codes, blocks.codes)
    if format.factors and blocks.factors is not None:
        fields |= _planes(format.factors, blocks.factors)
    for name, half in (("d", blocks.d), ("dmin", blocks.dmin)):
        if half is not None:
            fields[name] = _narrowed(half, np.dtype(np.float16), format.name)
    return format.to_file(np.concatenate([fields[name] for name in format.spans], axis=1))


def _planes(integers: Integers, values: np.ndarray) -> dict[str, np.ndarray]:
    """The inverse of `unpack_integers`, on four bytes at a time."""
    words = np.ascontiguousarray(values).view("<u4")
    fields, filled = {}, 0
    for plane in integers.planes:
        bits = words >> filled & 0x01010101 * (2**plane.bits - 1)
        levels = bits.reshape(len(words), -1, 8 // plane.bits, plane.run // 4)
        packed = levels[:, :, 0].copy()
        for level in range(1, levels.shape[2]):
            packed |= levels[:, :, level] << level * plane.bits
        fields[plane.field] = packed.reshape(len(words), -1).view(np.uint8)
        filled += plane.bits
    return fields
