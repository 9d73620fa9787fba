"""The kernel behind `attend`: store the new keys and values, then attend in blocks with a running softmax.

It reads only the blocks that some token sees, once for all the heads that share them. Blocks start at fixed slots, so
a token's result is the same whether it arrives alone or in a prompt.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.attention import Attend
from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.emit import F32, I1, I32, I64, Code, Value, Variable, ceil_div, vector
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.pool import link_pool, parallel
from realizar_jax.ops.cpu.stored_heads import StoredHeads
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.storage import BLOCK, whole_blocks

HEAD_SIZES = range(16, 513, 16)
_LARGEST_TILE = 6  # Queries at a time.
_QUERY_BYTES = 64 << 10  # The queries of one task. They are on the stack, as are their results.
_LOWEST = float(jnp.finfo(jnp.float32).min)


@dataclass(frozen=True)
class _Variant:
    size: int
    dtype: str
    tile: int
    pairs: int
    cap: float | None
    window: int | None
    q_epsilon: float | None
    k_epsilon: float | None
    ring: bool
    sinks: int

    @property
    def queries_per_task(self) -> int:
        return self.tile * min(32, _QUERY_BYTES // (4 * self.size * self.tile))


Turn = tuple[Value, Value] | None
"""Tables of cosines and sines."""


class _Buffers(NamedTuple):
    q: Value
    k: Value
    v: Value
    slots: Value
    scale: Value
    turn: Turn
    sink_turn: Turn
    q_norm: Value | None
    k_norm: Value | None
    mixed: Value
    keys: StoredHeads
    values: StoredHeads
    batch: Value
    tokens: Value
    heads: Value
    kv_heads: Value
    length: Value


def attend_blocks(call: Attend, isa: InstructionSet) -> Arrays:
    _, tokens, heads, size = call.q.shape
    queries = tokens * heads // call.k.shape[2]
    tile = ceil_div(queries, ceil_div(queries, _LARGEST_TILE)) if tokens == 1 else _LARGEST_TILE
    q_epsilon, k_epsilon = (None if norm is None else call.epsilon for norm in (call.q_norm, call.k_norm))
    pairs = 0 if call.cos is None else call.cos.shape[-1]
    variant = _Variant(
        size, call.keys.dtype.name, tile, pairs, call.cap, call.window, q_epsilon, k_epsilon, call.ring, call.sinks
    )
    name = library.register(write_attend, isa, link_pool(isa), variant)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (call.q, *call.cache)]
    # The scale is an argument, since in some models each layer has its own.
    arguments = (*call.cache, call.q, call.k, call.v, call.slots, jnp.float32(call.scale))
    optional = jax.tree.leaves((call.cos, call.sin, call.sink_cos, call.sink_sin, call.q_norm, call.k_norm))
    aliases = {index: index + 1 for index in range(len(call.cache))}
    return tuple(jax.ffi.ffi_call(name, types, input_output_aliases=aliases)(*arguments, *optional))


def write_attend(module: ir.Module, name: str, isa: InstructionSet, pool: str, variant: _Variant) -> None:
    code, scaled = Handler(module, name), variant.dtype == "int8"
    cache, *_, q = (code.next_argument() for _ in range(5 if scaled else 3))
    k, v, slots, scale = (code.next_argument().data for _ in range(4))
    turn, sink_turn = (
        (code.next_argument().data, code.next_argument().data) if present else None
        for present in (variant.pairs, variant.pairs and variant.sinks)
    )
    q_norm, k_norm = (None if e is None else code.next_argument().data for e in (variant.q_epsilon, variant.k_epsilon))
    mixed, *stored = (code.next_result().data for _ in range(3))
    keys, values = (
        StoredHeads(data, code.next_result().data if scaled else None, variant.size, variant.dtype) for data in stored
    )
    sizes = (q.size(0), q.size(1), q.size(2), cache.size(-3), cache.size(-2))
    buffers = _Buffers(
        q.data, k, v, slots, scale.load(F32), turn, sink_turn, q_norm, k_norm, mixed, keys, values, *sizes
    )

    with parallel(code, pool, buffers.batch * buffers.tokens, buffers) as (token, inside):
        _store_token(inside, variant, token)
    runs = ceil_div(buffers.tokens * buffers.heads // buffers.kv_heads, variant.queries_per_task)
    with parallel(code, pool, runs * buffers.batch * buffers.kv_heads, buffers) as (task, inside):
        _Task(inside, variant, isa, task).write()
    code.succeed()


def _slot(buffers: _Buffers, variant: _Variant, token: Value) -> tuple[Value, Value]:
    """A token's slot, and whether that is in the cache."""
    slot = (buffers.slots + 4 * token).load(I32).to(I64)
    return slot, slot >= 0 if variant.ring else (slot >= 0) & (slot < buffers.length)


