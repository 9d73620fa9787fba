"""The three ways to multiply a group of 32 activations by 32 columns of weights.

Each says how a token's group is stored as a *record*, which *operands* it unpacks from a panel, and how the two
meet. Every row sums its groups in order whatever the tile, so a result does not depend on the other tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.emit import F32, I8, I32, Value, Variable
from realizar_jax.ops.cpu.isa import ByteSums, InstructionSet
from realizar_jax.ops.cpu.panel_block import PanelBlock
from realizar_jax.ops.options import ACTIVATION_GROUP as GROUP
from realizar_jax.ops.options import Rounding
from realizar_jax.ops.projection import SMALLEST_GROUP_MAXIMUM
from realizar_jax.weights.formats import BlockFormat, Format

Operand = tuple[str, int]
"""A kind, and a column within the group."""
Fetch = Callable[[Operand], list[Value]]
"""Gives an operand for each vector of rows in the tile."""
Totals = Sequence[Sequence[Variable]]
"""The sums so far, for each token and vector of rows."""


@dataclass(frozen=True)
class Arithmetic(ABC):
    isa: InstructionSet
    rounding: Rounding

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @property
    def largest_tile(self) -> int:
        return self.isa.float_tile

    def keeps_totals_in_memory(self, tokens: int) -> bool:
        return False

    @abstractmethod
    def write_record(self, record: Value, activations: Value) -> None: ...

    @abstractmethod
    def operands(self, format: Format) -> list[Operand]: ...

    @abstractmethod
    def unpack(self, block: PanelBlock, kind: str, column: int) -> Value: ...

    @abstractmethod
    def accumulate(self, format: Format, totals: Totals, fetch: Fetch, records: Sequence[Value]) -> None: ...


class FloatArithmetic(Arithmetic):
    record_bytes = 4 * GROUP

    def write_record(self, record: Value, activations: Value) -> None:
        if self.rounding == "bfloat16":
            activations = maths.narrow(activations, "bfloat16").to(I32) << 16
        record.store(activations)

    def operands(self, format: Format) -> list[Operand]:
        return [("value", column) for column in range(GROUP)]

    def unpack(self, block: PanelBlock, kind: str, column: int) -> Value:
        return block.value(column)

    def accumulate(self, format: Format, totals: Totals, fetch: Fetch, records: Sequence[Value]) -> None:
        for index, operand in enumerate(self.operands(format)):
            weights = fetch(operand)
            for record, sums in zip(records, totals, strict=True):
                activation = (record + 4 * index).load(F32).splat(self.isa.lanes)
                for weight, total in zip(weights, sums, strict=True):
                    total.value = self._add_product(total.value, weight.view(F32), activation)

    def _add_product(self, total: Value, weights: Value, activations: Value) -> Value:
        return weights.fma(activations, total)


class Bfloat16Arithmetic(FloatArithmetic):
    """Two columns an instruction."""

    record_bytes = 2 * GROUP

    def write_record(self, record: Value, activations: Value) -> None:
        record.store(maths.narrow(activations, "bfloat16"))

    def operands(self, format: Format) -> list[Operand]:
        return [("pair", column) for column in range(0, GROUP, 2)]

    def unpack(self, block: PanelBlock, kind: str, column: int) -> Value:
        return block.load(2 * column)

    def _add_product(self, total: Value, weights: Value, activations: Value) -> Value:
        return self.isa.bfloat16_dot(total, weights, activations)


class ByteArithmetic(Arithmetic):
    """Codes multiply as they are stored. Sums of the activations then make up for the zero point and the minimum."""

    # After the 32 codes: their scale, the negated sum of their values, and the negated sums of spans of codes.
    _SCALE, _VALUE_SUM = GROUP, GROUP + 4
    _SPANS = ((0, GROUP), (0, GROUP // 2), (GROUP // 2, GROUP))
    record_bytes = GROUP + 8 + 4 * len(_SPANS)

    @property
    def largest_tile(self) -> int:
        return self.isa.byte_tile

    def keeps_totals_in_memory(self, tokens: int) -> bool:
        return self.isa.has_few_registers and tokens > 1

    def write_record(self, record: Value, activations: Value) -> None:
        largest = maths.largest_magnitude(activations)
        codes = maths.nearest_integer(activations * (127 / largest.maximum(SMALLEST_GROUP_MAXIMUM)))
        scale = largest * (1 / 127)
        halves = [-half.sum() for half in codes.split(2)]
        whole = halves[0] + halves[1]
        record.store(codes.to(I8))
        (record + self._SCALE).store(scale)
        (record + self._VALUE_SUM).store(whole.to(F32) * scale)
        for span, total in zip(self._SPANS, (whole, *halves), strict=True):
            self._code_sum(record, span).store(total)

    def operands(self, format: Format) -> list[Operand]:
        assert isinstance(format, BlockFormat)
        codes = [("codes", column) for column in range(0, GROUP, 4)]
        kinds = ("scale", "minimum") if format.has_minimum else ("scale",)
        return codes + [(kind, column) for kind in kinds for column in range(0, GROUP, format.group)]

    def unpack(self, block: PanelBlock, kind: str, column: int) -> Value:
        if kind == "codes":
            return block.codes(column, self._bias(block.format))
        return block.scale(column) if kind == "scale" else block.minimum(column)

    def accumulate(self, format: Format, totals: Totals, fetch: Fetch, records: Sequence[Value]) -> None:
        assert isinstance(format, BlockFormat)
        for start in range(0, GROUP, format.group):
            span = (start, start + format.group)
            sums = self._byte_sums(format, fetch, records, span, len(totals[0]))
            scales = [scale.view(F32) for scale in fetch(("scale", start))]
            minima = [minimum.view(F32) for minimum in fetch(("minimum", start))] if format.has_minimum else []
            for record, token_sums, token_totals in zip(records, sums, totals, strict=True):
                step, value_sum = ((record + offset).load(F32) for offset in (self._SCALE, self._VALUE_SUM))
                code_sum = self._code_sum(record, span).load(I32).splat(self.isa.lanes).to(F32)
                for index, (byte_sums, total) in enumerate(zip(token_sums, token_totals, strict=True)):
                    scaled = byte_sums.total().to(F32) * scales[index]
                    if minima and format.group < GROUP:  # A record has the value of no sum but the whole group's.
                        scaled = minima[index].fma(code_sum, scaled)
                    added = scaled.fma(step, total.value)
                    total.value = minima[index].fma(value_sum, added) if minima and format.group == GROUP else added

    def _byte_sums(
        self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: tuple[int, int], vectors: int
    ) -> list[list[ByteSums]]:
        """For each token and vector of rows, over the columns that share a scale."""
        lanes, zero = self.isa.lanes, format.zero + self._bias(format)

        def start(record: Value) -> Callable[[], Value]:
            return lambda: self._code_sum(record, span).load(I32).splat(lanes) * zero

        sums = [[self.isa.byte_sums(start(record), format.level_bits) for _ in range(vectors)] for record in records]
        for column in range(*span, 4):
            weights = fetch(("codes", column))
            for record, token_sums in zip(records, sums, strict=True):
                activations = (record + column).load(I32).splat(lanes)
                for codes, byte_sums in zip(weights, token_sums, strict=True):
                    byte_sums.add(codes, activations)
                    if self.keeps_totals_in_memory(len(records)):
                        byte_sums.pin()
        return sums

    def _code_sum(self, record: Value, span: tuple[int, int]) -> Value:
        return record + (self._VALUE_SUM + 4 + 4 * self._SPANS.index(span))

    def _bias(self, format: Format) -> int:
        """What makes signed levels unsigned, unless they fill a byte and the instruction can take them as they are."""
        assert isinstance(format, BlockFormat)
        stays_signed = format.level_bits == 8 and self.isa.byte_sums.takes_signed_codes
        return 2 ** (format.level_bits - 1) if format.signed and not stays_signed else 0


def arithmetic_for(isa: InstructionSet, rounding: Rounding) -> Arithmetic:
    if rounding == "int8":
        return ByteArithmetic(isa, rounding)
    paired = rounding == "bfloat16" and isa.has_bfloat16_dot
    return (Bfloat16Arithmetic if paired else FloatArithmetic)(isa, rounding)
