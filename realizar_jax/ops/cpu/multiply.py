"""One panel of weights times some tiles of tokens.

`multiply(panel, columns, records, tiles, totals)` writes float32 `totals[token, 32]`. The records lie in the order
`[tile, group, token]`. A few tokens unpack the weights in registers as they stream past. Many tokens unpack them
once into a buffer that stays in cache.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from realizar_jax.ops.cpu import library
from realizar_jax.ops.cpu.arithmetic import GROUP, Arithmetic, Fetch, Method, Operand, Totals
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I32, I64, POINTER, VOID, Code, Value, Variable, ceil_div
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.methods import arithmetic_for
from realizar_jax.ops.cpu.panel_block import PanelBlock, block_columns, panel_bytes, unrolled_columns, unrolled_parts
from realizar_jax.ops.cpu.stepping import number_of
from realizar_jax.weights.codes import Place
from realizar_jax.weights.formats import BlockFormat, Format
from realizar_jax.weights.panels import PANEL_ROWS

ROW_BYTES = 4 * PANEL_ROWS
"""One 32-bit value for each of a panel's rows."""
_MOST_DIRECT_TOKENS = 6
_STAGE_VECTORS = 512  # 16 KiB with AVX2 and 32 with AVX-512, which leaves room in the nearest cache.
_PREFETCH_BYTES = 8 << 10  # In a busy loop, the processor's own prefetching reaches only half its bandwidth.
_LEAST_TWIN_PREFETCH_BYTES = 1 << 10
_SIGNATURE = [POINTER, I64, POINTER, I64, POINTER]


def tile_size(arithmetic: Arithmetic, tokens: int) -> int:
    """Few sizes, since each is another kernel to compile, and tiles that come out nearly full."""
    even = ceil_div(tokens, ceil_div(tokens, arithmetic.largest_tile))
    return 1 if tokens == 1 else min(even + even % 2, arithmetic.largest_tile)


def link_multiply(arithmetic: Arithmetic, format: Format, tokens: int) -> str:
    isa, method, tile = arithmetic.isa, arithmetic.method, tile_size(arithmetic, tokens)
    # With few registers, the unrolled code of a long block is slower than the buffer from three tokens on.
    too_long = isa.has_few_registers and tile > 2 and unrolled_columns(format) > 2 * GROUP
    if not too_long and (tokens <= min(tile, _MOST_DIRECT_TOKENS) or not arithmetic.is_worth_staging):
        return library.link(write_direct_multiply, isa, method, format, tile)
    stage = library.link(write_stage, isa, method, format)
    return library.link(write_staged_multiply, isa, method, format, tile, stage)


def write_direct_multiply(
    module: ir.Module, name: str, isa: InstructionSet, method: Method, format: Format, tile: int
) -> None:
    code, arithmetic = Code(module, name, _SIGNATURE), arithmetic_for(isa, method)
    panel, columns, records, tiles, output = code.arguments
    vectors, step = PANEL_ROWS // isa.lanes if tile == 1 else 2, block_columns(format)
    output.clear(tiles * (tile * ROW_BYTES))
    with code.loop(tiles) as index:
        sums = output + index * (tile * ROW_BYTES)
        with _tiles(sums, arithmetic, tile, vectors, columns, step) as (start, first_row, totals):
            block = panel + panel_bytes(format, start)
            for part, offset in _groups(arithmetic, format, block, first_row, totals, records, index * columns + start):
                if tile > 1 or isinstance(format, BlockFormat):
                    _prefetch_group(format, block, part, offset, first_row, vectors * isa.lanes)
    code.finish()


