"""The kernel behind `project`: put the real tokens in order, normalise and round them, then share out the panels."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.arithmetic import GROUP, Arithmetic, Method
from realizar_jax.ops.cpu.byte_arithmetic import ByteArithmetic
from realizar_jax.ops.cpu.emit import F32, I8, I64, VOID, Value, Variable, ceil_div, vector
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.methods import arithmetic_for, method_for
from realizar_jax.ops.cpu.multiply import ROW_BYTES, link_multiply, tile_size, write_twin_multiply
from realizar_jax.ops.cpu.panel_block import panel_bytes
from realizar_jax.ops.cpu.pool import link_pool, parallel, thread_limit
from realizar_jax.ops.cpu.schedule import Schedule, Tiling, Tokens
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.options import Rounding
from realizar_jax.ops.projection import Activation, Project
from realizar_jax.weights.formats import Format
from realizar_jax.weights.packed import format_of
from realizar_jax.weights.panels import PANEL_ROWS

_MOST_DECODED = 64  # More tokens than this are a prompt, where a last tile that is too large matters little.
_MOST_THREADS_FOR_TWINS = 8


@dataclass(frozen=True)
class _Matrix:
    format: Format
    multiply_one: tuple[str, ...]
    """For one tile of each size."""
    multiply_many: str
    """For any number of full tiles, or else for twins."""
    biased: bool


@dataclass(frozen=True)
class _Variant:
    """All that is fixed when the kernel is generated. It reads every size from its buffers."""

    matrices: tuple[_Matrix, ...]
    method: Method
    tiling: Tiling
    epsilon: float | None
    has_norm_bias: bool
    has_choice: bool
    activation: Activation | None
    has_residual: bool
    has_twins: bool
    """Whether a single token meets two panels at once."""

    @property
    def panels_for_a_task(self) -> int:
        """Twins are a panel from each of a gated result's matrices, or else two panels of one."""
        return 2 if self.has_twins and len(self.sources[0]) == 1 else 1

    @property
    def sources(self) -> list[list[int]]:
        """For each result, the matrices that make it."""
        matrices = list(range(len(self.matrices)))
        return [matrices] if self.activation else [[matrix] for matrix in matrices]


class _Buffers(NamedTuple):
    x: Value
    norm: Value | None
    norm_bias: Value | None
    panels: list[Value]
    biases: list[Value | None]
    residual: Value | None
    results: list[Value]
    widths: list[Value]
    columns: Value
    schedule: Schedule
    records: Value