def _place(buffers: _Buffers, variant: _Variant, slot: Value) -> Value:
    fixed = whole_blocks(variant.sinks)
    return (slot < fixed).select(slot, fixed + (slot - fixed) % (buffers.length - fixed)) if variant.ring else slot


def _normed(head: Value, size: int, norm: Value | None, epsilon: float | None) -> Value:
    x = head.load(F32, size)
    if norm is None or epsilon is None:
        return x
    return x * maths.inverse_rms(x * x, x.code.value(size), epsilon) * norm.load(F32, size)


def rotated(x: Value, turn: Turn, pairs: int, token: Value) -> Value:
    if turn is None:
        return x
    size = x.lanes
    cos, sin = (
        (table + 4 * pairs * token).load(F32, pairs).splat(max(pairs, 2)).shuffle([i % pairs for i in range(size)])
        for table in turn
    )
    partners = x.shuffle([size + i + pairs if i < pairs else i - pairs for i in range(size)], -x)
    return (x * cos + partners * sin).shuffle([i if i < 2 * pairs else size + i for i in range(size)], x)


def _store_token(buffers: _Buffers, variant: _Variant, token: Value) -> None:
    code, size = token.code, variant.size
    slot, inside = _slot(buffers, variant, token)
    with code.when(inside), code.loop(buffers.kv_heads) as head:
        source = 4 * size * (token * buffers.kv_heads + head)
        place = (token // buffers.tokens * buffers.kv_heads + head) * buffers.length + _place(buffers, variant, slot)
        key = _normed(buffers.k + source, size, buffers.k_norm, variant.k_epsilon)
        buffers.keys.at(place).store(rotated(key, buffers.turn, variant.pairs, token))
        buffers.values.at(place).store((buffers.v + source).load(F32, size))


def _low_bits(count: Value) -> Value:
    return (count < BLOCK).select((count.code.value(1) << count.maximum(0)) - 1, -1)


@contextmanager
def _set_bits(bits: Value, *, may_have_gaps: bool) -> Iterator[Value]:
    """A loop over their positions."""
    code = bits.code
    below, above = (bits.intrinsic(zeros, code.value(1, I1)) for zeros in ("cttz", "ctlz"))
    with (
        code.loop(BLOCK - above, start=below) as position,
        code.when((bits >> position & 1) > 0) if may_have_gaps else nullcontext(),
    ):
        yield position


class _Table:
    """Rows of equal size on the stack."""

    def __init__(self, code: Code, rows: int, row_bytes: int) -> None:
        self._address, self._row_bytes = code.stack(rows * row_bytes), row_bytes

    def __getitem__(self, row: Value | int) -> Value:
        return self._address + row * self._row_bytes


class _Task:
    """A run of queries that share one head of the cache. Later runs see more keys, and come last."""

    def __init__(self, buffers: _Buffers, variant: _Variant, isa: InstructionSet, task: Value) -> None:
        self.buffers, self.variant, self.isa, self.code = buffers, variant, isa, task.code
        # Fewer queries leave registers for more keys or dimensions, and need them to keep the multipliers busy.
        self.width = min(BLOCK, isa.lanes * isa.attention_vectors * (2 if 2 * variant.tile <= _LARGEST_TILE else 1))
        cached_heads = buffers.batch * buffers.kv_heads
        self.run, self.cached_head = task // cached_heads, task % cached_heads
        self.keys, self.values = (
            heads.at(self.cached_head * buffers.length) for heads in (buffers.keys, buffers.values)
        )

        for_each_query = functools.partial(_Table, self.code, variant.queries_per_task)
        self.queries, self.mixed = for_each_query(4 * variant.size), for_each_query(4 * variant.size)
        self.sink_queries = self.queries if buffers.sink_turn is None else for_each_query(4 * variant.size)
        self.slots, self.offsets = for_each_query(8), for_each_query(8)
        self.peaks, self.totals = for_each_query(4), for_each_query(4)
        self.transposed = _Table(self.code, variant.size, 4 * BLOCK)
        self.weights, self.decays = _Table(self.code, variant.tile, 4 * BLOCK), _Table(self.code, variant.tile, 4)

    def write(self) -> None:
        code, size, window, sinks = self.code, self.variant.size, self.variant.window, self.variant.sinks
        count, first_slot, last_slot = self._gather_queries()
        if sinks:
            self._attend(count, code.value(0), last_slot.minimum(sinks - 1), to_sinks=True)
        oldest = code.value(0) if window is None else (first_slot + 1 - window).maximum(sinks)
        self._attend(count, oldest, last_slot, to_sinks=False)
        with code.loop(count) as query:
            result = self.mixed[query].load(F32, size) * (1 / self.totals[query].load(F32))
            (self.buffers.mixed + self.offsets[query].load(I64)).store(result)

    def _attend(self, count: Value, first_slot: Value, last_slot: Value, *, to_sinks: bool) -> None:
        code, tile = self.code, self.variant.tile
        with code.loop(last_slot + 1, start=first_slot // BLOCK * BLOCK, step=BLOCK) as start:
            place = _place(self.buffers, self.variant, start)
            keys, values = self.keys.at(place), self.values.at(place)
            last = (last_slot - start).minimum(BLOCK - 1)
            following = (last_slot < start + BLOCK).select(
                self.buffers.length, place + BLOCK
            )  # Or the next head's first.
            self._transpose_keys(keys, values, last)
            with code.loop(count, step=tile) as first:
                seen = functools.reduce(operator.or_, (self._visible(first + q, start, to_sinks) for q in range(tile)))
                with code.when(seen.equals(0) ^ 1):
                    self._score(self.sink_queries if to_sinks else self.queries, first, last)
                    with code.loop(tile) as query:
                        self._soften(first + query, query, self._visible(first + query, start, to_sinks))
                    self._mix(first, values, seen, self.keys.at(following))

    def _gather_queries(self) -> tuple[Value, Value, Value]:
        """Rotate the real queries into a table, and give their count and their first and last slots."""
        code, buffers, variant, size = self.code, self.buffers, self.variant, self.variant.size
        count, first_slot, last_slot = (Variable(code.value(start)) for start in (0, 2**31, -1))

        tables = {self.sink_queries: buffers.sink_turn, self.queries: buffers.turn}

        def begin(row: Value, slot: Value) -> None:
            self.slots[row].store(slot)
            self.mixed[row].store(code.value(0, vector(F32, size)))
            self.peaks[row].store(code.value(_LOWEST, F32))
            self.totals[row].store(code.value(0, F32))

        group, first = buffers.heads // buffers.kv_heads, self.run * variant.queries_per_task
        with code.loop((first + variant.queries_per_task).minimum(buffers.tokens * group), start=first) as index:
            token = self.cached_head // buffers.kv_heads * buffers.tokens + index // group
            offset = 4 * size * (token * buffers.heads + self.cached_head % buffers.kv_heads * group + index % group)
            slot, inside = _slot(buffers, variant, token)
            with code.either(inside) as (is_real, is_padding):
                with is_real:
                    query = _normed(buffers.q + offset, size, buffers.q_norm, variant.q_epsilon)
                    for table, turn in tables.items():
                        table[count.value].store(rotated(query, turn, variant.pairs, token) * buffers.scale)
                    begin(count.value, slot)
                    self.offsets[count.value].store(offset)
                    count.value += 1
                    first_slot.value, last_slot.value = first_slot.value.minimum(slot), last_slot.value.maximum(slot)
                with is_padding:
                    (buffers.mixed + offset).clear(4 * size)
        with code.loop(ceil_div(count.value, variant.tile) * variant.tile, start=count.value) as spare:
            for table in tables:
                table[spare].store(code.value(0, vector(F32, size)))
            begin(spare, code.value(-1))
        return count.value, first_slot.value, last_slot.value

    def _visible(self, row: Value, start: Value, to_sinks: bool) -> Value:
        """One bit for each of the block's keys, set if this query sees it."""
        end, window, sinks = self.slots[row].load(I64) + 1 - start, self.variant.window, self.variant.sinks - start
        if to_sinks:
            return _low_bits(end.minimum(sinks))
        return _low_bits(end) if window is None else _low_bits(end) & (_low_bits(sinks.maximum(end - window)) ^ -1)

    def _transpose_keys(self, keys: StoredHeads, values: StoredHeads, last: Value) -> None:
        """One key in each lane, so that scores need no sum across lanes. The last key stands in for any past it."""
        code, lanes = self.code, self.isa.lanes
        with code.loop(last + 1, step=lanes) as first, code.loop(self.variant.size, step=lanes) as dimension:
            values.at(first).prefetch(dimension * lanes, lanes * lanes)
            rows = [keys.at((first + lane).minimum(last)).load(dimension, lanes) for lane in range(lanes)]
            for offset, row in enumerate(maths.transposed(rows)):
                (self.transposed[dimension + offset] + 4 * first).store(row)

    def _score(self, queries: _Table, first: Value, last: Value) -> None:
        code, variant, width, lanes = self.code, self.variant, self.width, self.isa.lanes
        with code.loop(last + 1, step=width) as key:
            scores = [
                [Variable(code.value(0, vector(F32, lanes))) for _ in range(0, width, lanes)]
                for _ in range(variant.tile)
            ]
            with code.loop(variant.size) as dimension:
                column = self.transposed[dimension] + 4 * key
                factors = [queries[first + query] + 4 * dimension for query in range(variant.tile)]
                loads = [functools.partial((column + 4 * lane).load, F32, lanes) for lane in range(0, width, lanes)]
                self._add_products(scores, factors, loads)
            for query, parts in enumerate(scores):
                for index, part in enumerate(parts):
                    (self.weights[query] + 4 * (key + index * lanes)).store(part.value)

    def _add_products(
        self, sums: list[list[Variable]], factors: list[Value], loads: Sequence[Callable[[], Value]]
    ) -> None:
        """Each query's number at its address, times some vectors. The fewer of the two are held in registers."""
        lanes, count = self.isa.lanes, len(sums[0])
        numbers = functools.cache(lambda query: factors[query].load(F32).splat(lanes))
        vectors = functools.cache(lambda index: loads[index]())
        pairs = list(itertools.product(range(len(sums)), range(count)))
        for query, index in sorted(pairs, key=lambda pair: pair[1]) if len(sums) < count else pairs:
            total = vectors(index).fma(numbers(query), sums[query][index].value)
            sums[query][index].value = self.isa.pin(total) if self.isa.has_few_registers else total

    def _soften(self, row: Value, query: Value, seen: Value) -> None:
        """Turn a query's scores into weights, and note by how much its earlier ones have shrunk."""
        scores, cap = self.weights[query].load(F32, BLOCK), self.variant.cap
        if cap is not None:
            scores = cap * maths.tanh(scores * (1 / cap))
        scores = self.isa.lanes_set(seen).select(scores, -float("inf"))
        before = self.peaks[row].load(F32)
        peak = before.maximum(scores.fold(Value.maximum))
        weights, decay = maths.exp(scores - peak), maths.exp(before - peak)
        self.peaks[row].store(peak)
        self.totals[row].store(self.totals[row].load(F32).fma(decay, weights.sum()))
        self.weights[query].store(weights)
        self.decays[query].store(decay)

    def _mix(self, first: Value, values: StoredHeads, seen: Value, next_keys: StoredHeads) -> None:
        """Skips the keys that no query sees, whose values may be NaN."""
        size, lanes, queries = self.variant.size, self.isa.lanes, range(self.variant.tile)
        for dimension in range(0, size, self.width):
            parts = range(dimension, min(dimension + self.width, size), lanes)
            places = [[self.mixed[first + query] + 4 * part for part in parts] for query in queries]
            decays = [self.decays[query].load(F32) for query in queries]
            sums = [[Variable(place.load(F32, lanes) * decays[query]) for place in places[query]] for query in queries]
            with _set_bits(seen, may_have_gaps=self.variant.window is not None) as key:
                next_keys.at(key).prefetch(dimension, len(parts) * lanes)
                loads = [functools.partial(values.at(key).load, part, lanes) for part in parts]
                self._add_products(sums, [self.weights[query] + 4 * key for query in queries], loads)
            for place, total in zip(itertools.chain(*places), itertools.chain(*sums), strict=True):
                place.store(total.value)
