"""The ways to multiply a group of 32 activations by 32 columns of weights.

Each says how a token's group is stored as a *record*, which *operands* it unpacks from a panel, and how the two
meet. Every row sums its groups in order whatever the tile, so a result does not depend on the other tokens.
"""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.emit import F32, I8, I16, I32, Value, Variable
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.panel_block import PanelBlock
from realizar_jax.ops.options import ACTIVATION_GROUP as GROUP
from realizar_jax.ops.options import Rounding
from realizar_jax.ops.projection import SMALLEST_GROUP_MAXIMUM
from realizar_jax.weights.formats import BlockFormat, Format

Method = Rounding | Literal["int8 as words"]
Operand = tuple[str, int]
"""A kind, and a column within the group."""
Fetch = Callable[[Operand], list[Value]]
"""Gives an operand for each vector of rows in the tile."""
Totals = Sequence[Sequence[Variable]]
"""The sums so far, for each token and vector of rows."""


@dataclass(frozen=True)
class Arithmetic(ABC):
    isa: InstructionSet
    method: Method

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
        if self.method == "bfloat16":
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
                activation = self.isa.broadcast(record, index, F32)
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
                    scaled = byte_sums.to(F32) * scales[index]
                    if minima and format.group < GROUP:  # A record has the value of no sum but the whole group's.
                        scaled = minima[index].fma(code_sum, scaled)
                    added = scaled.fma(step, total.value)
                    total.value = minima[index].fma(value_sum, added) if minima and format.group == GROUP else added

    def _byte_sums(
        self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: tuple[int, int], vectors: int
    ) -> list[list[Value]]:
        """For each token and vector of rows, over the columns that share a scale."""
        lanes, zero = self.isa.lanes, format.zero + self._bias(format)

        def start(record: Value) -> Callable[[], Value]:
            return lambda: self._code_sum(record, span).load(I32).splat(lanes) * zero

        sums = [[self.isa.byte_sums(start(record), format.level_bits) for _ in range(vectors)] for record in records]
        for column in range(*span, 4):
            weights = fetch(("codes", column))
            for record, token_sums in zip(records, sums, strict=True):
                activations = self.isa.broadcast(record, column // 4, I32)
                for codes, byte_sums in zip(weights, token_sums, strict=True):
                    byte_sums.add(codes, activations)
                    if self.keeps_totals_in_memory(len(records)):
                        byte_sums.pin()
        return [[byte_sums.total() for byte_sums in token_sums] for token_sums in sums]

    def _code_sum(self, record: Value, span: tuple[int, int]) -> Value:
        return record + (self._VALUE_SUM + 4 + 4 * self._SPANS.index(span))

    def _bias(self, format: Format) -> int:
        """What makes signed levels unsigned, unless they fill a byte and the instruction can take them as they are."""
        assert isinstance(format, BlockFormat)
        stays_signed = format.level_bits == 8 and self.isa.takes_signed_codes
        return 2 ** (format.level_bits - 1) if format.signed and not stays_signed else 0


class WordArithmetic(ByteArithmetic):
    """The same sums with half the multiplications, for levels that fill a byte where there is no VNNI.

    Winograd's inner product: `w0 * a0 + w1 * a1` is `(w0 + a1) * (w1 + a0)` less `w0 * w1` and `a0 * a1`, which
    depend on the row alone and on the token alone.
    """

    # After the bytes' record: the negated sum of the products of neighbours, and each four codes as words 0, 2, 1, 3.
    _PRODUCTS, _WORDS = ByteArithmetic.record_bytes, ByteArithmetic.record_bytes + 4
    record_bytes = _WORDS + 2 * GROUP

    def write_record(self, record: Value, activations: Value) -> None:
        super().write_record(record, activations)
        codes = record.load(I8, GROUP)
        even, odd = (codes.shuffle(range(first, GROUP, 2)).to(I32) for first in (0, 1))
        (record + self._PRODUCTS).store(-(even * odd).sum())
        (record + self._WORDS).store(
            codes.shuffle([four + i for four in range(0, GROUP, 4) for i in (0, 2, 1, 3)]).to(I16)
        )

    def operands(self, format: Format) -> list[Operand]:
        return [(kind, column) for column in range(0, GROUP, 4) for kind in ("even", "odd")] + [
            ("products", 0),
            ("scale", 0),
        ]

    def unpack(self, block: PanelBlock, kind: str, column: int) -> Value:
        if kind == "scale":
            return block.scale(column)
        if kind == "products":
            halves = (
                [self.unpack(block, half, column + four) for half in ("even", "odd")] for four in range(0, GROUP, 4)
            )
            return -functools.reduce(operator.add, itertools.starmap(self.isa.word_dot, halves))
        words = block.codes(column).view(I16)
        return (words << 8 if kind == "even" else words).shift_signed(8).view(I32)

    def _byte_sums(
        self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: tuple[int, int], vectors: int
    ) -> list[list[Value]]:
        lanes = self.isa.lanes
        row_products = fetch(("products", 0))
        sums = [[row + (record + self._PRODUCTS).load(I32) for row in row_products] for record in records]
        for column in range(0, GROUP, 4):
            weights = list(zip(fetch(("even", column)), fetch(("odd", column)), strict=True))
            for record, token_sums in zip(records, sums, strict=True):
                even, odd = (
                    (record + self._WORDS + 2 * column + half).load(I32).splat(lanes).view(I16) for half in (0, 4)
                )
                for index, (first, second) in enumerate(weights):
                    token_sums[index] = self.isa.pin(
                        token_sums[index] + self.isa.word_dot(first.view(I16) + odd, second.view(I16) + even)
                    )
        return sums


def method_for(isa: InstructionSet, rounding: Rounding, formats: Sequence[Format], tokens: int) -> Method:
    def fills_a_byte(format: Format) -> bool:
        assert isinstance(format, BlockFormat)
        return (
            format.signed and not format.has_minimum and (format.level_bits, format.group, format.zero) == (8, GROUP, 0)
        )

    suits = rounding == "int8" and not isa.has_byte_dot and tokens > 2 * isa.byte_tile
    return "int8 as words" if suits and all(map(fills_a_byte, formats)) else rounding


def arithmetic_for(isa: InstructionSet, method: Method) -> Arithmetic:
    if method in ("int8", "int8 as words"):
        return (ByteArithmetic if method == "int8" else WordArithmetic)(isa, method)
    paired = method == "bfloat16" and isa.has_bfloat16_dot
    return (Bfloat16Arithmetic if paired else FloatArithmetic)(isa, method)
