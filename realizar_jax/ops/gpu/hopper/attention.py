"""A whole `Attend` for one token a row in one launch. It reads only the filled part of a float16 cache.

A cluster of blocks serves one query head. Within a block, a team of threads takes one key at a time, eight values a
thread, and keeps a running softmax. The teams' sums are merged in each block, and the blocks' in the first.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from realizar_jax.ops import storage
from realizar_jax.ops.attention import Attend
from realizar_jax.ops.gpu.hopper import thread
from realizar_jax.ops.gpu.hopper.thread import Grid, Register, Thread
from realizar_jax.ops.gpu.hopper.warp import (
    LARGEST_CLUSTER,
    LOG2_E,
    MULTIPROCESSORS,
    dot,
    load_floats,
    sigmoid,
    sum_across,
    total,
    unpack_halves,
)
from realizar_jax.ops.operation import Arrays

_THREADS = 256
_SHARE = 8  # A thread's values of each head, which are 16 bytes of the cache.
_KEYS_AT_ONCE = 4
_NO_SCORE = -1e30


class _Softmax(NamedTuple):
    """The sums of `2 ** (score - peak)`, and of those times the values."""

    peak: Any
    weight: Any
    mixed: list[Any]


def serves(head_size: int, pairs: int) -> bool:
    return head_size % _SHARE == pairs % _SHARE == 0 and head_size <= _SHARE * thread.WARP


def _team_size(head_size: int) -> int:
    """A power of two. Threads past the end of the head hold zeros."""
    return 1 << (head_size // _SHARE - 1).bit_length()


def attend(call: Attend) -> Arrays:
    batch, _, heads, size = call.q.shape
    teams, cluster = _THREADS // _team_size(size), 1
    while (
        cluster < LARGEST_CLUSTER
        and 2 * cluster * batch * heads <= MULTIPROCESSORS
        and cluster * teams * _KEYS_AT_ONCE < call.keys.shape[2]
    ):
        cluster *= 2
    grid = Grid(batch * heads * cluster, _THREADS, (teams + cluster) * _record_bytes(size), cluster)
    names = ("q", "k", "v", "slots", "cos", "sin", "sink_cos", "sink_sin", "q_norm", "k_norm")
    inputs = {name: getattr(call, name) for name in names}

    def kernel(t: Thread, inputs: dict[str, Any], output: Register, cache: tuple[Register, Register]) -> None:
        _Head(t, call, cluster, inputs, cache).run(output)

    output = jax.ShapeDtypeStruct(call.q.shape, jnp.float32)
    mixed, (keys, values) = thread.launch("attend", kernel, grid, inputs, output, (call.keys, call.values))
    return mixed, keys, values


def _record_bytes(size: int) -> int:
    """A softmax in shared memory is its mixed values, then its peak and weight."""
    return 4 * size + 16


class _Head:
    def __init__(self, t: Thread, call: Attend, cluster: int, inputs: dict[str, Any], cache: Any) -> None:
        self.t, self.call, self.cluster, self.inputs = t, call, cluster, inputs
        _, _, heads, self.size = call.q.shape
        _, kv_heads, self.length, _ = call.keys.shape
        self.team_size = _team_size(self.size)
        self.teams = _THREADS // self.team_size
        self.team, self.column = t.index // self.team_size, t.index % self.team_size * _SHARE
        self.in_head = self.column < self.size
        self.head, self.rank = t.block // cluster, t.block % cluster
        self.row, self.kv_head = self.head // heads, self.head // (heads // kv_heads)
        self.writes_cache = self.head % (heads // kv_heads) < 1
        self.cache = [array + t.multiply_wide(self.kv_head, 2 * self.length * self.size) for array in cache]

    def run(self, output: Register) -> None:
        t, call, span = self.t, self.call, self.teams * _KEYS_AT_ONCE
        self._prefetch(span)
        t.await_inputs()
        (slot,) = t.load(self.inputs["slots"] + self.row * 4, 4)
        inside = slot < (2**31 if call.ring else self.length)  # A negative slot is a huge one here.
        normed_q = self._normed("q", self.head, call.scale * (1 / call.cap if call.cap else LOG2_E))
        q = self._rotated(normed_q, "cos", "sin")
        k = self._rotated(self._normed("k", self.kv_head), "cos", "sin")
        v = self._load(self.inputs["v"] + self.kv_head * (4 * self.size), self.column)
        new = [[t.pack_float16(x[index + 1], x[index]) for index in range(0, _SHARE, 2)] for x in (k, v)]
        leads = self.rank + self.team < 1
        with t.when(inside & leads & self.writes_cache & self.in_head):
            for address, words in zip(self._addresses(slot), new, strict=True):
                t.store(address, words)

        def absorb_cached(q: list[Register], start: Any, stop: Register, state: _Softmax) -> _Softmax:
            def absorb(first: Register, state: _Softmax) -> _Softmax:
                slots = [first + self.team + index * self.teams for index in range(_KEYS_AT_ONCE)]
                return self._absorb(q, state, [(other < stop, *self._cached(other, other < stop)) for other in slots])

            return t.loop(t.minimum(self.rank * span + start, stop), stop, self.cluster * span, absorb, state)

        own_q, end = q, t.select(inside, slot, 0)
        if call.sinks:
            sink_q = self._rotated(normed_q, "sink_cos", "sink_sin")
            own_q = [t.select(slot < call.sinks, *both) for both in zip(sink_q, q, strict=True)]
        # The new token comes from registers, so no block reads what another writes.
        state = self._absorb(own_q, _Softmax(_NO_SCORE, 0.0, [0.0] * _SHARE), [(leads, *new)])
        if call.sinks:
            state = absorb_cached(sink_q, 0, t.minimum(end, call.sinks), state)
        oldest: Any = 0
        if call.window is not None:
            oldest = t.select(end >= call.window + call.sinks, end - (call.window - 1), call.sinks)
        self._finish(absorb_cached(q, oldest, end, state), inside, output)

    def _prefetch(self, span: int) -> None:
        """The keys and values of this block's first pass, whether or not they are filled."""
        t, first = self.t, self.rank * span
        with t.when((t.index < 1) & (first < self.length) & self.writes_cache):
            for array in self.cache:
                end = t.minimum(first + span, self.length)
                t.prefetch(array + first * (2 * self.size), (end - first) * (2 * self.size))

    def _load(self, start: Register, column: Register) -> list[Register]:
        return load_floats(self.t, start + column * 4, _SHARE, self.in_head)

    def _normed(self, name: str, head: Register, scale: float = 1.0) -> list[list[Register]]:
        """This thread's values of a head and, if any are rotated, those that they turn with."""
        t, columns = self.t, [self.column]
        if self.call.cos is not None:
            pairs = self.call.cos.shape[-1]
            columns.append((self.column + pairs) % (2 * pairs))
        values = [self._load(self.inputs[name] + head * (4 * self.size), column) for column in columns]
        if (norm := self.inputs[f"{name}_norm"]) is None:
            return [[value * scale for value in share] for share in values]
        scales = [self._load(norm, column) for column in columns]
        squares = sum_across(t, dot(t, values[0], values[0]), self.team_size)
        inverse = t.rsqrt(t.fma(squares, 1 / self.size, float(self.call.epsilon))) * scale
        return [[x * inverse * y for x, y in zip(*both, strict=True)] for both in zip(values, scales, strict=True)]

    def _rotated(self, normed: list[list[Register]], *tables: str) -> list[Register]:
        if self.call.cos is None:
            return normed[0]
        t, pairs = self.t, self.call.cos.shape[-1]
        cos, sin = (self._load(self.inputs[name] + self.row * (4 * pairs), self.column % pairs) for name in tables)
        sin = [t.select(self.column < pairs, x * -1.0, x) for x in sin]
        return [
            t.select(self.column < 2 * pairs, t.fma(value, c, partner * s), value)
            for value, partner, c, s in zip(*normed, cos, sin, strict=True)
        ]

    def _addresses(self, slot: Register) -> list[Register]:
        """Of this thread's share of a key and a value."""
        if self.call.ring:
            fixed = storage.whole_blocks(self.call.sinks)
            slot = self.t.select(slot < fixed, slot, (slot - fixed) % (self.length - fixed) + fixed)
        return [array + (slot * self.size + self.column) * 2 for array in self.cache]

    def _cached(self, slot: Register, where: Register) -> list[list[Register]]:
        return [self.t.load(address, 16, where=where & self.in_head) for address in self._addresses(slot)]

    def _capped(self, score: Register) -> Register:
        if (cap := self.call.cap) is None:
            return score
        return self.t.fma(sigmoid(self.t, score * 2.0), 2.0, -1.0) * (cap * LOG2_E)

    def _absorb(self, q: list[Register], state: _Softmax, tokens: list[Any]) -> _Softmax:
        """Each token is whether it counts, its key's words and its value's."""
        t = self.t
        floats = functools.partial(unpack_halves, t)
        scores = [
            t.select(counts, self._capped(sum_across(t, dot(t, q, floats(key)), self.team_size)), -float("inf"))
            for counts, key, _ in tokens
        ]
        peak = functools.reduce(t.maximum, scores, state.peak)
        weights = [t.exp2(t.fma(peak, -1.0, score)) for score in (state.peak, *scores)]
        columns = zip(state.mixed, *(floats(value) for _, _, value in tokens), strict=True)
        weight = t.fma(weights[0], state.weight, total(weights[1:]))
        return _Softmax(peak, weight, [dot(t, weights, list(column)) for column in columns])

    def _finish(self, state: _Softmax, inside: Register, output: Register) -> None:
        t, size, record_bytes = self.t, self.size, _record_bytes(self.size)
        record = t.shared + self.team * record_bytes
        with t.when(self.in_head):
            t.store(record + self.column * 4, state.mixed[:4])
            t.store(record + self.column * 4 + 16, state.mixed[4:])
        t.store(record + 4 * size, [state.peak, state.weight])
        t.sync_block()
        records, count = t.shared, self.teams
        if self.cluster > 1:
            records, count = t.shared + self.teams * record_bytes, self.cluster
            with t.when(t.index < size):
                peak, weight, (mixed,) = self._merge(t.shared, self.teams)
                record = records + self.rank * record_bytes
                t.store_in_leader(record + t.index * 4, mixed)
                with t.when(t.index < 2):
                    t.store_in_leader(record + 4 * size + t.index * 4, t.select(t.index < 1, peak, weight))
            t.sync_cluster()
        with t.when((t.index < size) & (self.rank < 1)):
            _, weight, (mixed,) = self._merge(records, count)
            t.store(output + (self.head * size + t.index) * 4, [t.select(inside, t.divide(mixed, weight), 0.0)])

    def _merge(self, records: Register, count: int) -> _Softmax:
        """Each thread merges one column of the softmaxes in shared memory."""
        t = self.t
        starts = [records + index * _record_bytes(self.size) for index in range(count)]
        peaks, weights = zip(*(load_floats(t, start + 4 * self.size, 2) for start in starts), strict=True)
        mixed = [load_floats(t, start + t.index * 4, 1)[0] for start in starts]
        peak = functools.reduce(t.maximum, peaks)
        shares = [t.exp2(other - peak) for other in peaks]
        return _Softmax(peak, dot(t, shares, list(weights)), [dot(t, shares, mixed)])
