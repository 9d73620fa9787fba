"""The kernel behind `project`: normalise and round the real tokens, then share out the panels."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.arithmetic import GROUP, Arithmetic, arithmetic_for
from realizar_jax.ops.cpu.emit import F32, I8, I32, I64, VOID, Value, Variable, ceil_div, vector
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.multiply import ROW_BYTES, link_multiply, tile_size
from realizar_jax.ops.cpu.panel_block import panel_bytes
from realizar_jax.ops.cpu.pool import link_pool, parallel
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.options import Rounding
from realizar_jax.ops.projection import Project
from realizar_jax.weights.formats import Format
from realizar_jax.weights.packed import format_of
from realizar_jax.weights.panels import PANEL_ROWS

_MOST_TOKENS_PER_TASK = 528


@dataclass(frozen=True)
class _Matrix:
    format: Format
    multiply: str
    biased: bool


@dataclass(frozen=True)
class _Variant:
    """All that is fixed when the kernel is generated. It reads every size from its buffers."""

    matrices: tuple[_Matrix, ...]
    rounding: Rounding
    tile: int
    epsilon: float | None
    gated: bool
    has_residual: bool

    @property
    def tokens_per_task(self) -> int:
        return _MOST_TOKENS_PER_TASK // self.tile * self.tile

    def sources(self, result: int) -> range:
        """The matrices that make a result."""
        return range(2) if self.gated else range(result, result + 1)


class _Buffers(NamedTuple):
    x: Value
    norm: Value | None
    panels: list[Value]
    biases: list[Value | None]
    residual: Value | None
    results: list[Value]
    widths: list[Value]
    columns: Value
    order: Value
    """The numbers of the real tokens."""
    real_count: Value
    records: Value


def project_panels(call: Project, isa: InstructionSet, rounding: Rounding) -> Arrays:
    """All of the call's weights must be panels that take this rounding."""
    arithmetic, tokens, columns = arithmetic_for(isa, rounding), call.real.size, call.x.shape[-1]
    formats, tile = [format_of(weight) for weight in call.weights], tile_size(arithmetic, tokens)
    matrices = tuple(
        _Matrix(format, link_multiply(arithmetic, format, tokens), bias is not None)
        for format, bias in zip(formats, call.biases, strict=True)
    )
    epsilon = None if call.norm is None else call.epsilon
    variant = _Variant(matrices, rounding, tile, epsilon, call.gated, call.residual is not None)
    widths = [weight.shape[0] for weight in call.weights[: 1 if call.gated else None]]
    types = [
        jax.ShapeDtypeStruct((tokens,), jnp.int32),
        jax.ShapeDtypeStruct((ceil_div(tokens, tile) * tile, columns // GROUP, arithmetic.record_bytes), jnp.uint8),
        *(jax.ShapeDtypeStruct((*call.real.shape, width), jnp.float32) for width in widths),
    ]
    kernel = jax.ffi.ffi_call(library.register(write_project, isa, link_pool(isa), variant), types)
    return tuple(kernel(*jax.tree.leaves((call.x, call.real, call.norm, call.weights, call.biases, call.residual)))[2:])


def write_project(module: ir.Module, name: str, isa: InstructionSet, pool: str, variant: _Variant) -> None:
    code, arithmetic, tile = Handler(module, name), arithmetic_for(isa, variant.rounding), variant.tile
    x, real = code.next_argument(), code.next_argument().data
    norm = None if variant.epsilon is None else code.next_argument().data
    panels = [code.next_argument().data for _ in variant.matrices]
    biases = [code.next_argument().data if matrix.biased else None for matrix in variant.matrices]
    residual = code.next_argument().data if variant.has_residual else None
    order, records = code.next_result().data, code.next_result().data
    outputs = [code.next_result() for _ in range(1 if variant.gated else len(panels))]
    results, widths = [output.data for output in outputs], [output.size(2) for output in outputs]

    count = Variable(code.value(0))
    with code.loop(x.size(0) * x.size(1)) as token, code.either((real + token).load(I8) > 0) as (is_real, is_padding):
        with is_real:
            (order + 4 * count.value).store(token.to(I32))
            count.value += 1
        with is_padding:
            for result, width in zip(results, widths, strict=True):
                (result + 4 * token * width).clear(4 * width)

    buffers = _Buffers(x.data, norm, panels, biases, residual, results, widths, x.size(2), order, count.value, records)
    with parallel(code, pool, ceil_div(count.value, tile), buffers) as (index, inside):
        _write_records(inside, variant, arithmetic, index)
    tasks = ceil_div(count.value, variant.tokens_per_task) * sum(ceil_div(width, PANEL_ROWS) for width in widths)
    with parallel(code, pool, tasks, buffers) as (index, inside):
        _multiply_panel(inside, variant, arithmetic, index)
    code.succeed()


def _token(buffers: _Buffers, index: Value) -> Value:
    return (buffers.order + 4 * index).load(I32).to(I64)


def _write_records(buffers: _Buffers, variant: _Variant, arithmetic: Arithmetic, tile: Value) -> None:
    code, columns, group_bytes = tile.code, buffers.columns, variant.tile * arithmetic.record_bytes
    with code.loop(variant.tile) as place:
        # The last token fills the spare places of the last tile.
        row = buffers.x + 4 * columns * _token(buffers, (tile * variant.tile + place).minimum(buffers.real_count - 1))
        if variant.epsilon is not None:
            squares = Variable(code.value(0, vector(F32, GROUP)))
            with code.loop(columns, step=GROUP) as column:
                values = (row + 4 * column).load(F32, GROUP)
                squares.value = values.fma(values, squares.value)
            inverse_rms = maths.inverse_rms(squares.value, columns, variant.epsilon)
        with code.loop(columns, step=GROUP) as column:
            values = (row + 4 * column).load(F32, GROUP)
            if buffers.norm is not None:
                values = values * inverse_rms * (buffers.norm + 4 * column).load(F32, GROUP)
            group = buffers.records + (tile * columns + column) // GROUP * group_bytes
            arithmetic.write_record(group + place * arithmetic.record_bytes, values)


def _multiply_panel(buffers: _Buffers, variant: _Variant, arithmetic: Arithmetic, task: Value) -> None:
    """Tasks go through the panels of every result for one run of tokens, and then for the next."""
    code, columns = task.code, buffers.columns
    counts = [ceil_div(width, PANEL_ROWS) for width in buffers.widths]
    first, panel = task // sum(counts) * variant.tokens_per_task, task % sum(counts)
    tokens = (buffers.real_count - first).minimum(variant.tokens_per_task)
    records = buffers.records + first * (columns // GROUP) * arithmetic.record_bytes
    totals = [code.stack(variant.tokens_per_task * ROW_BYTES) for _ in variant.sources(0)]
    for result, count in enumerate(counts):
        with code.when((panel >= 0) & (panel < count)):
            for source, total in zip(variant.sources(result), totals, strict=True):
                matrix = variant.matrices[source]
                weights = buffers.panels[source] + panel * panel_bytes(matrix.format, columns)
                code.call(matrix.multiply, VOID, weights, columns, records, ceil_div(tokens, variant.tile), total)
            start = panel * PANEL_ROWS
            rows = buffers.widths[result] - start
            with code.loop(tokens) as index:
                token, sums = _token(buffers, first + index), [total + index * ROW_BYTES for total in totals]
                with code.when(rows >= PANEL_ROWS):
                    _finish(buffers, variant, result, token, start, [total.load(F32, PANEL_ROWS) for total in sums])
                with code.when(rows < PANEL_ROWS), code.loop(rows) as row:
                    _finish(buffers, variant, result, token, start + row, [(t + 4 * row).load(F32) for t in sums])
        panel -= count


def _finish(buffers: _Buffers, variant: _Variant, result: int, token: Value, row: Value, sums: list[Value]) -> None:
    lanes, biases = sums[0].lanes, [buffers.biases[source] for source in variant.sources(result)]
    sums = [y if bias is None else y + (bias + 4 * row).load(F32, lanes) for y, bias in zip(sums, biases, strict=True)]
    value = maths.silu(sums[0]) * sums[1] if variant.gated else sums[0]
    offset = 4 * (token * buffers.widths[result] + row)
    if buffers.residual is not None:
        value += (buffers.residual + offset).load(F32, lanes)
    (buffers.results[result] + offset).store(value)
