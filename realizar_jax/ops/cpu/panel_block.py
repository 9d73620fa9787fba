"""Unpacking one block of a panel in registers, from the format's description. Each lane is one row."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from llvmlite import ir

from realizar_jax.ops.cpu.emit import F16, F32, I16, I32, Value
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.weights.codes import EACH_BYTE, Codebook, Expression, byte_of
from realizar_jax.weights.formats import BlockFormat, FloatFormat, Format
from realizar_jax.weights.packed import COLUMN_MULTIPLE
from realizar_jax.weights.panels import PANEL_ROWS, WORD_BYTES

_ENTRIES_AT_ONCE = 4


def block_columns(format: Format) -> int:
    """Float formats have no blocks of their own, so kernels take them 32 columns at a time."""
    return max(format.block, COLUMN_MULTIPLE)


def panel_bytes(format: Format, columns: Value) -> Value:
    return columns // format.block * (format.block_bytes * PANEL_ROWS)


@dataclass(frozen=True)
class PanelBlock:
    """The `Block` that a format's expressions read, and what kernels ask of it. Use one only in straight-line code."""

    format: Format
    address: Value
    first_row: Value
    isa: InstructionSet
    keeps_words: bool = False
    _known: dict[Hashable, Any] = field(default_factory=dict)

    def load(self, offset: int, size: int = WORD_BYTES) -> Value:
        """The word of `size` bytes that each row has at `offset`."""
        words = (self.address + self.first_row * size + offset * PANEL_ROWS).load(ir.IntType(8 * size), self.isa.lanes)
        return words.extend(I32)

    def codes(self, column: int, bias: int = 0) -> Value:
        """Four columns, one in each byte: their codes, or their levels if there is a table. `bias` is added."""
        format = self.quantised

        def unpack() -> Value:
            codes = format.codes.four(self, column)
            if format.levels:
                return self.isa.look_up_bytes([level + bias for level in format.levels], codes)
            return codes ^ bias * EACH_BYTE

        return self._once(("codes", column, bias), unpack)

    def scale(self, column: int) -> Value:
        return self._of_group(self.quantised.scale, column)

    def d(self, column: int) -> Value:
        return self._of_group(self.quantised.d, column)

    def factor(self, column: int) -> Value:
        return self._of_group(self.quantised.factor, column)

    def minimum(self, column: int) -> Value:
        return self._of_group(self.quantised.minimum, column)

    def _of_group(self, expression: Expression, column: int) -> Value:
        """All groups read these words from one load, so that LLVM shares what they work out alike."""
        group, keeping = column // self.quantised.group, replace(self, keeps_words=True)
        return self._once((expression, group), lambda: expression(keeping, group))

    def value(self, column: int) -> Value:
        """One column's weights, as float32."""
        format = self.format
        if isinstance(format, FloatFormat):
            if format.name == "F16":
                return self.as_float16(self.load(2 * column, 2))
            word, half = divmod(column * format.block_bytes, WORD_BYTES)
            bits = self.load(word * WORD_BYTES)
            return (bits if format.name == "F32" else bits & ~0xFFFF if half else bits << 16).view(F32)
        code = byte_of(self.codes(column - column % 4), column % 4, signed=format.signed)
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

    def word(self, field: str, index: int = 0) -> Value:
        size = self.quantised.word_bytes(field)
        load = functools.partial(self.load, self.quantised.spans[field].start + int(index) * size, size)
        return self._once((field, int(index)), load) if self.keeps_words else load()

    def entry(self, codebook: Codebook, number: int) -> Value:
        """Neighbours are looked up together, since they then share the passes over the codebook."""
        first = number - number % _ENTRIES_AT_ONCE

        def look_up() -> list[Value]:
            indices = [codebook.index(self, first + place) for place in range(_ENTRIES_AT_ONCE)]
            return self.isa.look_up_halves(codebook.entries.tolist(), indices)

        return self._once(("entries", first), look_up)[number - first]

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
