"""The kernel behind `project_back`.

A task owns a span of the result's columns for one run of tokens. It unpacks that span of a few panels at a time, turns
it so that each lane is a column, and multiplies every token by it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I32, I64, POINTER, VOID, Code, Value, ceil_div
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.multiply import ROW_BYTES, write_stage
from realizar_jax.ops.cpu.panel_block import block_columns, panel_bytes
from realizar_jax.ops.cpu.pool import link_pool, parallel
from realizar_jax.ops.cpu.schedule import Schedule, Tiling, Tokens
from realizar_jax.ops.cpu.sums_of_products import add_to, sums_of_products
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.projection_back import ProjectBack
from realizar_jax.weights.formats import Format
from realizar_jax.weights.packed import format_of
from realizar_jax.weights.panels import PANEL_ROWS

_LEAST_SPAN = 64
_DEPTH = 6 * PANEL_ROWS  # The rows that are unpacked at a time.
_LONGEST_RUN = 264  # Long enough that unpacking costs little, and short enough that threads finish together.


class _Matrix(NamedTuple):
    y: Value
    height: Value
    panels: Value


class _Buffers(NamedTuple):
    matrices: list[_Matrix]
    result: Value
    columns: Value
    schedule: Schedule


def project_back_panels(call: ProjectBack, isa: InstructionSet) -> Arrays:
    """All of the call's weights must be panels. In a stack, experts must be whole panels."""
    experts = 1 if call.choice is None else call.weights[0].shape[0]
    tiling = Tiling((isa.float_tile,), _LONGEST_RUN)
    stages = tuple((f, library.link(write_stage, isa, "float32", f)) for f in map(format_of, call.weights))
    multiply, has_choice = library.link(write_multiply_back, isa), call.choice is not None
    name = library.register(write_project_back, isa, link_pool(isa), tiling, stages, multiply, has_choice)
    places = tiling.most_places(call.real.size, experts)
    types = [
        jax.ShapeDtypeStruct((Schedule.length(places, experts),), jnp.int32),
        jax.ShapeDtypeStruct((*call.real.shape, call.weights[0].shape[-1]), jnp.float32),
    ]
    arguments = (call.real, call.choice, list(zip(call.ys, call.weights, strict=True)))
    return (jax.ffi.ffi_call(name, types)(*jax.tree.leaves(arguments))[1],)


def write_project_back(
    module: ir.Module,
    name: str,
    isa: InstructionSet,
    pool: str,
    tiling: Tiling,
    stages: tuple[tuple[Format, str], ...],
    multiply: str,
    has_choice: bool,
) -> None:
    code = Handler(module, name)
    real, choice = code.next_argument().data, code.next_argument().data if has_choice else None
    pairs = [(code.next_argument(), code.next_argument()) for _ in stages]
    tables, result = code.next_result(), code.next_result()
    matrices = [_Matrix(y.data, y.size(2), panels.data) for y, panels in pairs]

    experts = pairs[0][1].size(0) * PANEL_ROWS // matrices[0].height if has_choice else code.value(1)
    tokens, columns = Tokens(result.size(0) * result.size(1), real, choice, experts), result.size(2)
    schedule = Schedule.within(tables.data, tokens.total + (tiling.full - 1) * tokens.total.minimum(experts), experts)
    span = max(_LEAST_SPAN, *(block_columns(format) for format, _ in stages))
    _, runs = schedule.fill(tokens, tiling, ceil_div(columns, span))
    result.data.clear(4 * tokens.total * columns)

    buffers = _Buffers(matrices, result.data, columns, schedule)
    with parallel(code, pool, runs * ceil_div(columns, span), buffers) as (task, inside):
        _multiply_span(inside, isa, stages, multiply, span, task)
    code.succeed()


def _multiply_span(
    buffers: _Buffers,
    isa: InstructionSet,
    stages: tuple[tuple[Format, str], ...],
    multiply: str,
    span: int,
    task: Value,
) -> None:
    code, columns, spans = task.code, buffers.columns, ceil_div(buffers.columns, span)
    (first, tokens, expert), start = buffers.schedule.run(task // spans), task % spans * span
    count = (columns - start).minimum(span)
    staged, strips = code.stack(span * ROW_BYTES), code.stack(4 * span * _DEPTH)
    for (format, stage), (y, height, panels) in zip(stages, buffers.matrices, strict=True):
        with code.loop(height, step=_DEPTH) as top:
            depth = (height - top).minimum(_DEPTH)
            with code.loop(depth, step=PANEL_ROWS) as row:
                panel = panels + (expert * height + top + row) // PANEL_ROWS * panel_bytes(format, columns)
                code.call(stage, VOID, panel + panel_bytes(format, start), count, staged)
                _turn(isa, staged, count, strips, row)
            order, result = buffers.schedule.order + 4 * first, buffers.result + 4 * start
            code.call(multiply, VOID, strips, depth, count, order, tokens, y + 4 * top, height, result, columns)


def _turn(isa: InstructionSet, staged: Value, columns: Value, strips: Value, top: Value) -> None:
    """From one panel's `staged[column, 32]` into `strips[strip, row, two vectors of columns]`, from row `top` on."""
    code, lanes, width = staged.code, isa.lanes, 2 * isa.lanes
    with code.loop(columns, step=lanes) as column, code.loop(PANEL_ROWS, step=lanes) as row:
        square = [(staged + (column + lane) * ROW_BYTES + 4 * row).load(F32, lanes) for lane in range(lanes)]
        corner = strips + 4 * ((column // width * _DEPTH + top + row) * width + column % width)
        for offset, values in enumerate(maths.transposed(square)):
            (corner + 4 * width * offset).store(values)


def write_multiply_back(module: ir.Module, name: str, isa: InstructionSet) -> None:
    """Adds `y[token, :depth] @ strips` to `result[token, :count]`, for the tokens that `order` lists."""
    code = Code(module, name, [POINTER, I64, I64, POINTER, I64, POINTER, I64, POINTER, I64])
    strips, depth, count, order, tokens, y, height, result, columns = code.arguments
    tile, width = isa.float_tile, 2 * isa.lanes
    copied = code.stack(4 * tile * _DEPTH)  # The rows of `y` may lie a power of two apart, and evict one another.

    def token(place: Value) -> Value:
        """The last one fills the spare places."""
        return (order + 4 * place.minimum(tokens - 1)).load(I32).to(I64)

    with code.loop(tokens, step=tile) as first:
        with code.loop(tile) as place:
            (copied + 4 * _DEPTH * place).copy_from(y + 4 * height * token(first + place), 4 * depth)
            following = y + 4 * height * token(first + place + tile)
            for line in range(0, 4 * _DEPTH, CACHE_LINE):
                (following + line).prefetch(2)
        with code.loop(count, step=width) as column:
            strip = strips + 4 * _DEPTH * column
            targets = [result + 4 * (token(first + place) * columns + column) for place in range(tile)]
            for target in targets:
                target.prefetch()
            sums = sums_of_products(
                isa,
                depth,
                tile,
                lambda row, k: copied + 4 * k + 4 * _DEPTH * row,
                width,
                lambda k: strip + 4 * width * k,
            )
            for row, (target, registers) in enumerate(zip(targets, sums, strict=True)):
                with code.when(first + row < tokens):
                    add_to(target, registers)
    code.finish()