def write_twin_multiply(module: ir.Module, name: str, isa: InstructionSet, method: Method, format: Format) -> None:
    """`twin(first, second, columns, records, totals)` is one token's product with two panels.

    A core reads two runs of memory at once about a quarter faster than one.
    """
    code, arithmetic = Code(module, name, [POINTER, POINTER, I64, POINTER, POINTER]), arithmetic_for(isa, method)
    first, second, columns, records, output = code.arguments
    step, vectors = block_columns(format), PANEL_ROWS // isa.lanes
    output.clear(2 * ROW_BYTES)
    if isinstance(format, BlockFormat):
        block_bytes = format.block_bytes * PANEL_ROWS
        distance = max(block_bytes, _LEAST_TWIN_PREFETCH_BYTES)
        with code.loop(columns, step=step) as start, code.loop(2) as turn:
            twins = [panel + panel_bytes(format, start) for panel in (first, second)]
            with _tiles(output + turn * ROW_BYTES, arithmetic, 1, vectors, code.value(1), 1) as (_, row, totals):
                for part, offset in _groups(
                    arithmetic, format, turn.equals(0).select(*twins), row, totals, records, start
                ):
                    for twin in twins:  # In each turn, half a block of both.
                        _prefetch_group(
                            format, twin + turn * (block_bytes // 2), part, offset, row, PANEL_ROWS // 2, distance
                        )
    else:  # Floats need no registers to unpack.
        with _tiles(output, arithmetic, 1, 2 * vectors, columns, step) as (start, row, totals):
            twins = [panel + panel_bytes(format, start) for panel in (first, second)]
            blocks = [
                PanelBlock(format, twin, row + lane, isa) for twin in twins for lane in range(0, PANEL_ROWS, isa.lanes)
            ]

            def fetch(operand: Operand) -> list[Value]:
                # A conversion for every half of a line leaves the core too few loads in flight. A column is one line.
                for twin in twins if format.name == "F16" else ():
                    (twin + (_PREFETCH_BYTES // 2 + operand[1] * CACHE_LINE)).prefetch()
                return _unpacker(arithmetic, blocks, 0)(operand)

            arithmetic.accumulate(format, totals, fetch, _records(arithmetic, records, start, 1))
    code.finish()


def _groups(
    arithmetic: Arithmetic, format: Format, block: Value, first_row: Value, totals: Totals, records: Value, start: Value
) -> Iterator[tuple[Place, int]]:
    """Multiplies one block as it is unpacked. Before each group, gives its part and its offset in that."""
    isa, tile, vectors = arithmetic.isa, len(totals), len(totals[0])
    # With few registers, there is room for one vector's entries of a codebook.
    apart = isa.has_few_registers and tile == 1 and unrolled_columns(format) < block_columns(format)
    turns = [slice(vector, vector + 1) for vector in range(vectors)] if apart else [slice(vectors)]
    with unrolled_parts(isa, format, block, first_row, vectors) as (blocks, part):
        for offset in range(0, unrolled_columns(format), GROUP):
            yield part, offset
            group = _records(arithmetic, records, start + number_of(part + offset), tile)
            for some in turns:
                some_totals = [sums[some] for sums in totals]
                arithmetic.accumulate(format, some_totals, _unpacker(arithmetic, blocks[some], part + offset), group)
                if not arithmetic.keeps_totals_in_memory(tile):
                    # Left free, LLVM interleaves a block's groups and runs out of registers.
                    _pin(arithmetic, some_totals)


def write_stage(module: ir.Module, name: str, isa: InstructionSet, method: Method, format: Format) -> None:
    """`stage(panel, columns, buffer)` unpacks into `buffer[group, operand, 32]`."""
    code, arithmetic = Code(module, name, [POINTER, I64, POINTER]), arithmetic_for(isa, method)
    panel, columns, buffer = code.arguments
    operands, step = arithmetic.operands(format), block_columns(format)
    with code.loop(columns, step=step) as start, code.loop(PANEL_ROWS, step=isa.lanes) as first_row:
        address = panel + panel_bytes(format, start)
        with unrolled_parts(isa, format, address, first_row, 1) as ((block,), part):
            staged = buffer + (start + number_of(part)) // GROUP * (len(operands) * ROW_BYTES) + 4 * first_row
            for offset in range(0, unrolled_columns(format), GROUP):
                _prefetch_group(format, address, part, offset, first_row, isa.lanes)
                for index, (kind, column) in enumerate(operands, offset // GROUP * len(operands)):
                    (staged + index * ROW_BYTES).store(arithmetic.unpack(block, kind, part + (offset + column)))
    code.finish()


def write_staged_multiply(
    module: ir.Module, name: str, isa: InstructionSet, method: Method, format: Format, tile: int, stage: str
) -> None:
    code, arithmetic = Code(module, name, _SIGNATURE), arithmetic_for(isa, method)
    panel, columns, all_records, tiles, output = code.arguments
    operands, step = arithmetic.operands(format), block_columns(format)
    group_bytes = len(operands) * ROW_BYTES
    span = max(1, _STAGE_VECTORS * 4 * isa.lanes // group_bytes * GROUP // step) * step
    buffer = code.stack(span // GROUP * group_bytes)
    output.clear(tiles * (tile * ROW_BYTES))
    share = GROUP * format.block_bytes * 2 * isa.lanes // format.block
    stride = ceil_div(share, tiles)
    with code.loop(columns, step=span) as start:
        count = (columns - start).minimum(span)
        code.call(stage, VOID, panel + panel_bytes(format, start), count, buffer)
        # What the next stage will ask for arrives a little at a time, while this one is multiplied.
        ahead = Variable(panel + panel_bytes(format, start + count) + _PREFETCH_BYTES)
        with code.loop(tiles) as index:
            records = all_records + (index * columns + start) // GROUP * (tile * arithmetic.record_bytes)
            with _tiles(output + index * (tile * ROW_BYTES), arithmetic, tile, 2, count // GROUP, 1) as (
                group,
                first_row,
                totals,
            ):
                staged = buffer + group * group_bytes + 4 * first_row
                for line in range(0, ceil_div(share, 2), CACHE_LINE):
                    (ahead.value + line).prefetch(2)
                ahead.value += stride

                def fetch(operand: Operand) -> list[Value]:
                    return (staged + operands.index(operand) * ROW_BYTES).load(I32, 2 * isa.lanes).split(2)

                tokens, most = _records(arithmetic, records, group * GROUP, tile), arithmetic.tokens_at_once(format)
                for some in (slice(first, first + most) for first in range(0, tile, most)):
                    arithmetic.accumulate(format, totals[some], fetch, tokens[some])
                    if tile > most and not arithmetic.keeps_totals_in_memory(tile):
                        _pin(arithmetic, totals[some])  # Or LLVM keeps the weights in registers for the next tokens.
    code.finish()


@contextmanager
def _tiles(
    output: Value, arithmetic: Arithmetic, tokens: int, vectors: int, stop: Value, step: int
) -> Iterator[tuple[Value, Value, Totals]]:
    """A loop along the columns, and over a panel's rows some vectors at a time. Gives both indices and the totals."""
    code, lanes = output.code, arithmetic.isa.lanes

    def stored(first_row: Value) -> Totals:
        rows = (output + 4 * first_row + token * ROW_BYTES for token in range(tokens))
        return [[Variable.at(row + 4 * lanes * vector, F32, lanes) for vector in range(vectors)] for row in rows]

    if arithmetic.keeps_totals_in_memory(tokens):
        with code.loop(stop, step=step) as index, code.loop(PANEL_ROWS, step=vectors * lanes) as first_row:
            yield index, first_row, stored(first_row)
        return
    with code.loop(PANEL_ROWS, step=vectors * lanes) as first_row:
        places = stored(first_row)
        totals = [[Variable(place.value) for place in row] for row in places]
        with code.loop(stop, step=step) as index:
            yield index, first_row, totals
        for place, total in zip(itertools.chain(*places), itertools.chain(*totals), strict=True):
            place.value = total.value


def _pin(arithmetic: Arithmetic, totals: Totals) -> None:
    for total in itertools.chain(*totals):
        total.value = arithmetic.isa.pin(total.value)


def _unpacker(arithmetic: Arithmetic, blocks: list[PanelBlock], offset: Place) -> Fetch:
    return lambda operand: [arithmetic.unpack(block, operand[0], offset + operand[1]) for block in blocks]


def _records(arithmetic: Arithmetic, records: Value, column: Value, tile: int) -> list[Value]:
    group = records + column // GROUP * (tile * arithmetic.record_bytes)
    return [group + token * arithmetic.record_bytes for token in range(tile)]


def _prefetch_group(
    format: Format, block: Value, part: Place, offset: int, first_row: Value, rows: int, distance: int = _PREFETCH_BYTES
) -> None:
    """These rows' and this group's share of the bytes that lie some way ahead. In a burst they would stall the core."""
    row_bytes = block_columns(format) * format.block_bytes // format.block
    start, stop = (column * format.block_bytes * rows // format.block for column in (offset, offset + GROUP))
    ahead = block + first_row * row_bytes + number_of(part) * format.block_bytes * rows // format.block
    for line in range(ceil_div(start, CACHE_LINE), ceil_div(stop, CACHE_LINE)):
        (ahead + (distance + line * CACHE_LINE)).prefetch()
