"""One thread's share of attention: some queries, and the keys of one head of the cache."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.attention_call import Buffers, Variant, normed, place_of, rotated, slot_of
from realizar_jax.ops.cpu.emit import F32, I1, I32, I64, Code, Value, Variable, ceil_div, joined, vector
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.softmaxes import LOWEST, Softmaxes
from realizar_jax.ops.cpu.stored_heads import StoredHeads
from realizar_jax.ops.cpu.turned_keys import Meanwhile, TurnedKeys
from realizar_jax.ops.storage import BLOCK

LARGEST_TILE = 6
"""Queries at a time."""
SEGMENT = 4 * BLOCK


def _low_bits(count: Value) -> Value:
    return (count < BLOCK).select((count.code.value(1) << count.maximum(0)) - 1, -1)


def _last_bit(bits: Value) -> Value:
    return BLOCK - 1 - bits.intrinsic("ctlz", bits.code.value(1, I1))


@contextmanager
def _set_bits(bits: Value, *, may_have_gaps: bool) -> Iterator[Value]:
    """A loop over their positions."""
    code = bits.code
    with (
        code.loop(_last_bit(bits) + 1, start=bits.intrinsic("cttz", code.value(1, I1))) as position,
        code.when((bits >> position & 1) > 0) if may_have_gaps else nullcontext(),
    ):
        yield position


class _Table:
    """Rows of equal size on the stack."""

    def __init__(self, code: Code, rows: int, row_bytes: int) -> None:
        self._address, self._row_bytes = code.stack(rows * row_bytes), row_bytes

    def __getitem__(self, row: Value | int) -> Value:
        return self._address + row * self._row_bytes


class Task:
    """A run of queries that share one head of the cache. Later runs see more keys, and come last."""

    def __init__(self, buffers: Buffers, variant: Variant, isa: InstructionSet, index: Value) -> None:
        self.buffers, self.variant, self.isa, self.code = buffers, variant, isa, index.code
        # Fewer queries leave registers for more keys or dimensions, and need them to keep the multipliers busy.
        self.width = min(BLOCK, isa.lanes * isa.attention_vectors * (2 if 2 * variant.tile <= LARGEST_TILE else 1))
        cached_heads = buffers.batch * buffers.kv_heads
        self.run, self.cached_head = index // cached_heads, index % cached_heads
        self.keys, self.values = (
            heads.at(self.cached_head * buffers.length) for heads in (buffers.keys, buffers.values)
        )

        for_each_query = functools.partial(_Table, self.code, variant.queries_per_task)
        self.queries = for_each_query(4 * variant.size)
        self.sink_queries = self.queries if buffers.sink_turn is None else for_each_query(4 * variant.size)
        self.slots, self.results = for_each_query(8), for_each_query(8)
        self.peaks, self.totals = for_each_query(4), for_each_query(4)
        self.weights, self.decays = _Table(self.code, variant.tile, 4 * BLOCK), _Table(self.code, 8, 4)
        self.turned = TurnedKeys(self.code, isa, variant.size, variant.dtype, reused=not variant.one_token)
        self.count, self.first_slot, self.last_slot = self._gather_queries()

    def attend(self, part: Value) -> None:
        """One segment, left for `merge_parts`, or all of them if there is a single part."""
        code, variant, whole = self.code, self.variant, self.buffers.parts.equals(1)
        own = code.stack(variant.queries_per_task * Softmaxes.row_bytes(variant.size))
        softmaxes = Softmaxes(whole.select(own, self._shared(part).address), variant.size, self.isa.lanes)
        with code.when(whole):
            self._begin_results()
        if variant.sinks:
            self._attend(softmaxes, code.value(0), self.last_slot.minimum(variant.sinks - 1), to_sinks=True)
            self._merge(softmaxes)
        window = variant.window
        oldest = code.value(0) if window is None else (self.first_slot + 1 - window).maximum(variant.sinks)
        first = (oldest // SEGMENT + part) * SEGMENT
        with code.loop(whole.select(self.last_slot, first) + 1, start=first, step=SEGMENT) as start:
            last = self.last_slot.minimum(start + (SEGMENT - 1))
            self._attend(softmaxes, start.maximum(oldest), last, to_sinks=False)
            with code.when(whole):
                self._merge(softmaxes)
        with code.when(whole):
            self._finish_results()

    def merge_parts(self) -> None:
        self._begin_results()
        with self.code.loop(self.buffers.parts) as part:
            self._merge(self._shared(part))
        self._finish_results()

    def _shared(self, part: Value) -> Softmaxes:
        buffers, size = self.buffers, self.variant.size
        rows = self._in_tiles(buffers.tokens * buffers.heads // buffers.kv_heads)
        first_row = (self.cached_head * buffers.parts + part) * rows
        return Softmaxes(buffers.shared + first_row * Softmaxes.row_bytes(size), size, self.isa.lanes)

    def _in_tiles(self, queries: Value) -> Value:
        return ceil_div(queries, self.variant.tile) * self.variant.tile

    def _result(self, row: Value) -> Value:
        return self.buffers.mixed + self.results[row].load(I64)

    def _begin_results(self) -> None:
        code = self.code
        with code.loop(self.count) as row:
            self._result(row).store(code.value(0, vector(F32, self.variant.size)))
            self.peaks[row].store(code.value(LOWEST, F32))
            self.totals[row].store(code.value(0, F32))

    def _merge(self, segment: Softmaxes) -> None:
        """A segment of which a query sees nothing changes no bit of its result."""
        size = self.variant.size
        with self.code.loop(self.count) as row:
            peaks = self.peaks[row].load(F32), segment.peak(row).load(F32)
            peak = Value.maximum(*peaks)
            old, new = maths.exp_of_negative(joined(peaks) - peak).scalars()
            total = segment.totals(row).load(F32, self.isa.lanes).sum()
            self.peaks[row].store(peak)
            self.totals[row].store(total.fma(new, self.totals[row].load(F32) * old))
            self._result(row).store(
                segment.mixed(row).load(F32, size).fma(new, self._result(row).load(F32, size) * old)
            )

    def _finish_results(self) -> None:
        with self.code.loop(self.count) as row:
            result = self._result(row)
            result.store(result.load(F32, self.variant.size) * (1 / self.totals[row].load(F32)))

    def _attend(self, softmaxes: Softmaxes, first_slot: Value, last_slot: Value, *, to_sinks: bool) -> None:
        code, tile = self.code, self.variant.tile
        softmaxes.clear(self._in_tiles(self.count))
        with code.loop(last_slot + 1, start=first_slot // BLOCK * BLOCK, step=BLOCK) as start:
            place = place_of(self.buffers, self.variant, start)
            keys, values = self.keys.at(place), self.values.at(place)
            last = (last_slot - start).minimum(BLOCK - 1)
            # The next block, or else the next head's first.
            following = (self.last_slot < start + BLOCK).select(self.buffers.length, place + BLOCK)
            turning, scoring, mixing = (functools.partial(self._prefetch, following, stage) for stage in range(3))
            self.turned.fill(keys, last, turning)
            with code.loop(self.count, step=tile) as first:
                ranges = [self._visible(first + query, start, to_sinks) for query in range(tile)]
                seen = functools.reduce(
                    operator.or_, (_low_bits(end) & (_low_bits(begin) ^ -1) for begin, end in ranges)
                )
                with code.when(seen.equals(0) ^ 1):
                    self._score(self.sink_queries if to_sinks else self.queries, first, _last_bit(seen), scoring)
                    self._soften(softmaxes, first, start, to_sinks)
                    self._mix(softmaxes, first, values, seen, mixing)

    def _prefetch(self, place: Value, stage: int, turn: Value, turns: int) -> None:
        """Ask for the next block a little at a time: for one token, during all three stages of this one."""
        stages = 3 if self.variant.one_token else 1
        share = ceil_div(BLOCK * self.keys.head_bytes, stages)
        for heads in (self.keys, self.values) if stage < stages else ():
            heads.at(place).prefetch(stage * share + turn * share // turns, ceil_div(share, turns))

    def _gather_queries(self) -> tuple[Value, Value, Value]:
        """Rotate the real queries into a table, and give their count and their first and last slots."""
        code, buffers, variant, size = self.code, self.buffers, self.variant, self.variant.size
        count, first_slot, last_slot = (Variable(code.value(start)) for start in (0, 2**31, -1))
        tables = {self.sink_queries: buffers.sink_turn, self.queries: buffers.turn}

        group, first = buffers.heads // buffers.kv_heads, self.run * variant.queries_per_task
        with code.loop((first + variant.queries_per_task).minimum(buffers.tokens * group), start=first) as index:
            token = self.cached_head // buffers.kv_heads * buffers.tokens + index // group
            offset = 4 * size * (token * buffers.heads + self.cached_head % buffers.kv_heads * group + index % group)
            slot, inside = slot_of(buffers, variant, token)
            with code.either(inside) as (is_real, is_padding):
                with is_real:
                    query = normed(buffers.q + offset, size, buffers.q_norm, variant.q_epsilon)
                    for table, turn in tables.items():
                        table[count.value].store(rotated(query, turn, variant.pairs, token) * buffers.scale)
                    self.slots[count.value].store(slot)
                    self.results[count.value].store(offset)
                    count.value += 1
                    first_slot.value, last_slot.value = first_slot.value.minimum(slot), last_slot.value.maximum(slot)
                with is_padding:
                    (buffers.mixed + offset).clear(4 * size)
        with code.loop(self._in_tiles(count.value), start=count.value) as spare:
            for table in tables:
                table[spare].store(code.value(0, vector(F32, size)))
            self.slots[spare].store(code.value(-1))
        return count.value, first_slot.value, last_slot.value

    def _visible(self, row: Value, start: Value, to_sinks: bool) -> tuple[Value, Value]:
        """Where the keys that this query sees begin and end, counted from the block's first."""
        end, window, sinks = self.slots[row].load(I64) + 1 - start, self.variant.window, self.variant.sinks - start
        if to_sinks or window is None:
            return self.code.value(0), end.minimum(sinks) if to_sinks else end
        return sinks.maximum(end - window), end

    def _score(self, queries: _Table, first: Value, last: Value, meanwhile: Meanwhile) -> None:
        code, variant, width, lanes = self.code, self.variant, self.width, self.isa.lanes
        with code.loop(last + 1, step=width) as key:
            scores = [
                [Variable(code.value(0, vector(F32, lanes))) for _ in range(0, width, lanes)]
                for _ in range(variant.tile)
            ]
            with code.loop(variant.size) as dimension:
                meanwhile(key // width * variant.size + dimension, BLOCK // width * variant.size)
                factors = [queries[first + query] + 4 * dimension for query in range(variant.tile)]
                loads = [functools.partial(self.turned.load, dimension, key + lane) for lane in range(0, width, lanes)]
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

    def _soften(self, softmaxes: Softmaxes, first: Value, start: Value, to_sinks: bool) -> None:
        """Turn a tile's scores into weights, and note by how much each query's earlier ones have shrunk."""
        code, cap, lanes = self.code, self.variant.cap, self.isa.lanes
        with code.loop(self.variant.tile) as query:
            scores, peak = self.weights[query], softmaxes.peak(first + query)
            if cap is not None:
                scores.store(cap * maths.tanh(scores.load(F32, BLOCK) * (1 / cap)))
            begin, end = self._visible(first + query, start, to_sinks)
            with code.when((begin > 0) | (end < BLOCK)):
                keys = code.value(list(range(BLOCK)), vector(I32, BLOCK))
                visible = (keys >= begin.maximum(0).minimum(BLOCK).to(I32)) & (
                    keys < end.maximum(0).minimum(BLOCK).to(I32)
                )
                scores.store(visible.select(scores.load(F32, BLOCK), -math.inf))
            before = peak.load(F32)
            peak.store(before.maximum(scores.load(F32, BLOCK).fold(Value.maximum)))
            self.decays[query].store(before - peak.load(F32))
        exponents = [self.decays[min(query, self.variant.tile - 1)].load(F32) for query in range(8)]
        self.decays[0].store(maths.exp_of_negative(joined(exponents)))
        with code.loop(self.variant.tile) as query:
            scores, totals = self.weights[query], softmaxes.totals(first + query)
            weights = maths.exp_of_negative(scores.load(F32, BLOCK) - softmaxes.peak(first + query).load(F32))
            scores.store(weights)
            added = functools.reduce(operator.add, weights.split(BLOCK // lanes))
            totals.store(totals.load(F32, lanes).fma(self.decays[query].load(F32), added))

    def _mix(self, softmaxes: Softmaxes, first: Value, values: StoredHeads, seen: Value, meanwhile: Meanwhile) -> None:
        """Skips the keys that no query sees, whose values may be NaN."""
        size, lanes, queries = self.variant.size, self.isa.lanes, range(self.variant.tile)
        for dimension in range(0, size, self.width):
            parts = range(dimension, min(dimension + self.width, size), lanes)
            places = [[softmaxes.mixed(first + query) + 4 * part for part in parts] for query in queries]
            decays = [self.decays[query].load(F32) for query in queries]
            sums = [[Variable(place.load(F32, lanes) * decays[query]) for place in places[query]] for query in queries]
            with _set_bits(seen, may_have_gaps=self.variant.window is not None) as key:
                meanwhile(dimension // self.width * BLOCK + key, ceil_div(size, self.width) * BLOCK)
                loads = [functools.partial(values.at(key).load, part, lanes) for part in parts]
                self._add_products(sums, [self.weights[query] + 4 * key for query in queries], loads)
            for place, total in zip(itertools.chain(*places), itertools.chain(*sums), strict=True):
                place.store(total.value)