def project_panels(call: Project, isa: InstructionSet, rounding: Rounding) -> Arrays:
    """All of the call's weights must be panels that take this rounding. In a stack, experts must be whole panels."""
    experts, columns = 1 if call.choice is None else call.weights[0].shape[0], call.x.shape[-1]
    arithmetic = arithmetic_for(
        isa, method_for(isa, rounding, list(map(format_of, call.weights)), call.real.size // experts)
    )
    variant = _variant(call, arithmetic)
    places = variant.tiling.most_places(call.real.size, experts)
    widths = [call.weights[first].shape[-2] for first, *_ in variant.sources]
    types = [
        jax.ShapeDtypeStruct((Schedule.length(places, experts),), jnp.int32),
        jax.ShapeDtypeStruct((places, columns // GROUP, arithmetic.record_bytes), jnp.uint8),
        *(jax.ShapeDtypeStruct((*call.real.shape, width), jnp.float32) for width in widths),
    ]
    norm = None if call.norm is None else (call.norm, call.norm_bias)
    arguments = (call.x, call.real, call.choice, norm, call.weights, call.biases, call.residual)
    kernel = jax.ffi.ffi_call(library.register(write_project, isa, link_pool(isa), variant), types)
    return tuple(kernel(*jax.tree.leaves(arguments))[2:])


def _variant(call: Project, arithmetic: Arithmetic) -> _Variant:
    tokens, largest = call.real.size, arithmetic.largest_tile
    # Any number of the tokens may choose one expert, or be real. Kernels for floats are slow to generate.
    if call.choice is not None or (tokens <= _MOST_DECODED and isinstance(arithmetic, ByteArithmetic)):
        counts, many = [*range(1, min(tokens, largest) + 1)], tokens if tokens <= largest else 2 * largest
    else:
        counts, many = [1, tokens] if tokens <= _MOST_DECODED else [tokens], tokens
    formats = list(map(format_of, call.weights))
    # Twins halve the tasks, and many threads fill the memory's bus without them.
    twins = tokens == 1 and thread_limit() <= _MOST_THREADS_FOR_TWINS and not (call.gated and formats[0] != formats[1])
    few = {tile_size(arithmetic, count): count for count in counts}

    def matrix(format: Format, bias: jax.Array | None) -> _Matrix:
        if twins:
            name = library.link(write_twin_multiply, arithmetic.isa, arithmetic.method, format)
            return _Matrix(format, (), name, bias is not None)
        one = tuple(link_multiply(arithmetic, format, count) for count in few.values())
        return _Matrix(format, one, link_multiply(arithmetic, format, many), bias is not None)

    return _Variant(
        matrices=tuple(map(matrix, formats, call.biases)),
        method=arithmetic.method,
        tiling=Tiling(tuple(few)),
        epsilon=None if call.norm is None else call.epsilon,
        has_norm_bias=call.norm is not None and call.norm_bias is not None,
        has_choice=call.choice is not None,
        activation=call.activation,
        has_residual=call.residual is not None,
        has_twins=twins,
    )


def write_project(module: ir.Module, name: str, isa: InstructionSet, pool: str, variant: _Variant) -> None:
    code, arithmetic = Handler(module, name), arithmetic_for(isa, variant.method)

    def optional(present: bool) -> Value | None:
        return code.next_argument().data if present else None

    x, real = code.next_argument(), code.next_argument().data
    choice, norm, norm_bias = map(optional, (variant.has_choice, variant.epsilon is not None, variant.has_norm_bias))
    matrices = [code.next_argument() for _ in variant.matrices]
    biases, residual = [optional(matrix.biased) for matrix in variant.matrices], optional(variant.has_residual)
    tables, records = code.next_result(), code.next_result()
    outputs = [code.next_result() for _ in variant.sources]
    results, widths = [output.data for output in outputs], [output.size(2) for output in outputs]

    experts = matrices[0].size(0) * PANEL_ROWS // widths[0] if variant.has_choice else code.value(1)
    tokens = Tokens(x.size(0) * x.size(1), real, choice, experts)
    schedule = Schedule.within(tables.data, records.size(0), experts)
    tasks = sum((ceil_div(width, PANEL_ROWS * variant.panels_for_a_task) for width in widths), code.value(0))
    tiles, runs = schedule.fill(tokens, variant.tiling, tasks)

    panels = [matrix.data for matrix in matrices]
    buffers = _Buffers(
        x.data, norm, norm_bias, panels, biases, residual, results, widths, x.size(2), schedule, records.data
    )
    with parallel(code, pool, tiles.maximum(1), (buffers, tokens, tiles)) as (index, captured):
        _prepare_tile(*captured, variant, arithmetic, index)
    with parallel(code, pool, runs * tasks, buffers, is_brief=tiles <= 2 * runs) as (index, inside):
        _multiply_panels(inside, variant, arithmetic, index)
    code.succeed()


def _prepare_tile(
    buffers: _Buffers, tokens: Tokens, tiles: Value, variant: _Variant, arithmetic: Arithmetic, tile: Value
) -> None:
    """Also clears the results of a share of the padding, even if there is no tile."""
    code = tile.code
    with code.loop(tokens.total, start=tile, step=tiles.maximum(1)) as token:
        for result, width in zip(buffers.results, buffers.widths, strict=True):
            with code.when((tokens.real + token).load(I8).equals(0)):
                (result + 4 * token * width).clear(4 * width)
    with code.when(tile < tiles):
        _write_records(buffers, variant, arithmetic, tile)


def _records(buffers: _Buffers, arithmetic: Arithmetic, first_place: Value) -> Value:
    """Where a tile's records begin."""
    return buffers.records + first_place * (buffers.columns // GROUP) * arithmetic.record_bytes


def _write_records(buffers: _Buffers, variant: _Variant, arithmetic: Arithmetic, tile: Value) -> None:
    code, columns = tile.code, buffers.columns
    first, tokens = buffers.schedule.tile(tile)
    size = variant.tiling.size(tokens)
    with code.loop(size) as place:
        # The last token fills the spare places.
        row = buffers.x + 4 * columns * buffers.schedule.token(first + place.minimum(tokens - 1))
        if buffers.norm_bias is not None:
            sums = Variable(code.value(0, vector(F32, GROUP)))
            with code.loop(columns, step=GROUP) as column:
                sums.value += (row + 4 * column).load(F32, GROUP)
            mean = sums.value.sum() / columns.to(F32)

        def centred(column: Value) -> Value:
            values = (row + 4 * column).load(F32, GROUP)
            return values if buffers.norm_bias is None else values - mean

        if variant.epsilon is not None:
            squares = Variable(code.value(0, vector(F32, GROUP)))
            with code.loop(columns, step=GROUP) as column:
                values = centred(column)
                squares.value = values.fma(values, squares.value)
            inverse_rms = maths.inverse_rms(squares.value, columns, variant.epsilon)
        with code.loop(columns, step=GROUP) as column:
            values = centred(column)
            if buffers.norm is not None:
                values = values * inverse_rms * (buffers.norm + 4 * column).load(F32, GROUP)
            if buffers.norm_bias is not None:
                values += (buffers.norm_bias + 4 * column).load(F32, GROUP)
            offset = (column // GROUP * size + place) * arithmetic.record_bytes
            arithmetic.write_record(_records(buffers, arithmetic, first) + offset, values)


def _multiply_panels(buffers: _Buffers, variant: _Variant, arithmetic: Arithmetic, task: Value) -> None:
    """Tasks go through the panels of every result for one run of tokens, and then for the next.

    With two panels each, they go through both halves of a matrix at once.
    """
    code, counts = task.code, [ceil_div(width, PANEL_ROWS * variant.panels_for_a_task) for width in buffers.widths]
    (first, tokens, expert), panel = buffers.schedule.run(task // sum(counts)), task % sum(counts)
    room = (1 if variant.has_twins else variant.tiling.run) * ROW_BYTES
    totals = code.stack(2 * room)
    for result, (count, sources, width) in enumerate(zip(counts, variant.sources, buffers.widths, strict=True)):
        with code.when((panel >= 0) & (panel < count)):
            height = ceil_div(width, PANEL_ROWS)
            last = (panel + count < height).select(panel + count, panel)
            weights = [
                buffers.panels[source]
                + (expert * height + each) * panel_bytes(variant.matrices[source].format, buffers.columns)
                for each in (panel, last)[: variant.panels_for_a_task]
                for source in sources
            ]
            if variant.has_twins:
                code.call(
                    variant.matrices[sources[0]].multiply_many, VOID, *weights, buffers.columns, buffers.records, totals
                )
            else:
                for place, (source, start) in enumerate(zip(sources, weights, strict=True)):
                    _multiply_run(buffers, variant, arithmetic, source, start, first, tokens, totals + place * room)
            with code.loop(last + 1, start=panel, step=count) as each, code.loop(tokens) as index:
                own = totals + ((each > panel).extend(I64) + index) * ROW_BYTES
                sums = [own + place * room for place in range(len(sources))]
                _finish_panel(buffers, variant, result, buffers.schedule.token(first + index), each * PANEL_ROWS, sums)
        panel -= count


def _finish_panel(
    buffers: _Buffers, variant: _Variant, result: int, token: Value, start: Value, sums: list[Value]
) -> None:
    code, rows = token.code, buffers.widths[result] - start
    with code.when(rows >= PANEL_ROWS):
        _finish(buffers, variant, result, token, start, [total.load(F32, PANEL_ROWS) for total in sums])
    with code.when(rows < PANEL_ROWS), code.loop(rows) as row:
        _finish(buffers, variant, result, token, start + row, [(total + 4 * row).load(F32) for total in sums])


def _multiply_run(
    buffers: _Buffers,
    variant: _Variant,
    arithmetic: Arithmetic,
    source: int,
    weights: Value,
    first: Value,
    tokens: Value,
    totals: Value,
) -> None:
    """Full tiles go first, since they have the most to multiply while the panel arrives from memory."""
    code, tiling, matrix = weights.code, variant.tiling, variant.matrices[source]

    def multiply(name: str, skipped: Value, tiles: Value) -> None:
        records = _records(buffers, arithmetic, first + skipped)
        code.call(name, VOID, weights, buffers.columns, records, tiles, totals + skipped * ROW_BYTES)

    last = (tokens - 1) // tiling.full
    last_size = tiling.size(tokens - last * tiling.full)
    full_tiles = last_size.equals(tiling.full).select(last + 1, last)
    for name, suits in ((matrix.multiply_one[-1], full_tiles.equals(1)), (matrix.multiply_many, full_tiles > 1)):
        with code.when(suits):
            multiply(name, code.value(0), full_tiles)
    for size, name in zip(tiling.sizes[:-1], matrix.multiply_one, strict=False):
        with code.when(last_size.equals(size)):
            multiply(name, last * tiling.full, code.value(1))


def _finish(buffers: _Buffers, variant: _Variant, result: int, token: Value, row: Value, sums: list[Value]) -> None:
    lanes, biases = sums[0].lanes, [buffers.biases[source] for source in variant.sources[result]]
    sums = [y if bias is None else y + (bias + 4 * row).load(F32, lanes) for y, bias in zip(sums, biases, strict=True)]
    value = maths.ACTIVATIONS[variant.activation](sums[0]) if variant.activation else sums[0]
    if len(sums) == 2:
        value *= sums[1]
    offset = 4 * (token * buffers.widths[result] + row)
    if buffers.residual is not None:
        value += (buffers.residual + offset).load(F32, lanes)
    (buffers.results[result] + offset).store(value)
