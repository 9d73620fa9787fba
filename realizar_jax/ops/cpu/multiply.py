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
from realizar_jax.ops.cpu.arithmetic import GROUP, Arithmetic, Fetch, Totals, arithmetic_for
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I32, I64, POINTER, VOID, Code, Value, Variable, ceil_div
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.panel_block import PanelBlock, block_columns, panel_bytes
from realizar_jax.ops.options import Rounding
from realizar_jax.weights.formats import Format
from realizar_jax.weights.panels import PANEL_ROWS

ROW_BYTES = 4 * PANEL_ROWS
"""One 32-bit value for each of a panel's rows."""
_MOST_DIRECT_TOKENS = 6
_STAGE_BYTES = 32 << 10
_PREFETCH_BYTES = 8 << 10  # The processor's own prefetching reaches only half its bandwidth here.
_SIGNATURE = [POINTER, I64, POINTER, I64, POINTER]


def tile_size(arithmetic: Arithmetic, tokens: int) -> int:
    """Few sizes, since each is another kernel to compile, and tiles that come out nearly full."""
    even = ceil_div(tokens, ceil_div(tokens, arithmetic.largest_tile))
    return 1 if tokens == 1 else min(even + even % 2, arithmetic.largest_tile)


def link_multiply(arithmetic: Arithmetic, format: Format, tokens: int) -> str:
    isa, rounding, tile = arithmetic.isa, arithmetic.rounding, tile_size(arithmetic, tokens)
    if tokens <= min(tile, _MOST_DIRECT_TOKENS):
        return library.link(write_direct_multiply, isa, rounding, format, tile)
    stage = library.link(write_stage, isa, rounding, format)
    return library.link(write_staged_multiply, isa, rounding, format, tile, stage)


def write_direct_multiply(
    module: ir.Module, name: str, isa: InstructionSet, rounding: Rounding, format: Format, tile: int
) -> None:
    code, arithmetic = Code(module, name, _SIGNATURE), arithmetic_for(isa, rounding)
    panel, columns, records, _, output = code.arguments
    vectors = PANEL_ROWS // isa.lanes if tile == 1 else 2
    step = block_columns(format)
    output.clear(tile * ROW_BYTES)
    with _tile(output, isa, tile, vectors) as (first_row, totals), code.loop(columns, step=step) as start:
        address = panel + panel_bytes(format, start)
        blocks = [PanelBlock(format, address, first_row + v * isa.lanes, isa.lanes) for v in range(vectors)]
        for offset in range(0, step, GROUP):
            _prefetch_group(format, address, offset)
            fetch = _unpacker(arithmetic, blocks, offset)
            arithmetic.accumulate(format, totals, fetch, _records(arithmetic, records, start + offset, tile))
            # Left free, LLVM interleaves a block's groups and runs out of registers.
            for total in itertools.chain(*totals):
                total.value = code.pin(total.value)
    code.finish()


def write_stage(module: ir.Module, name: str, isa: InstructionSet, rounding: Rounding, format: Format) -> None:
    """`stage(panel, columns, buffer)` unpacks into `buffer[group, operand, 32]`."""
    code, arithmetic = Code(module, name, [POINTER, I64, POINTER]), arithmetic_for(isa, rounding)
    panel, columns, buffer = code.arguments
    operands, step = arithmetic.operands(format), block_columns(format)
    with code.loop(columns, step=step) as start, code.loop(PANEL_ROWS, step=isa.lanes) as first_row:
        block = PanelBlock(format, panel + panel_bytes(format, start), first_row, isa.lanes)
        staged = buffer + start // GROUP * (len(operands) * ROW_BYTES) + 4 * first_row
        for offset in range(0, step, GROUP):
            _prefetch_group(format, block.address, offset)
            for index, (kind, column) in enumerate(operands, offset // GROUP * len(operands)):
                (staged + index * ROW_BYTES).store(arithmetic.unpack(block, kind, offset + column))
    code.finish()


def write_staged_multiply(
    module: ir.Module, name: str, isa: InstructionSet, rounding: Rounding, format: Format, tile: int, stage: str
) -> None:
    code, arithmetic = Code(module, name, _SIGNATURE), arithmetic_for(isa, rounding)
    panel, columns, all_records, tiles, output = code.arguments
    operands, step = arithmetic.operands(format), block_columns(format)
    group_bytes = len(operands) * ROW_BYTES
    span = max(1, _STAGE_BYTES // group_bytes * GROUP // step) * step
    buffer = code.stack(span // GROUP * group_bytes)
    output.clear(tiles * (tile * ROW_BYTES))
    with code.loop(columns, step=span) as start:
        count = (columns - start).minimum(span)
        code.call(stage, VOID, panel + panel_bytes(format, start), count, buffer)
        with code.loop(tiles) as index, _tile(output + index * (tile * ROW_BYTES), isa, tile, 2) as (first_row, totals):
            records = all_records + (index * columns + start) // GROUP * (tile * arithmetic.record_bytes)
            with code.loop(count // GROUP) as group:
                staged = buffer + group * group_bytes + 4 * first_row

                def fetch(operand: tuple[str, int]) -> list[Value]:
                    return (staged + operands.index(operand) * ROW_BYTES).load(I32, 2 * isa.lanes).split(2)

                arithmetic.accumulate(format, totals, fetch, _records(arithmetic, records, group * GROUP, tile))
    code.finish()


@contextmanager
def _tile(output: Value, isa: InstructionSet, tokens: int, vectors: int) -> Iterator[tuple[Value, Totals]]:
    """Goes through a panel's rows some vectors at a time, with their totals in registers."""
    with output.code.loop(PANEL_ROWS, step=vectors * isa.lanes) as first_row:
        places = [
            [output + 4 * first_row + (token * ROW_BYTES + 4 * isa.lanes * vector) for vector in range(vectors)]
            for token in range(tokens)
        ]
        totals = [[Variable(place.load(F32, isa.lanes)) for place in row] for row in places]
        yield first_row, totals
        for row, sums in zip(places, totals, strict=True):
            for place, total in zip(row, sums, strict=True):
                place.store(total.value)


def _unpacker(arithmetic: Arithmetic, blocks: list[PanelBlock], offset: int) -> Fetch:
    return lambda operand: [arithmetic.unpack(block, operand[0], offset + operand[1]) for block in blocks]


def _records(arithmetic: Arithmetic, records: Value, column: Value, tile: int) -> list[Value]:
    group = records + column // GROUP * (tile * arithmetic.record_bytes)
    return [group + token * arithmetic.record_bytes for token in range(tile)]


def _prefetch_group(format: Format, block: Value, offset: int) -> None:
    """One group's share of the bytes that lie some way ahead."""
    start, stop = (column * format.block_bytes * PANEL_ROWS // format.block for column in (offset, offset + GROUP))
    for line in range(ceil_div(start, CACHE_LINE), ceil_div(stop, CACHE_LINE)):
        (block + (_PREFETCH_BYTES + line * CACHE_LINE)).prefetch()
