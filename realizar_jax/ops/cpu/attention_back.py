"""The kernel behind `attend_back`.

A task is one head of one row. It takes a block of queries at a time, one in each lane, and holds their weights for all
the keys that they see, so that the softmax needs no sum across lanes and nothing kept from the forward pass.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.attention_back import Mix
from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.attention_call import Turn, rotated
from realizar_jax.ops.cpu.emit import F32, I32, I64, Value, Variable, ceil_div, vector
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.pool import link_pool, parallel
from realizar_jax.ops.cpu.sums_of_products import add_to, sums_of_products
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays

_QUERIES = 32
_WIDTH = 16  # The floats that one row of a product's tile has. Every head size is a multiple.
_KEY_MULTIPLE = 8  # Of the rows in a tile, on any instruction set.
_LOWEST = float(jnp.finfo(jnp.float32).min)


class _Variant(NamedTuple):
    size: int
    pairs: int
    cap: float | None
    window: int | None


class _Buffers(NamedTuple):
    q: Value
    keys: Value
    values: Value
    slots: Value
    mixed_slope: Value
    scale: Value
    q_slope: Value
    key_slopes: Value
    value_slopes: Value
    scratch: Value
    turn: Turn
    turn_back: Turn
    tokens: Value
    heads: Value
    kv_heads: Value
    length: Value


def attend_back_blocks(call: Mix, isa: InstructionSet) -> Arrays:
    (batch, _, heads, size), (_, kv_heads, length, _) = call.q.shape, call.keys.shape
    padding = [(0, 0), (0, 0), (0, -length % _KEY_MULTIPLE), (0, 0)]
    keys, values = jnp.pad(call.keys, padding), jnp.pad(call.values, padding)
    each_head = (batch, kv_heads, heads // kv_heads, keys.shape[2])
    shapes = (call.q.shape, (*each_head, size), (*each_head, size), (*each_head, 2, _QUERIES))
    tables = () if call.cos is None or call.sin is None else (call.cos, call.sin, -call.sin)
    variant = _Variant(size, tables[0].shape[-1] if tables else 0, call.cap, call.window)
    name = library.register(write_attend_back, isa, link_pool(isa), variant)
    kernel = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes])
    q_slope, *of_cache, _ = kernel(call.q, keys, values, call.slots, *call.slopes, jnp.float32(call.scale), *tables)
    return q_slope, *(functools.reduce(jnp.add, jnp.unstack(slopes[..., :length, :], axis=2)) for slopes in of_cache)


def write_attend_back(module: ir.Module, name: str, isa: InstructionSet, pool: str, variant: _Variant) -> None:
    code = Handler(module, name)
    q, keys, *rest = [code.next_argument() for _ in range(6)] + [code.next_result() for _ in range(4)]
    turns: list[Any] = [None, None]
    if variant.pairs:
        cos, *sines = (code.next_argument().data for _ in range(3))
        turns = [(cos, sin) for sin in sines]
    sizes = [q.size(1), q.size(2), keys.size(1), keys.size(2)]
    buffers = _Buffers._make([buffer.data for buffer in (q, keys, *rest)] + turns + sizes)
    with parallel(code, pool, q.size(0) * q.size(2), buffers) as (task, inside):
        _Task(inside, isa, variant, task).write()
    code.succeed()


class _Task:
    def __init__(self, buffers: _Buffers, isa: InstructionSet, variant: _Variant, task: Value) -> None:
        self.buffers, self.isa, size = buffers, isa, variant.size
        self.size, self.pairs, self.cap, self.window = variant
        self.code, self.tile = task.code, max(4, isa.lanes // 2)
        self.row, self.head, head_bytes = task // buffers.heads, task % buffers.heads, 4 * size * buffers.length
        shared = task // (buffers.heads // buffers.kv_heads) * head_bytes
        self.keys, self.values = buffers.keys + shared, buffers.values + shared
        self.key_slopes, self.value_slopes = (x + task * head_bytes for x in (buffers.key_slopes, buffers.value_slopes))
        # Both are `[key, query]`. They hold the scores and the weights' cotangents, and then the reverse.
        self.weights = buffers.scratch + task * buffers.length * (8 * _QUERIES)
        self.slopes = self.weights + buffers.length * (4 * _QUERIES)
        self.slots = self.code.stack(4 * _QUERIES)
        # The block's queries and cotangents, as `[query, dimension]` and as `[dimension, query]`.
        self.q, self.mixed, self.q_turned, self.mixed_turned = (self.code.stack(4 * _QUERIES * size) for _ in range(4))

    def write(self) -> None:
        code = self.code
        for slopes in (self.key_slopes, self.value_slopes):
            slopes.clear(4 * self.size * self.buffers.length)
        with code.loop(self.buffers.tokens, step=_QUERIES) as first:
            count = (self.buffers.tokens - first).minimum(_QUERIES)
            start, stop = self._gather(first, count)
            self._for_each_key(start, stop, self.keys, self.q_turned, self.weights)
            self._for_each_key(start, stop, self.values, self.mixed_turned, self.slopes)
            with code.loop(_QUERIES, step=_WIDTH) as query:
                self._soften(start, stop, query)
            self._add_to_cache(start, stop, self.weights, self.mixed, self.value_slopes)
            self._add_to_cache(start, stop, self.slopes, self.q, self.key_slopes)
            self._query_slopes(start, stop, first, count)

    def _offset(self, token: Value) -> Value:
        return 4 * self.size * ((self.row * self.buffers.tokens + token) * self.buffers.heads + self.head)

    def _rotated(self, head: Value, turn: Turn, token: Value) -> Value:
        """And scaled."""
        token += self.row * self.buffers.tokens
        return rotated(head.load(F32, self.size), turn, self.pairs, token) * self.buffers.scale.load(F32)

    def _gather(self, first: Value, count: Value) -> tuple[Value, Value]:
        """Fills the block's tables, with zeros for padding, and gives whole tiles of keys that cover all it sees."""
        code, buffers, size = self.code, self.buffers, self.size
        least, most = Variable(buffers.length), Variable(code.value(-1))
        for table in (self.q, self.mixed):
            table.clear(4 * _QUERIES * size)
        self.slots.store(code.value(-1, vector(I32, _QUERIES)))
        with code.loop(count) as query:
            slot = (buffers.slots + 4 * (self.row * buffers.tokens + first + query)).load(I32).to(I64)
            with code.when((slot >= 0) & (slot < buffers.length)):
                (self.slots + 4 * query).store(slot.to(I32))
                least.value, most.value = least.value.minimum(slot), most.value.maximum(slot)
                offset = self._offset(first + query)
                (self.q + 4 * size * query).store(self._rotated(buffers.q + offset, buffers.turn, first + query))
                (self.mixed + 4 * size * query).store((buffers.mixed_slope + offset).load(F32, size))
        self._transpose(self.q, self.q_turned, _QUERIES, size)
        self._transpose(self.mixed, self.mixed_turned, _QUERIES, size)
        oldest = code.value(0) if self.window is None else (least.value + 1 - self.window).maximum(0)
        return oldest // self.tile * self.tile, ceil_div(most.value + 1, self.tile) * self.tile

    def _transpose(self, source: Value, target: Value, rows: int, columns: int) -> None:
        code, lanes = self.code, self.isa.lanes
        with code.loop(rows, step=lanes) as row, code.loop(columns, step=lanes) as column:
            square = [(source + 4 * ((row + lane) * columns + column)).load(F32, lanes) for lane in range(lanes)]
            for lane, values in enumerate(maths.transposed(square)):
                (target + 4 * ((column + lane) * rows + row)).store(values)

    def _product(self, count: Value | int, left: Value, steps: tuple[int, int], right: Value, stride: int) -> list:
        """One tile. `steps` count the floats from one row of `left` to the next, and from one term to the next."""

        def number(row: int, k: Value) -> Value:
            return left + 4 * steps[1] * k + 4 * steps[0] * row

        count = self.code.value(count)
        return sums_of_products(self.isa, count, self.tile, number, _WIDTH, lambda k: right + 4 * stride * k)

    def _store(self, table: Value, sums: list[list[Value]]) -> None:
        for row, registers in enumerate(sums):
            for index, values in enumerate(registers):
                (table + 4 * (row * _QUERIES + index * values.lanes)).store(values)

    def _for_each_key(self, start: Value, stop: Value, cached: Value, turned: Value, table: Value) -> None:
        code, size = self.code, self.size
        with code.loop(stop, start=start, step=self.tile) as key, code.loop(_QUERIES, step=_WIDTH) as query:
            sums = self._product(size, cached + 4 * size * key, (size, 1), turned + 4 * query, _QUERIES)
            self._store(table + 4 * (key * _QUERIES + query), sums)

    def _soften(self, start: Value, stop: Value, query: Value) -> None:
        """Turns scores into weights, and the weights' cotangents into those of the scores."""
        code, cap, slots = self.code, self.cap, (self.slots + 4 * query).load(I32, _WIDTH)
        peak, total, expected = (Variable(code.value(first, vector(F32, _WIDTH))) for first in (_LOWEST, 0, 0))

        def at(key: Value) -> tuple[Variable, Variable, Value]:
            age, offset = slots - key.to(I32), 4 * (key * _QUERIES + query)
            weight, slope = (Variable.at(table + offset, F32, _WIDTH) for table in (self.weights, self.slopes))
            return weight, slope, age >= 0 if self.window is None else (age >= 0) & (age < self.window)

        with code.loop(stop, start=start) as key:
            score, slope, visible = at(key)
            capped = score.value if cap is None else cap * maths.tanh(score.value * (1 / cap))
            score.value, slope.value = visible.select(capped, -float("inf")), visible.select(slope.value, 0)
            peak.value = peak.value.maximum(score.value)
        with code.loop(stop, start=start) as key:
            score, slope, _ = at(key)
            weight = maths.exp(score.value - peak.value)
            total.value, expected.value = total.value + weight, weight.fma(slope.value, expected.value)
            if cap is None:  # Otherwise the score is needed again.
                score.value = weight
        inverse = 1 / total.value.maximum(1)
        with code.loop(stop, start=start) as key:
            score, slope, visible = at(key)
            held, difference = score.value, slope.value - expected.value * inverse
            if cap is not None:
                difference *= visible.select(1 - held * held * (1 / cap**2), 0)
            score.value = (held if cap is None else maths.exp(held - peak.value)) * inverse
            slope.value = score.value * difference

    def _add_to_cache(self, start: Value, stop: Value, table: Value, heads: Value, target: Value) -> None:
        code, size = self.code, self.size
        with code.loop(stop, start=start, step=self.tile) as key, code.loop(size, step=_WIDTH) as dimension:
            sums = self._product(_QUERIES, table + 4 * _QUERIES * key, (_QUERIES, 1), heads + 4 * dimension, size)
            for row, registers in enumerate(sums):
                add_to(target + 4 * ((key + row) * size + dimension), registers)

    def _query_slopes(self, start: Value, stop: Value, first: Value, count: Value) -> None:
        """They take the place of the queries, which are no longer needed."""
        code, size = self.code, self.size
        with code.loop(size, step=self.tile) as dimension, code.loop(_QUERIES, step=_WIDTH) as query:
            keys, slopes = self.keys + 4 * (start * size + dimension), self.slopes + 4 * (start * _QUERIES + query)
            sums = self._product(stop - start, keys, (1, size), slopes, _QUERIES)
            self._store(self.q_turned + 4 * (dimension * _QUERIES + query), sums)
        self._transpose(self.q_turned, self.q, size, _QUERIES)
        with code.loop(count) as query:
            slope = self._rotated(self.q + 4 * size * query, self.buffers.turn_back, first + query)
            (self.buffers.q_slope + self._offset(first + query)).store(slope)
