"""An APR file's own encodings, as types that the layouts and kernels know."""

import math
from dataclasses import replace

import numpy as np

from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.host import Columns, Form, HostWeight, stored_shape
from realizar_jax.weights.unpack import unpack_rows


def apr_form(type_name: str, shape: tuple[int, ...], nbytes: int) -> Form:
    """Vectors, and matrices whose blocks run on from row to row, become float32."""
    format = FORMATS["Q4_0" if type_name == "APR_Q4" else type_name]
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    stored = columns + -columns % format.block
    is_in_rows = type_name == "APR_Q8" or nbytes == rows * stored // format.block * format.block_bytes
    if len(shape) < 2 or not is_in_rows or (type_name == "APR_Q4" and stored > columns):
        return Form("F32")
    return Form(format.name, None if stored == columns else Columns(run=columns, order=(0,)))


def from_apr(type_name: str, shape: tuple[int, ...], raw: np.ndarray) -> HostWeight:
    """No value changes."""
    raw, rows, columns = raw.reshape(-1), math.prod(shape[:-1]), math.prod(shape[-1:])
    form = apr_form(type_name, shape, raw.size)
    if type_name == "APR_Q4":
        type_name, raw = "Q4_0", _q4_0_blocks(raw)
    elif type_name == "APR_Q8":
        raw = _blocks_with_the_scale(raw, rows, columns)
    if form.type != type_name or len(shape) < 2:
        values = unpack_rows(type_name, raw.reshape(1, -1))[0, : rows * columns]
        return HostWeight.from_values(values.reshape(shape))
    return replace(HostWeight.from_bytes(type_name, stored_shape(shape, type_name), raw), columns=form.columns)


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
