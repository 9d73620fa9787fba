"""The kernel behind `attend`: store the new keys and values, then attend in blocks with a running softmax.

It reads only the blocks that some token sees, once for all the heads that share them. Blocks start at fixed slots, so
a token's result is the same whether it arrives alone or in a prompt.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.attention import Attend
from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I1, I32, I64, Code, Value, Variable, ceil_div, vector
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.pool import link_pool, parallel
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays

HEAD_SIZES = range(16, 513, 16)
_BLOCK = 64  # Keys at a time, and the bits of an integer.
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

    @property
    def cached_bytes(self) -> int:
        return self.size * jnp.dtype(self.dtype).itemsize

    @property
    def queries_per_task(self) -> int:
        return self.tile * min(32, _QUERY_BYTES // (4 * self.size * self.tile))


class _Buffers(NamedTuple):
    q: Value
    k: Value
    v: Value
    slots: Value
    scale: Value
    cos: Value | None
    sin: Value | None
    q_norm: Value | None
    k_norm: Value | None
    mixed: Value
    keys: Value
    values: Value
    batch: Value
    tokens: Value
    heads: Value
    kv_heads: Value
    length: Value


def attend_blocks(call: Attend, isa: InstructionSet) -> Arrays:
    _, tokens, heads, size = call.q.shape
    queries = tokens * heads // call.k.shape[2]
    tile = ceil_div(queries, ceil_div(queries, _LARGEST_TILE)) if tokens == 1 else _LARGEST_TILE
    epsilons = (None if norm is None else call.epsilon for norm in (call.q_norm, call.k_norm))
    pairs = 0 if call.cos is None else call.cos.shape[-1]
    variant = _Variant(size, call.keys.dtype.name, tile, pairs, call.cap, call.window, *epsilons)
    name = library.register(write_attend, isa, link_pool(isa), variant)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (call.q, call.keys, call.values)]
    # The scale is an argument, since in some models each layer has its own.
    arguments = (call.keys, call.values, call.q, call.k, call.v, call.slots, jnp.float32(call.scale))
    optional = jax.tree.leaves((call.cos, call.sin, call.q_norm, call.k_norm))
    return tuple(jax.ffi.ffi_call(name, types, input_output_aliases={0: 1, 1: 2})(*arguments, *optional))


def write_attend(module: ir.Module, name: str, isa: InstructionSet, pool: str, variant: _Variant) -> None:
    code = Handler(module, name)
    cache, _, q = (code.next_argument() for _ in range(3))
    k, v, slots, scale = (code.next_argument().data for _ in range(4))
    cos, sin = (code.next_argument().data if variant.pairs else None for _ in range(2))
    q_norm, k_norm = (None if e is None else code.next_argument().data for e in (variant.q_epsilon, variant.k_epsilon))
    mixed, keys, values = (code.next_result().data for _ in range(3))
    sizes = (q.size(0), q.size(1), q.size(2), cache.size(1), cache.size(2))
    buffers = _Buffers(q.data, k, v, slots, scale.load(F32), cos, sin, q_norm, k_norm, mixed, keys, values, *sizes)

    with parallel(code, pool, buffers.batch * buffers.tokens, buffers) as (token, inside):
        _store_token(inside, variant, token)
    runs = ceil_div(buffers.tokens * buffers.heads // buffers.kv_heads, variant.queries_per_task)
    with parallel(code, pool, runs * buffers.batch * buffers.kv_heads, buffers) as (task, inside):
        _Task(inside, variant, isa, task).write()
    code.succeed()


def _slot(buffers: _Buffers, token: Value) -> tuple[Value, Value]:
    """A token's slot, and whether that is in the cache."""
    slot = (buffers.slots + 4 * token).load(I32).to(I64)
    return slot, (slot >= 0) & (slot < buffers.length)


def _rotated(
    buffers: _Buffers, variant: _Variant, head: Value, token: Value, norm: Value | None, epsilon: float | None
) -> Value:
    size, pairs = variant.size, variant.pairs
    x = head.load(F32, size)
    if norm is not None and epsilon is not None:
        x = x * maths.inverse_rms(x * x, x.code.value(size), epsilon) * norm.load(F32, size)
    if buffers.cos is None or buffers.sin is None:
        return x
    cos, sin = (
        (table + 4 * pairs * token).load(F32, pairs).splat(max(pairs, 2)).shuffle([i % pairs for i in range(size)])
        for table in (buffers.cos, buffers.sin)
    )
    partners = x.shuffle([size + i + pairs if i < pairs else i - pairs for i in range(size)], -x)
    return (x * cos + partners * sin).shuffle([i if i < 2 * pairs else size + i for i in range(size)], x)


