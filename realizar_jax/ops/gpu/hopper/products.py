"""How a warp multiplies one chunk of 16 rows by up to 8 tokens, on tensor cores where they may be rounded.

Thread `4 * row + part` of the warp holds a quarter of rows `row` and `row + 8`, and the same quarter of token `row`.
It gets the results of those two rows for tokens `2 * part` and `2 * part + 1`.
"""

import functools
from dataclasses import dataclass
from typing import Any

from realizar_jax.ops.gpu.hopper.thread import Register, Thread
from realizar_jax.ops.gpu.hopper.warp import dot, load_floats, load_words, sum_across, unpack_halves
from realizar_jax.ops.options import ACTIVATION_GROUP
from realizar_jax.ops.projection import SMALLEST_GROUP_MAXIMUM
from realizar_jax.weights.codes import Integers
from realizar_jax.weights.formats import LinearFormat
from realizar_jax.weights.planes import CHUNK, LOAD_BYTES, QUAD, STEP, count_chunks, field_places, regions

_QUAD_BYTES = QUAD * LOAD_BYTES
_ROUNDER = 1.5 * 2**23  # Adding this leaves a float's nearest integer in its low bits.

Words = dict[str, list[Register]]


def _load_activations(t: Thread, chunk: Register, size: int, tokens: int) -> list[Register]:
    """Shared memory holds 64 bytes of each token in turn, so that a warp reads it without bank conflicts."""
    start = t.shared + chunk * (size * tokens) + t.index % (QUAD * tokens) * LOAD_BYTES
    return load_words(t, start, size // QUAD, stride=_QUAD_BYTES * tokens)


class _DenseProduct:
    columns: int
    item_bytes: int
    widest_chunk: int

    @property
    def chunk(self) -> int:
        return 64 if self.columns % self.widest_chunk else self.widest_chunk

    @property
    def chunks(self) -> int:
        return self.columns // self.chunk

    def fetch(self, t: Thread, row: Register, chunk: Register, where: Register) -> Words:
        """This thread's share of a row's chunk."""
        size = self.item_bytes * self.chunk
        start = row + (chunk * size + t.index % QUAD * LOAD_BYTES)
        return {"values": load_words(t, start, size // QUAD, stride=_QUAD_BYTES, where=where)}


@dataclass(frozen=True)
class Bfloat16Product(_DenseProduct):
    columns: int
    tokens: int
    item_bytes = 2
    widest_chunk = 128

    @property
    def shared_bytes(self) -> int:
        return 2 * self.columns * self.tokens

    def stage(self, t: Thread, token: Register, step: Register, values: list[Register], where: Register) -> None:
        """Round one step of a token's activations into shared memory."""
        words = [t.pack_bfloat16(high, low) for low, high in zip(values[::2], values[1::2], strict=True)]
        address = t.shared + (step // 2 * self.tokens + token) * _QUAD_BYTES + step % 2 * (2 * STEP)
        with t.when(where):
            t.store(address, words[:4])
            t.store(address + LOAD_BYTES, words[4:])

    def multiply(self, t: Thread, rows: list[Words], chunk: Register) -> list[list[Register]]:
        """For each of the two rows, the results of this thread's tokens."""
        x = _load_activations(t, chunk, 2 * self.chunk, self.tokens)
        sums: list[Any] = [0.0] * 4
        for first in range(0, len(x), 2):
            weights = [row["values"][word] for word in (first, first + 1) for row in rows]
            sums = t.mma(weights, x[first : first + 2], sums)
        return [sums[:2][: self.tokens], sums[2:][: self.tokens]]


@dataclass(frozen=True)
class FloatProduct(_DenseProduct):
    """Float16 and float32 weights meet activations that are not rounded, so there is no use for tensor cores."""

    item_bytes: int
    columns: int
    tokens: int
    most_tokens = 2
    widest_chunk = 64  # Or the activations would not fit in registers.

    @property
    def shared_bytes(self) -> int:
        return 4 * self.columns * self.tokens

    def stage(self, t: Thread, token: Register, step: Register, values: list[Register], where: Register) -> None:
        with t.when(where):
            for first in range(0, STEP, 4):
                t.store(t.shared + (token * self.columns + step * STEP + first) * 4, values[first : first + 4])

    def multiply(self, t: Thread, rows: list[Words], chunk: Register) -> list[list[Register]]:
        run = LOAD_BYTES // self.item_bytes
        first = t.shared + (chunk * self.chunk + t.index % QUAD * run) * 4

        def activations(token: int) -> list[Register]:
            starts = range(token * self.columns, token * self.columns + self.chunk, QUAD * run)
            return [x for start in starts for x in load_floats(t, first + 4 * start, run)]

        def floats(words: list[Register]) -> list[Register]:
            return list(map(t.from_bits, words)) if self.item_bytes == 4 else unpack_halves(t, words)

        tokens = list(map(activations, range(self.tokens)))
        return [[sum_across(t, dot(t, floats(row["values"]), x), QUAD) for x in tokens] for row in rows]


@dataclass(frozen=True)
class BlockProduct:
    """Activations become 8-bit codes. After them, each group of each token has a scale and a term for its sum."""

    format: LinearFormat
    columns: int
    tokens: int
    chunk = CHUNK

    @property
    def chunks(self) -> int:
        return count_chunks(self.columns)

    @property
    def shared_bytes(self) -> int:
        return self.chunks * self.tokens * (CHUNK + 8 * CHUNK // self.format.group)

    def _group_address(self, t: Thread, group: Register, token: Register) -> Register:
        return t.shared + self.chunks * CHUNK * self.tokens + (group * self.tokens + token) * 8

    def stage(self, t: Thread, token: Register, step: Register, values: list[Register], where: Register) -> None:
        largest = functools.reduce(t.maximum, map(t.absolute, values))
        largest = t.maximum(largest, t.exchange(largest, ACTIVATION_GROUP // STEP - 1))
        inverse, scale = t.divide(127.0, t.maximum(largest, SMALLEST_GROUP_MAXIMUM)), largest * (1 / 127)
        words = [t.bits(t.fma(value, inverse, _ROUNDER)) for value in values]
        for low_halves in (0x40, 0x5410):
            words = [t.permute_bytes(a, b, low_halves) for a, b in zip(words[::2], words[1::2], strict=True)]
        code_sum: Any = 0
        for word in words:
            code_sum = t.dot_bytes(word, 0x01010101, code_sum)
        steps_in_group = self.format.group // STEP
        code_sum = sum_across(t, code_sum, steps_in_group)
        term = t.bits(t.signed_to_float(code_sum) * scale) if self.format.has_minimum else code_sum * -self.format.zero
        address = t.shared + (step // 4 * self.tokens + token) * _QUAD_BYTES + step % 4 * 4
        with t.when(where):
            for part, word in enumerate(words):
                t.store(address + part * LOAD_BYTES, [word])
            t.store(self._group_address(t, step // steps_in_group, token), [t.bits(scale), term])

    def fetch(self, t: Thread, row: Register, chunk: Register, where: Register) -> Words:
        fields = {}
        for region in regions(self.format, self.chunks):
            start, size = chunk * region.size, region.size
            if region.dealt:
                size //= QUAD
                start = start + t.index % QUAD * size
            fields[region.fields[0][0]] = load_words(t, row + start + region.start, size, where=where)
        return fields

    def multiply(self, t: Thread, rows: list[Words], chunk: Register) -> list[list[Register]]:
        format, tokens = self.format, min(self.tokens, 2)
        x = _load_activations(t, chunk, CHUNK, self.tokens)
        chunks = [_Chunk(t, self, row) for row in rows]
        groups, steps = CHUNK // format.group, format.group // STEP
        first_group = self._group_address(t, chunk * groups, t.index % QUAD * 2 % self.tokens)
        sums: dict[tuple[int, int, str, int], Register] = {}

        def accumulate(key: tuple[int, int, str, int], integer: Any, scale: Register) -> None:
            number = float(integer) if isinstance(integer, int) else t.signed_to_float(integer)
            sums[key] = t.fma(number, t.from_bits(scale), sums.get(key, 0.0))

        for group in range(groups):
            staged = t.load(first_group + group * 8 * self.tokens, 8 * tokens)
            scales, terms = staged[::2], staged[1::2]
            codes = [row.codes(step) for step in range(group * steps, (group + 1) * steps) for row in chunks]
            start = [0] * 4 if format.has_minimum else terms * (4 // tokens)
            dots = t.mma(codes, x[group * steps : (group + 1) * steps], start)
            block = group * format.group // format.block
            for index, row in enumerate(chunks):
                for token in range(tokens):
                    product = dots[2 * index + token]
                    accumulate((index, token, "d", block), product * row.factor(group), scales[token])
                    if format.has_minimum:
                        accumulate((index, token, "dmin", block), row.factor(groups + group), terms[token])

        results: list[list[Any]] = [[0.0] * tokens for _ in rows]
        for (index, token, field, block), value in sums.items():
            signed = value * -1.0 if field == "dmin" and format.has_factors else value
            results[index][token] = t.fma(chunks[index].half(field, block), signed, results[index][token])
        return results


class _Chunk:
    """Finds the numbers of one row's chunk in the words that a thread fetched."""

    def __init__(self, t: Thread, product: BlockProduct, words: Words) -> None:
        self._t, self._format = t, product.format
        self._fields = {
            name: (words[region.fields[0][0]], start, region.dealt)
            for name, (region, start) in field_places(product.format, product.chunks).items()
        }

    def half(self, field: str, block: int) -> Register:
        words, start, _ = self._fields[field]
        word, half = divmod(start // 2 + block, 2)
        return self._t.unpack_float16(words[word], half)

    def codes(self, step: int) -> Register:
        """This thread's four codes of a step, a byte each."""
        return self._four(self._format.codes, step * STEP, part=self._t.index % QUAD)

    def factor(self, index: int) -> Any:
        if (factors := self._format.factors) is None:
            return 1
        byte = index % 4
        upper_bytes = 0x1110 * (8 + byte if factors.signed else 4)  # The sign of that byte, or zeros.
        factor = self._t.permute_bytes(self._four(factors, index - byte), 0, upper_bytes + byte)
        return factor - self._format.factor_zero

    def _four(self, integers: Integers, first: int, part: Register | None = None) -> Register:
        result, filled = None, 0
        for plane in integers.planes:
            words, start, dealt = self._fields[plane.field]
            byte, shift = plane.locate(first)
            word = words[byte // LOAD_BYTES] if dealt else words[(start + byte) // 4]
            if part is not None and not dealt:  # Short runs put the four threads' codes above one another.
                word = word >> part * plane.bits
            if plane.bits < 8:
                moved = word >> shift - filled if shift >= filled else word << filled - shift
                word = moved & 0x01010101 * ((1 << plane.bits) - 1 << filled)
            result = word if result is None else result | word
            filled += plane.bits
        assert result is not None
        return result


Product = Bfloat16Product | FloatProduct | BlockProduct
