"""An APR file's own encodings, as types that the layouts and kernels know."""

import math
from dataclasses import replace

import numpy as np

from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.host import Columns, HostWeight
from realizar_jax.weights.unpack import unpack_rows


def from_apr(type_name: str, shape: tuple[int, ...], raw: np.ndarray) -> HostWeight:
    """No value changes. Vectors, and matrices whose blocks run on from row to row, become float32."""
    raw, rows, columns = raw.reshape(-1), math.prod(shape[:-1]), math.prod(shape[-1:])
    is_flat = type_name == "APR_Q4" and columns % FORMATS["Q4_0"].block > 0
    if type_name == "APR_Q4":
        type_name, raw = "Q4_0", _q4_0_blocks(raw)
    elif type_name == "APR_Q8":
        raw = _blocks_with_the_scale(raw, rows, columns)
    format = FORMATS[type_name]
    stored = columns + -columns % format.block
    if is_flat or len(shape) < 2 or raw.size != rows * stored // format.block * format.block_bytes:
        values = unpack_rows(type_name, raw.reshape(1, -1))[0, : rows * columns]
        return HostWeight.from_values(values.reshape(shape))
    weight = HostWeight.from_bytes(type_name, (*shape[:-1], stored), raw)
    return weight if stored == columns else replace(weight, columns=Columns(run=columns, order=(0,)))


def _q4_0_blocks(raw: np.ndarray) -> np.ndarray:
    """APR puts neighbours in one byte, and Q4_0 weights that are 16 apart."""
    blocks = raw.reshape(-1, FORMATS["Q4_0"].block_bytes).copy()
    first, second = blocks[:, 2:10], blocks[:, 10:]
    blocks[:, 2::2], blocks[:, 3::2] = first & 0x0F | second << 4, first >> 4 | second & 0xF0
    return blocks.reshape(-1)


def _blocks_with_the_scale(raw: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The tensor's one scale goes before every block, and zeros fill up each row's last."""
    block = FORMATS["APR_Q8"].block
    codes = np.pad(raw[4:].reshape(rows, columns), ((0, 0), (0, -columns % block))).reshape(-1, block)
    return np.concatenate([np.broadcast_to(raw[:4], (len(codes), 4)), codes], axis=1).reshape(-1)