def _store_token(buffers: _Buffers, variant: _Variant, token: Value) -> None:
    code, size = token.code, variant.size
    slot, inside = _slot(buffers, token)
    with code.when(inside), code.loop(buffers.kv_heads) as head:
        source = 4 * size * (token * buffers.kv_heads + head)
        target = variant.cached_bytes * ((token // buffers.tokens * buffers.kv_heads + head) * buffers.length + slot)
        key = _rotated(buffers, variant, buffers.k + source, token, buffers.k_norm, variant.k_epsilon)
        (buffers.keys + target).store(maths.narrow(key, variant.dtype))
        (buffers.values + target).store(maths.narrow((buffers.v + source).load(F32, size), variant.dtype))


def _low_bits(count: Value) -> Value:
    return (count < _BLOCK).select((count.code.value(1) << count.maximum(0)) - 1, -1)


@contextmanager
def _set_bits(bits: Value, *, may_have_gaps: bool) -> Iterator[Value]:
    """A loop over their positions."""
    code = bits.code
    below, above = (bits.intrinsic(zeros, code.value(1, I1)) for zeros in ("cttz", "ctlz"))
    with (
        code.loop(_BLOCK - above, start=below) as position,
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
        cached_heads = buffers.batch * buffers.kv_heads
        self.run, self.cached_head = task // cached_heads, task % cached_heads
        offset = self.cached_head * buffers.length * variant.cached_bytes
        self.keys, self.values = buffers.keys + offset, buffers.values + offset

        for_each_query = functools.partial(_Table, self.code, variant.queries_per_task)
        self.queries, self.mixed = for_each_query(4 * variant.size), for_each_query(4 * variant.size)
        self.slots, self.offsets = for_each_query(8), for_each_query(8)
        self.peaks, self.totals = for_each_query(4), for_each_query(4)
        self.transposed = _Table(self.code, variant.size, 4 * _BLOCK)
        self.weights, self.decays = _Table(self.code, variant.tile, 4 * _BLOCK), _Table(self.code, variant.tile, 4)

    def write(self) -> None:
        code, size, tile, window = self.code, self.variant.size, self.variant.tile, self.variant.window
        count, first_slot, last_slot = self._gather_queries()
        oldest = 0 if window is None else (first_slot + 1 - window).maximum(0) // _BLOCK * _BLOCK
        with code.loop(last_slot + 1, start=oldest, step=_BLOCK) as start:
            self._transpose_keys(start, last_slot)
            with code.loop(count, step=tile) as first:
                seen = functools.reduce(operator.or_, (self._visible(first + query, start) for query in range(tile)))
                with code.when(seen.equals(0) ^ 1):
                    self._score(first, start)
                    with code.loop(tile) as query:
                        self._soften(first + query, query, start)
                    self._mix(first, start, seen)
        with code.loop(count) as query:
            result = self.mixed[query].load(F32, size) * (1 / self.totals[query].load(F32))
            (self.buffers.mixed + self.offsets[query].load(I64)).store(result)

    def _gather_queries(self) -> tuple[Value, Value, Value]:
        """Rotate the real queries into a table, and give their count and their first and last slots."""
        code, buffers, variant, size = self.code, self.buffers, self.variant, self.variant.size
        count, first_slot, last_slot = Variable(code.value(0)), Variable(buffers.length), Variable(code.value(-1))

        def begin(row: Value, query: Value, slot: Value) -> None:
            self.queries[row].store(query)
            self.slots[row].store(slot)
            self.mixed[row].store(code.value(0, query.type))
            self.peaks[row].store(code.value(_LOWEST, F32))
            self.totals[row].store(code.value(0, F32))

        group, first = buffers.heads // buffers.kv_heads, self.run * variant.queries_per_task
        with code.loop((first + variant.queries_per_task).minimum(buffers.tokens * group), start=first) as index:
            token = self.cached_head // buffers.kv_heads * buffers.tokens + index // group
            offset = 4 * size * (token * buffers.heads + self.cached_head % buffers.kv_heads * group + index % group)
            slot, inside = _slot(buffers, token)
            with code.either(inside) as (is_real, is_padding):
                with is_real:
                    query = _rotated(buffers, variant, buffers.q + offset, token, buffers.q_norm, variant.q_epsilon)
                    begin(count.value, query * buffers.scale, slot)
                    self.offsets[count.value].store(offset)
                    count.value += 1
                    first_slot.value, last_slot.value = first_slot.value.minimum(slot), last_slot.value.maximum(slot)
                with is_padding:
                    (buffers.mixed + offset).clear(4 * size)
        with code.loop(ceil_div(count.value, variant.tile) * variant.tile, start=count.value) as spare:
            begin(spare, code.value(0, vector(F32, size)), code.value(-1))
        return count.value, first_slot.value, last_slot.value

    def _visible(self, row: Value, start: Value) -> Value:
        """One bit for each of the block's keys, set if this query sees it."""
        end, window = self.slots[row].load(I64) + 1 - start, self.variant.window
        return _low_bits(end) if window is None else _low_bits(end) ^ _low_bits(end - window)

    def _cached(self, cache: Value, slot: Value, dimension: Value | int, lanes: int) -> Value:
        variant = self.variant
        address = cache + slot * variant.cached_bytes + dimension * (variant.cached_bytes // variant.size)
        return maths.load_floats(address, variant.dtype, lanes)

    def _transpose_keys(self, start: Value, last_slot: Value) -> None:
        """One key in each lane, so that scores need no sum across lanes. The last key stands in for any past it."""
        code, lanes = self.code, self.isa.lanes
        zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        with code.loop(_BLOCK, step=lanes) as first, code.loop(self.variant.size, step=lanes) as dimension:
            slots = [(start + first + lane).minimum(last_slot) for lane in range(lanes)]
            rows = [self._cached(self.keys, slot, dimension, lanes) for slot in slots]
            for _ in range(lanes.bit_length() - 1):
                pairs = zip(rows[: lanes // 2], rows[lanes // 2 :], strict=True)
                rows = [a.shuffle(half, b) for a, b in pairs for half in (zipped[:lanes], zipped[lanes:])]
            for offset, row in enumerate(rows):
                (self.transposed[dimension + offset] + 4 * first).store(row)

    def _score(self, first: Value, start: Value) -> None:
        code, variant, width = self.code, self.variant, self.isa.lanes * self.isa.attention_vectors
        with code.loop(_BLOCK, step=width) as key:
            scores = [Variable(code.value(0, vector(F32, width))) for _ in range(variant.tile)]
            with code.loop(variant.size) as dimension:
                self._prefetch(start, dimension)
                keys = (self.transposed[dimension] + 4 * key).load(F32, width)
                for query, score in enumerate(scores):
                    score.value = keys.fma((self.queries[first + query] + 4 * dimension).load(F32), score.value)
            for query, score in enumerate(scores):
                (self.weights[query] + 4 * key).store(score.value)

    def _prefetch(self, start: Value, dimension: Value) -> None:
        """While scoring, ask for this block's values and the next block's keys."""
        row_bytes = self.variant.cached_bytes
        share = _BLOCK * row_bytes // self.variant.size
        for line in range(0, share, CACHE_LINE):
            offset = start * row_bytes + dimension * share + line
            (self.values + offset).prefetch(2)
            (self.keys + offset + _BLOCK * row_bytes).prefetch(2)

    def _soften(self, row: Value, query: Value, start: Value) -> None:
        """Turn a query's scores into weights, and note by how much its earlier ones have shrunk."""
        scores, cap = self.weights[query].load(F32, _BLOCK), self.variant.cap
        if cap is not None:
            scores = cap * maths.tanh(scores * (1 / cap))
        visible = Value(self.code, self.code.builder.bitcast(self._visible(row, start).raw, vector(I1, _BLOCK)))
        scores = visible.select(scores, -float("inf"))
        before = self.peaks[row].load(F32)
        peak = before.maximum(scores.fold(Value.maximum))
        weights, decay = maths.exp(scores - peak), maths.exp(before - peak)
        self.peaks[row].store(peak)
        self.totals[row].store(self.totals[row].load(F32).fma(decay, weights.sum()))
        self.weights[query].store(weights)
        self.decays[query].store(decay)

    def _mix(self, first: Value, start: Value, seen: Value) -> None:
        """Skips the keys that no query sees, whose values may be NaN."""
        size, widest = self.variant.size, self.isa.lanes * self.isa.attention_vectors
        for dimension in range(0, size, widest):
            width = min(widest, size - dimension)
            places = [self.mixed[first + query] + 4 * dimension for query in range(self.variant.tile)]
            sums = [Variable(place.load(F32, width) * self.decays[q].load(F32)) for q, place in enumerate(places)]
            with _set_bits(seen, may_have_gaps=self.variant.window is not None) as key:
                values = self._cached(self.values, start + key, dimension, width)
                for query, total in enumerate(sums):
                    total.value = values.fma((self.weights[query] + 4 * key).load(F32), total.value)
            for place, total in zip(places, sums, strict=True):
                place.store(total.value)
