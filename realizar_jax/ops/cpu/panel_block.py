"""Unpacking one block of a panel in registers, from the format's description. Each lane is one row."""

from dataclasses import dataclass

from realizar_jax.ops.cpu.emit import F16, F32, I16, I32, Value
from realizar_jax.weights.formats import BlockFormat, FloatFormat, Format, Integers
from realizar_jax.weights.packed import COLUMN_MULTIPLE
from realizar_jax.weights.panels import PANEL_ROWS, WORD_BYTES

EACH_BYTE = 0x01010101


def block_columns(format: Format) -> int:
    """Float formats have no blocks of their own, so kernels take them 32 columns at a time."""
    return max(format.block, COLUMN_MULTIPLE)


def panel_bytes(format: Format, columns: Value) -> Value:
    return columns // format.block * (format.block_bytes * PANEL_ROWS)


@dataclass(frozen=True)
class PanelBlock:
    format: Format
    address: Value
    first_row: Value
    lanes: int

    def word(self, offset: int) -> Value:
        """The four bytes that each row has at `offset`."""
        return (self.address + self.first_row * WORD_BYTES + offset * PANEL_ROWS).load(I32, self.lanes)

    def codes(self, column: int) -> Value:
        """The codes of four columns, one in each byte."""
        return self._four(self._quantised.codes, column)

    def scale(self, column: int) -> Value:
        format = self._quantised
        d = self._half("d")
        return d * self._integer(format.factors, column // format.group).to(F32) if format.factors else d

    def minimum(self, column: int) -> Value:
        format = self._quantised
        if not format.factors:
            return -self._half("dmin")
        return self._half("dmin") * self._integer(format.factors, (format.block + column) // format.group).to(F32)

    def value(self, column: int) -> Value:
        """One column's weights, as float32."""
        format = self.format
        if isinstance(format, FloatFormat):
            word, half = divmod(column * format.block_bytes, WORD_BYTES)
            bits = self.word(word * WORD_BYTES)
            if format.name == "F16":
                return (bits >> 8 * half).to(I16).view(F16).to(F32)
            return (bits if format.name == "F32" else bits & ~0xFFFF if half else bits << 16).view(F32)
        code, scale = (self._integer(format.codes, column) - format.zero).to(F32), self.scale(column)
        return code.fma(scale, -self.minimum(column)) if format.has_minimum else code * scale

    @property
    def _quantised(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format

    def _half(self, field: str) -> Value:
        offset = self._quantised.spans[field].start * PANEL_ROWS
        return (self.address + self.first_row * 2 + offset).load(F16, self.lanes).to(F32)

    def _four(self, integers: Integers, index: int) -> Value:
        result, filled = self.address.code.value(0, I32), 0
        for plane in integers.planes:
            byte, shift = plane.locate(index)
            word = self.word(self._quantised.spans[plane.field].start + byte)
            moved = word >> shift - filled if shift >= filled else word << filled - shift
            result |= moved & ((1 << plane.bits) - 1 << filled) * EACH_BYTE
            filled += plane.bits
        return result

    def _integer(self, integers: Integers, index: int) -> Value:
        byte = index % 4
        four = self._four(integers, index - byte)
        return (four << 24 - 8 * byte).shift_signed(24) if integers.signed else four >> 8 * byte & 0xFF
