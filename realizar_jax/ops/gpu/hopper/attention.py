"""A whole `Attend` for one token a row in one launch. It reads only the filled part of a float16 cache.

A cluster of blocks serves one query head. Within a block, a team of threads takes one key at a time, eight values a
thread, and keeps a running softmax. The teams' sums are merged in each block, and the blocks' in the first.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from realizar_jax.ops.attention import Attend
from realizar_jax.ops.gpu.hopper import thread
from realizar_jax.ops.gpu.hopper.thread import Grid, Register, Thread
from realizar_jax.ops.gpu.hopper.warp import LOG2_E, MULTIPROCESSORS, dot, load_floats, sum_across, total
from realizar_jax.ops.operation import Arrays

HEAD_SIZES = (32, 64, 128, 256)
_THREADS = 256
_SHARE = 8  # A thread's values of each head, which are 16 bytes of the cache.
_KEYS_AT_ONCE = 4
_LARGEST_CLUSTER = 8
_NO_SCORE = -1e30


class _Softmax(NamedTuple):
    """The sums of `2 ** (score - peak)`, and of those times the values."""

    peak: Any
    weight: Any
    mixed: list[Any]


def attend(call: Attend) -> Arrays:
    batch, _, heads, size = call.q.shape
    keys_in_pass = _KEYS_AT_ONCE * _THREADS * _SHARE // size
    cluster = 1
    while (
        cluster < _LARGEST_CLUSTER
        and 2 * cluster * batch * heads <= MULTIPROCESSORS
        and cluster * keys_in_pass < call.keys.shape[2]
    ):
        cluster *= 2
    records = _THREADS * _SHARE // size + cluster
    grid = Grid(batch * heads * cluster, _THREADS, records * _record_bytes(size), cluster)
    inputs = {name: getattr(call, name) for name in ("q", "k", "v", "slots", "cos", "sin", "q_norm", "k_norm")}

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
        self.team_size = self.size // _SHARE
        self.teams = _THREADS // self.team_size
        self.team, self.column = t.index // self.team_size, t.index % self.team_size * _SHARE
        self.head, self.rank = t.block // cluster, t.block % cluster
        self.row, self.kv_head = self.head // heads, self.head // (heads // kv_heads)
        self.writes_cache = self.head % (heads // kv_heads) < 1
        self.cache = [array + t.multiply_wide(self.kv_head, 2 * self.length * self.size) for array in cache]

    def run(self, output: Register) -> None:
        t, span = self.t, self.teams * _KEYS_AT_ONCE
        self._prefetch(span)
        t.await_inputs()
        (slot,) = t.load(self.inputs["slots"] + self.row * 4, 4)
        inside = slot < self.length  # A negative slot is a huge one here.
        q = [value * (LOG2_E * self.size**-0.5) for value in self._rotated("q", self.head)]
        k = self._rotated("k", self.kv_head)
        v = load_floats(t, self.inputs["v"] + (self.kv_head * self.size + self.column) * 4, _SHARE)
        new = [[t.pack_float16(x[index + 1], x[index]) for index in range(0, _SHARE, 2)] for x in (k, v)]
        leads = self.rank + self.team < 1
        with t.when(inside & leads & self.writes_cache):
            for array, words in zip(self.cache, new, strict=True):
                t.store(array + (slot * self.size + self.column) * 2, words)

        def absorb_cached(first: Register, state: _Softmax) -> _Softmax:
            slots = [first + self.team + index * self.teams for index in range(_KEYS_AT_ONCE)]
            return self._absorb(q, state, [(other < slot, *self._cached(other, other < slot)) for other in slots])

        # The new token comes from registers, so no block reads what another writes.
        state = self._absorb(q, _Softmax(_NO_SCORE, 0.0, [0.0] * _SHARE), [(leads, *new)])
        state = t.loop(self.rank * span, t.select(inside, slot, 0), self.cluster * span, absorb_cached, state)
        self._finish(state, inside, output)

    def _prefetch(self, span: int) -> None:
        """The keys and values of this block's first pass, whether or not they are filled."""
        t, first = self.t, self.rank * span
        with t.when((t.index < 1) & (first < self.length) & self.writes_cache):
            for array in self.cache:
                end = t.minimum(first + span, self.length)
                t.prefetch(array + first * (2 * self.size), (end - first) * (2 * self.size))

    def _rotated(self, name: str, head: Register) -> list[Register]:
        t, half = self.t, self.size // 2
        values = load_floats(t, self.inputs[name] + (head * self.size + self.column) * 4, _SHARE)
        angle = (self.row * half + self.column % half) * 4
        cos, sin = (load_floats(t, self.inputs[table] + angle, _SHARE) for table in ("cos", "sin"))
        if (norm := self.inputs[f"{name}_norm"]) is not None:
            scales = load_floats(t, norm + self.column * 4, _SHARE)
            squares = sum_across(t, dot(t, values, values), self.team_size)
            inverse = t.rsqrt(t.fma(squares, 1 / self.size, float(self.call.epsilon)))
            values = [value * inverse * scale for value, scale in zip(values, scales, strict=True)]
        partners = [t.exchange(value, self.team_size // 2) for value in values]
        turned = [t.select(self.column < half, partner * -1.0, partner) for partner in partners]
        return [t.fma(value, c, partner * s) for value, partner, c, s in zip(values, turned, cos, sin, strict=True)]

    def _cached(self, slot: Register, where: Register) -> list[list[Register]]:
        return [self.t.load(array + (slot * self.size + self.column) * 2, 16, where=where) for array in self.cache]

    def _absorb(self, q: list[Register], state: _Softmax, tokens: list[Any]) -> _Softmax:
        """Each token is whether it counts, its key's words and its value's."""
        t = self.t

        def floats(words: list[Register]) -> list[Register]:
            return [t.unpack_float16(word, half) for word in words for half in (0, 1)]

        scores = [
            t.select(counts, sum_across(t, dot(t, q, floats(key)), self.team_size), -float("inf"))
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
