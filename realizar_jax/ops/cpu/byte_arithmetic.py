"""The ways to multiply 8-bit activations by quantised weights. Each sums integers exactly, and then scales them."""

import functools
import itertools
import operator
from abc import abstractmethod
from collections.abc import Sequence

from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.arithmetic import GROUP, Arithmetic, Fetch, Operand, Totals
from realizar_jax.ops.cpu.emit import F32, I8, I16, I32, Value
from realizar_jax.ops.cpu.panel_block import PanelBlock
from realizar_jax.ops.projection import SMALLEST_GROUP_MAXIMUM
from realizar_jax.weights.codes import Place
from realizar_jax.weights.formats import BlockFormat, Format

type Sums = list[list[Value]]
"""For each token and vector of rows."""

_LARGEST_CODE = 127
_RUNS = [range(start, start + size) for size in (GROUP, GROUP // 2, GROUP // 4) for start in range(0, GROUP, size)]
_SPANS = _RUNS[:3]
"""The columns that may share a scale."""


def _cut(columns: range, size: int) -> list[range]:
    return [range(start, start + size) for start in columns[::size]]


class ByteArithmetic(Arithmetic):
    """Codes multiply as they are stored. Sums of the activations then make up for the zero point and the minimum.

    A record has the 32 codes, their scale, the negated sum of the values in each span, and what a subclass adds.
    """

    _SCALE, _VALUE_SUMS = GROUP, GROUP + 4
    _CODE_SUMS = _VALUE_SUMS + 4 * len(_SPANS)

    @property
    def largest_tile(self) -> int:
        return self.isa.byte_tile

    def keeps_totals_in_memory(self, tokens: int) -> bool:
        return self.isa.has_few_registers and tokens > 1

    def tokens_at_once(self, format: Format) -> int:
        """The sums of a whole group must fit in registers."""
        assert isinstance(format, BlockFormat)
        return self.largest_tile * self._span(format) // GROUP

    def write_record(self, record: Value, activations: Value) -> None:
        largest = maths.largest_magnitude(activations)
        codes = maths.nearest_integer(activations * (_LARGEST_CODE / largest.maximum(SMALLEST_GROUP_MAXIMUM)))
        scale = largest * (1 / _LARGEST_CODE)
        (record + self._SCALE).store(scale)
        self._write_codes(record, codes, scale)

    def _write_codes(self, record: Value, codes: Value, scale: Value) -> None:
        record.store(codes.to(I8))
        for index, total in enumerate(_negated_sums(codes)):
            (record + self._VALUE_SUMS + 4 * index).store(total.to(F32) * scale)

    def operands(self, format: Format) -> list[Operand]:
        assert isinstance(format, BlockFormat)
        steps = {"codes": 4, "scale": self._span(format)} | ({"minimum": format.group} if format.has_minimum else {})
        return [(kind, column) for kind, step in steps.items() for column in range(0, GROUP, step)]

    def unpack(self, block: PanelBlock, kind: str, column: Place) -> Value:
        if kind == "codes":
            return block.codes(column, self._bias(block.quantised))
        return block.scale(column) if kind == "scale" else block.minimum(column)

    def accumulate(self, format: Format, totals: Totals, fetch: Fetch, records: Sequence[Value]) -> None:
        assert isinstance(format, BlockFormat)
        spans = _cut(range(GROUP), self._span(format))
        sums = [self._sums(format, fetch, records, span) for span in spans]
        scales = [[scale.view(F32) for scale in fetch(("scale", span.start))] for span in spans]
        parts = _cut(range(GROUP), format.group) if format.has_minimum else []
        minima = {part: fetch(("minimum", part.start)) for part in parts}
        for token, record in enumerate(records):
            step = (record + self._SCALE).load(F32)
            value_sums = {part: (record + self._VALUE_SUMS + 4 * _SPANS.index(part)).load(F32) for part in parts}
            for index, total in enumerate(totals[token]):
                scaled = sums[0][token][index].to(F32) * scales[0][index]
                for integers, scale in zip(sums[1:], scales[1:], strict=True):
                    scaled = integers[token][index].to(F32).fma(scale[index], scaled)
                added = scaled.fma(step, total.value)
                for part, minimum in minima.items():
                    added = minimum[index].view(F32).fma(value_sums[part], added)
                total.value = added

    def _span(self, format: BlockFormat) -> int:
        """How many columns are summed as integers."""
        return format.group

    @abstractmethod
    def _sums(self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: range) -> Sums: ...

    def _bias(self, format: BlockFormat) -> int:
        """What makes signed levels unsigned, unless they fill a byte and the instruction can take them as they are."""
        stays_signed = format.level_bits == 8 and self.isa.takes_signed_codes
        return 2 ** (format.level_bits - 1) if format.signed and not stays_signed else 0


def _negated_sums(codes: Value) -> list[Value]:
    halves = [-half.sum() for half in codes.split(2)]
    return [halves[0] + halves[1], *halves]


class DotArithmetic(ByteArithmetic):
    """One instruction adds four products to each lane. A record ends with the negated sum of each span's codes."""

    record_bytes = 64

    def _write_codes(self, record: Value, codes: Value, scale: Value) -> None:
        super()._write_codes(record, codes, scale)
        for index, total in enumerate(_negated_sums(codes)):
            (record + self._CODE_SUMS + 4 * index).store(total)

    def _sums(self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: range) -> Sums:
        isa, zero = self.isa, format.zero + self._bias(format)
        sums: dict[tuple[int, int], Value] = {}
        for column in span[::4]:
            weights = fetch(("codes", column))
            for token, record in enumerate(records):
                activations = isa.broadcast(record, column // 4, I32)
                if column == span.start:
                    start = (record + self._CODE_SUMS + 4 * _SPANS.index(span)).load(I32).splat(isa.lanes) * zero
                for index, codes in enumerate(weights):
                    total = isa.byte_dot(sums.get((token, index), start), codes, activations)
                    sums[token, index] = isa.pin(total) if self.keeps_totals_in_memory(len(records)) else total
        return [[sums[token, index] for index in range(len(weights))] for token in range(len(records))]


class PairArithmetic(ByteArithmetic):
    """With no byte dot product, pairs of products gather in the two halves of a lane, for a *run* of columns.

    On the way they may wrap around. Only the end must fit, where the zero point has been taken off, so a run starts
    from that. For each of `_RUNS`, a record has the negated sums of the codes that go to each half. The instruction
    that widens the halves also multiplies, which applies a group's factor for nothing.
    """

    record_bytes = ByteArithmetic._CODE_SUMS + 4 * len(_RUNS)

    def _write_codes(self, record: Value, codes: Value, scale: Value) -> None:
        super()._write_codes(record, codes, scale)
        sums = -_add_neighbours(codes.to(I16), 1)
        for size in (GROUP // 4, GROUP // 2, GROUP):
            sums = _add_neighbours(sums, 2)
            (record + self._CODE_SUMS + 4 * _RUNS.index(range(size))).store(sums)

    def operands(self, format: Format) -> list[Operand]:
        assert isinstance(format, BlockFormat)
        factors = [("factor", column) for column in range(0, GROUP, format.group) if format.has_factors]
        return super().operands(format) + factors

    def unpack(self, block: PanelBlock, kind: str, column: Place) -> Value:
        if kind == "factor":
            halves = block.factor(column).view(I16)
            return halves.shuffle([half - half % 2 for half in range(halves.lanes)]).view(I32)
        return block.d(column) if kind == "scale" else super().unpack(block, kind, column)

    def _span(self, format: BlockFormat) -> int:
        return GROUP if format.has_factors else format.group

    def _sums(self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: range) -> Sums:
        size = format.group
        while size // 2 * _LARGEST_CODE * format.largest_level >= 2**15:
            size //= 2
        sums: Sums = []
        for run in _cut(span, size):
            pairs = self._pairs(format, fetch, records, run)
            one = records[0].code.value(1, pairs[0][0].type)
            factors = (
                fetch(("factor", run.start - run.start % format.group)) if format.has_factors else [one] * len(pairs[0])
            )
            for token, token_pairs in enumerate(pairs):
                widened = list(map(self.isa.word_dot, token_pairs, factors))
                if run.start == span.start:
                    sums.append(widened)
                else:
                    sums[token] = list(map(operator.add, sums[token], widened))
                sums[token] = list(map(self.isa.pin, sums[token])) if run.stop < span.stop else sums[token]
        return sums

    def _pairs(self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], run: range) -> Sums:
        isa, zero = self.isa, format.zero + self._bias(format)
        sums: Sums = [[] for _ in records]
        for column in run[::4]:
            weights = fetch(("codes", column))
            for record, token_sums in zip(records, sums, strict=True):
                activations = isa.broadcast(record, column // 4, I32)
                if column == run.start:
                    start = record.code.value(0, activations.view(I16).type)
                    if zero:
                        start = (record + self._CODE_SUMS + 4 * _RUNS.index(run)).load(I32).splat(isa.lanes).view(
                            I16
                        ) * zero
                    token_sums += [start] * len(weights)
                for index, codes in enumerate(weights):
                    total = token_sums[index] + isa.pair_dot(codes, activations, signed=format.level_bits == 8)
                    token_sums[index] = isa.pin(total) if len(run) > 4 else total
        return sums


def _add_neighbours(values: Value, distance: int) -> Value:
    firsts = [lane for lane in range(values.lanes) if not lane & distance]
    return values.shuffle(firsts) + values.shuffle([lane + distance for lane in firsts])


class WordArithmetic(ByteArithmetic):
    """Pairs of products would saturate with levels that fill a byte, so those multiply as 16-bit words.

    A level is brought to the top of its word, which takes one step. A record has each four codes as words 0, 2, 1, 3,
    and then their scale.
    """

    _SCALE = 2 * GROUP
    record_bytes = _SCALE + 8

    is_worth_staging = False

    def _write_codes(self, record: Value, codes: Value, scale: Value) -> None:
        record.store(codes.to(I16).shuffle([four + i for four in range(0, GROUP, 4) for i in (0, 2, 1, 3)]))

    def operands(self, format: Format) -> list[Operand]:
        return [*((kind, column) for column in range(0, GROUP, 4) for kind in ("even", "odd")), ("scale", 0)]

    def unpack(self, block: PanelBlock, kind: str, column: Place) -> Value:
        if kind == "scale":
            return block.scale(column) * (1 / 256)
        words = block.codes(column).view(I16)
        return (words << 8 if kind == "even" else words & -256).view(I32)

    def _sums(self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: range) -> Sums:
        isa = self.isa
        sums: Sums = [[] for _ in records]
        for pair, operand in enumerate(self.operands(format)[:-1]):
            weights = fetch(operand)
            for token, record in enumerate(records):
                products = [isa.word_dot(levels, isa.broadcast(record, pair, I32)) for levels in weights]
                sums[token] = list(map(isa.pin, map(operator.add, sums[token], products) if pair else products))
        return sums


class WinogradArithmetic(WordArithmetic):
    """The same sums with half the multiplications, once the weights are unpacked for many tokens.

    Winograd's inner product: `w0 * a0 + w1 * a1` is `(w0 + a1) * (w1 + a0)` less `w0 * w1` and `a0 * a1`, which
    depend on the row alone and on the token alone. A record ends with the sum of the latter. All are counted in
    the low bits of a large float, so that one subtraction takes that off and converts the rest.
    """

    _PRODUCTS = WordArithmetic._SCALE + 4

    is_worth_staging = True

    def _write_codes(self, record: Value, codes: Value, scale: Value) -> None:
        even, odd = (codes.shuffle(range(first, GROUP, 2)) for first in (0, 1))
        (record + self._PRODUCTS).store(((even * odd).sum() + maths.ROUNDER_BITS).view(F32))
        super()._write_codes(record, codes, scale)

    def operands(self, format: Format) -> list[Operand]:
        return [*super().operands(format), ("products", 0)]

    def unpack(self, block: PanelBlock, kind: str, column: Place) -> Value:
        if kind == "scale":
            return block.scale(column)
        if kind == "products":
            halves = (
                [self.unpack(block, half, column + four) for half in ("even", "odd")] for four in range(0, GROUP, 4)
            )
            return maths.ROUNDER_BITS - functools.reduce(operator.add, itertools.starmap(self.isa.word_dot, halves))
        words = block.codes(column).view(I16)
        return (words << 8 if kind == "even" else words).shift_signed(8).view(I32)

    def _sums(self, format: BlockFormat, fetch: Fetch, records: Sequence[Value], span: range) -> Sums:
        isa, row_products = self.isa, fetch(("products", 0))
        sums = [list(row_products) for _ in records]
        for column in span[::4]:
            weights = list(zip(fetch(("even", column)), fetch(("odd", column)), strict=True))
            for record, token_sums in zip(records, sums, strict=True):
                even, odd = (isa.broadcast(record, column // 2 + half, I32).view(I16) for half in (0, 1))
                for index, (first, second) in enumerate(weights):
                    products = isa.word_dot(first.view(I16) + odd, second.view(I16) + even)
                    token_sums[index] = isa.pin(token_sums[index] + products)
        token_products = ((record + self._PRODUCTS).load(F32) for record in records)
        return [[total.view(F32) - own for total in totals] for totals, own in zip(sums, token_products, strict=True)]
