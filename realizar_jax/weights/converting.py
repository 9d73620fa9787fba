"""Changing a weight's type, or the order of its columns, on the host."""

from dataclasses import replace

import numpy as np

from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.host import Columns, Form, HostWeight
from realizar_jax.weights.quantizers import quantize_rows

_ELEMENTS_AT_ONCE = 1 << 22


def convert_weight(weight: HostWeight, form: Form) -> HostWeight:
    """Blocks move whole where they can. Otherwise a few rows at a time are unpacked and packed again."""
    if weight.form == form:
        return weight
    if weight.type == form.type and weight.form.can_move_to(form.columns):
        data = _in_items(weight, weight.columns).restored(weight.data) if weight.columns else weight.data
        return HostWeight(
            form.type, _in_items(weight, form.columns).stored(data) if form.columns else data, form.columns
        )

    format, columns = FORMATS[form.type], weight.shape[-1]
    rows = weight.data.reshape(-1, weight.data.shape[-1])
    raw = np.empty((len(rows), columns // format.block * format.block_bytes), np.uint8)
    step = max(1, _ELEMENTS_AT_ONCE // columns)
    for first in range(0, len(rows), step):
        values = replace(weight, data=rows[first : first + step]).values()
        values = form.columns.stored(values) if form.columns else values
        exact = form.type == "F32"  # Which also holds NaN and infinity.
        raw[first : first + step] = (
            values.astype(np.float32, order="C").view(np.uint8) if exact else quantize_rows(form.type, values)
        )
    return replace(HostWeight.from_bytes(form.type, weight.shape, raw), columns=form.columns)


def _in_items(weight: HostWeight, columns: Columns) -> Columns:
    """The same order, with runs counted in the floats or bytes of the weight's data."""
    format = FORMATS[weight.type]
    return replace(columns, run=columns.run // format.block * format.block_bytes // weight.data.itemsize)
