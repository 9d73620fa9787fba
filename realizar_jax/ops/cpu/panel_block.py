"""Unpacking one block of a panel in registers, from the format's description. Each lane is one row."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from llvmlite import ir

from realizar_jax.ops.cpu.emit import F16, F32, I16, I32, Value
from realizar_jax.ops.cpu.isa import LOOKUPS, InstructionSet
from realizar_jax.ops.cpu.stepping import Stepping, number_of
from realizar_jax.weights.codes import EACH_BYTE, Codebook, Expression, Place, byte_of
from realizar_jax.weights.formats import BlockFormat, FloatFormat, Format
from realizar_jax.weights.packed import COLUMN_MULTIPLE
from realizar_jax.weights.panels import PANEL_ROWS, WORD_BYTES


def block_columns(format: Format) -> int:
    """Float formats have no blocks of their own, so kernels take them 32 columns at a time."""
    return max(format.block, COLUMN_MULTIPLE)


def panel_bytes(format: Format, columns: Value) -> Value:
    return columns // format.block * (format.block_bytes * PANEL_ROWS)


def unrolled_columns(format: Format) -> int:
    """The code that looks up a whole block in a codebook would outgrow the processor's cache of instructions."""
    return COLUMN_MULTIPLE if _codebook(format) else block_columns(format)


def _codebook(format: Format) -> Codebook | None:
    return format.codes if isinstance(format, BlockFormat) and isinstance(format.codes, Codebook) else None


@dataclass(frozen=True)
class PanelBlock:
    """The `Block` that a format's expressions read, and what kernels ask of it. Use one only in straight-line code."""

    format: Format
    address: Value
    first_row: Value
    isa: InstructionSet
    indices: Value | None = None
    """Where those of a codebook have been stored, a vector for each."""
    keeps_words: bool = False
    _known: dict[Hashable, Any] = field(default_factory=dict)

    def load(self, offset: Value | int, size: int = WORD_BYTES) -> Value:
        """The word of `size` bytes that each row has at `offset`."""
        words = (self.address + self.first_row * size + offset * PANEL_ROWS).load(ir.IntType(8 * size), self.isa.lanes)
        return words.extend(I32)

    def codes(self, column: Place, bias: int = 0) -> Value:
        """Four columns, one in each byte: their codes, or their levels if there is a table. `bias` is added."""
        format = self.quantised

        def unpack() -> Value:
            codes = format.codes.four(self, column)
            if format.levels:
                return self.isa.look_up_bytes([level + bias for level in format.levels], codes)
            return codes ^ bias * EACH_BYTE

        return self._once(("codes", column, bias), unpack)

    def scale(self, column: Place) -> Value:
        return self._of_group(self.quantised.scale, column)

    def d(self, column: Place) -> Value:
        return self._of_group(self.quantised.d, column)

    def factor(self, column: Place) -> Value:
        return self._of_group(self.quantised.factor, column)

    def minimum(self, column: Place) -> Value:
        return self._of_group(self.quantised.minimum, column)

    def _of_group(self, expression: Expression, column: Place) -> Value:
        """All groups read these words from one load, so that LLVM shares what they work out alike."""
        group, keeping = column // self.quantised.group, replace(self, keeps_words=True)
        return self._once((expression, group), lambda: expression(keeping, group))

    def value(self, column: Place) -> Value:
        """One column's weights, as float32."""
        format = self.format
        if isinstance(format, FloatFormat):
            if format.name == "F16":
                return self.as_float16(self.load(2 * column, 2))
            word, half = divmod(column * format.block_bytes, WORD_BYTES)
            bits = self.load(word * WORD_BYTES)
            return (bits if format.name == "F32" else bits & ~0xFFFF if half else bits << 16).view(F32)
        code = byte_of(self.codes(column // 4 * 4), column % 4, signed=format.signed)
        level, scale = self.to_float(code - format.zero), self.scale(column)
        return level.fma(scale, -self.minimum(column)) if format.has_minimum else level * scale

    @property
    def quantised(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """LLVM cannot share the work itself where a store lies between two uses."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def word(self, field: str, index: Place = 0) -> Value:
        size = self.quantised.word_bytes(field)
        load = functools.partial(self.load, self.quantised.spans[field].start + number_of(index) * size, size)
        return self._once((field, index), load) if self.keeps_words else load()

    def entry(self, codebook: Codebook, number: Place) -> Value:
        """Neighbours are looked up together, since they then share the passes over the codebook."""
        first = number // LOOKUPS * LOOKUPS

        def look_up() -> list[Value]:
            assert self.indices is not None
            indices = self.indices + number_of(first) * (4 * self.isa.lanes)
            return self.isa.look_up_halves(codebook.entries, codebook.spread, indices)

        return self._once(("entries", first), look_up)[number % LOOKUPS]

    def multiply_halves(self, word: Value, factor: int, *, high: bool = False) -> Value:
        halves = word.view(I16)
        return ((halves.extend(I32) * factor >> 16).to(I16) if high else halves * factor).view(I32)

    def where(self, condition: Value, if_true: Any, if_false: Value) -> Value:
        return condition.select(if_false.matched(if_true)[1], if_false)

    def to_float(self, word: Value) -> Value:
        return word.to(F32)

    def as_float16(self, word: Value) -> Value:
        return word.to(I16).view(F16).to(F32)

    def as_float32(self, word: Value) -> Value:
        return word.view(F32)


@contextmanager
def unrolled_parts(
    isa: InstructionSet, format: Format, address: Value, first_row: Value, vectors: int
) -> Iterator[tuple[list[PanelBlock], Place]]:
    """A loop through a block, `unrolled_columns` at a time. Gives each vector of rows, and the first column."""
    code, step, codebook = address.code, unrolled_columns(format), _codebook(format)
    rows = [first_row + vector * isa.lanes for vector in range(vectors)]
    if codebook is None:
        yield [PanelBlock(format, address, row, isa) for row in rows], 0
        return
    # All indices are stored first, since loading part of a vector that has just been stored is slow.
    indices = [code.stack(format.block // codebook.width * 4 * isa.lanes) for _ in rows]

    pairs = zip(rows, indices, strict=True)
    blocks = [PanelBlock(format, address, row, isa, stored, keeps_words=True) for row, stored in pairs]
    for block in blocks:
        block.d(0)  # Worked out here, it is not again at each turn.
    count = 2 * step // codebook.width
    with code.loop(format.block // (2 * step)) as turn:
        for block, stored in zip(blocks, indices, strict=True):
            for number in (Stepping(turn, count, first) for first in range(count)):
                (stored + number.value * (4 * isa.lanes)).store(codebook.index(block, number))
    with code.loop(format.block // step) as turn:
        yield blocks, Stepping(turn, step)
