"""A whole `Recur` for one token a row in one launch.

A block serves one value head, and a cluster the heads that share a query and a key. Within a block, a team of threads
holds some rows of the state, four columns a thread.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.ops.delta import LENGTH_EPSILON, Recur
from realizar_jax.ops.gpu.hopper import thread
from realizar_jax.ops.gpu.hopper.thread import Grid, Register, Thread
from realizar_jax.ops.gpu.hopper.warp import LARGEST_CLUSTER, LOG2_E, dot, load_floats, sigmoid, sum_across, total
from realizar_jax.ops.operation import Arrays

_SIZES = (64, 128)
_SHARE = 4
_ROWS = 8  # Of the state, for each team.
_SMALL = int(np.float32(2**-6).view(np.uint32))


def serves(key_size: int, value_size: int, sharing: int) -> bool:
    return key_size in _SIZES and value_size in _SIZES and sharing <= LARGEST_CLUSTER


def recur(call: Recur) -> Arrays:
    batch, heads, key_size, value_size = call.state.shape
    teams = key_size // _ROWS
    shared_bytes = 4 * (2 * key_size + value_size) + teams * _record_bytes(value_size)
    grid = Grid(batch * heads, teams * value_size // _SHARE, shared_bytes, heads // call.key_heads)
    names = ("qkv", "gate", "alpha", "beta", "conv", "decay", "dt_bias", "norm")
    inputs = {name: getattr(call, name) for name in names} | {"real": call.real.astype(jnp.int32)}

    def kernel(t: Thread, inputs: dict[str, Register], output: Register, cache: tuple[Register, Register]) -> None:
        _Head(t, call, grid, inputs, *cache).run(output)

    output = jax.ShapeDtypeStruct(call.gate.shape, jnp.float32)
    mixed, (recent, state) = thread.launch("recur", kernel, grid, inputs, output, (call.recent, call.state))
    return mixed, recent, state


def _record_bytes(value_size: int) -> int:
    """A team's part of `q @ state` and of `k @ state`, then of `q @ q`, `k @ k` and `q @ k`."""
    return 8 * value_size + 16


def _softplus(t: Thread, x: Register) -> Register:
    small = t.exp2(t.absolute(x) * -LOG2_E)
    series = small * t.fma(small, t.fma(small, 1 / 3, -0.5), 1.0)  # Adding one would lose its digits.
    return t.maximum(x, 0.0) + t.select(t.bits(small) < _SMALL, series, t.log2(small + 1.0) * math.log(2))


class _Head:
    def __init__(
        self, t: Thread, call: Recur, grid: Grid, inputs: dict[str, Register], recent: Register, state: Register
    ) -> None:
        self.t, self.call, self.grid, self.inputs, self.recent = t, call, grid, inputs, recent
        _, heads, self.key_size, self.value_size = call.state.shape
        self.row, self.head, self.team_size = t.block // heads, t.block % heads, self.value_size // _SHARE
        self.team, self.column = t.index // self.team_size, t.index % self.team_size * _SHARE
        first = state + t.multiply_wide(t.block, 4 * self.key_size * self.value_size)
        self.rows = [first + ((self.team * _ROWS + row) * self.value_size + self.column) * 4 for row in range(_ROWS)]

    def run(self, output: Register) -> None:
        t, place = self.t, self.t.block * self.value_size + self.column
        t.await_inputs()
        real = t.load(self.inputs["real"] + self.row * 4, 4)[0] >= 1
        alpha, beta = (self._read(name, t.block)[0] for name in ("alpha", "beta"))
        decay, dt_bias = (self._read(name, self.head)[0] for name in ("decay", "dt_bias"))
        gates, norms = self._read("gate", place, _SHARE), self._read("norm", self.column, _SHARE)
        state = [load_floats(t, row, _SHARE) for row in self.rows]
        self._convolve(real)

        q, k = (load_floats(t, t.shared + (self.team * _ROWS + start) * 4, _ROWS) for start in (0, self.key_size))
        v = load_floats(t, t.shared + (self.column + 2 * self.key_size) * 4, _SHARE)
        asked, known, (qq, kk, qk, _) = self._products(q, k, state)
        q_scale, k_scale = t.rsqrt(qq + LENGTH_EPSILON) * self.key_size**-0.5, t.rsqrt(kk + LENGTH_EPSILON)
        kept = t.exp2(decay * _softplus(t, alpha + dt_bias) * LOG2_E)
        writes = [(new - kept * k_scale * old) * sigmoid(t, beta) * k_scale for new, old in zip(v, known, strict=True)]
        with t.when(real):
            for address, key, row in zip(self.rows, k, state, strict=True):
                t.store(address, [t.fma(key, write, kept * old) for write, old in zip(writes, row, strict=True)])

        mixed = [t.fma(qk, write, kept * old) * q_scale for write, old in zip(writes, asked, strict=True)]
        squares = sum_across(t, dot(t, mixed, mixed), self.team_size)
        inverse = t.rsqrt(t.fma(squares, 1 / self.value_size, float(self.call.epsilon)))
        columns = zip(mixed, norms, gates, strict=True)
        results = [t.select(real, x * inverse * norm * gate * sigmoid(t, gate), 0.0) for x, norm, gate in columns]
        with t.when(self.team < 1):
            t.store(output + place * 4, results)

    def _read(self, name: str, index: Register, count: int = 1, where: Any = None) -> list[Register]:
        return load_floats(self.t, self.inputs[name] + index * 4, count, where)

    def _convolve(self, real: Register) -> None:
        """The head's query, key and value go into shared memory, and their inputs into `recent`."""
        t, size, (channels, taps) = self.t, self.key_size, self.call.conv.shape
        all_queries, updates = self.call.key_heads * size, []
        for start in range(0, 2 * size + self.value_size, self.grid.threads):
            item = t.index + start
            exists, is_value = item < 2 * size + self.value_size, item >= 2 * size
            channel = t.select(
                is_value,
                item + self.head * self.value_size + 2 * (all_queries - size),
                item // size * all_queries + self.head // self.grid.cluster * size + item % size,
            )
            places = [self.recent + ((self.row * (taps - 1) + tap) * channels + channel) * 4 for tap in range(taps - 1)]
            history = [load_floats(t, place, 1, exists)[0] for place in places]
            history += self._read("qkv", self.row * channels + channel, where=exists)
            x = dot(t, history, [self._read("conv", channel * taps + tap, where=exists)[0] for tap in range(taps)])
            with t.when(exists):
                t.store(t.shared + item * 4, [x * sigmoid(t, x)])
            updates.append((real & exists & (is_value | (self.head % self.grid.cluster < 1)), places, history[1:]))
        # No block may move the shared query and key on before the others have read them.
        t.sync_cluster() if self.grid.cluster > 1 else t.sync_block()
        for condition, places, values in updates:
            with t.when(condition):
                for place, value in zip(places, values, strict=True):
                    t.store(place, [value])

    def _products(self, q: list[Register], k: list[Register], state: list[list[Register]]) -> list[list[Register]]:
        """The three parts of a record, summed over the teams."""
        t, size = self.t, _record_bytes(self.value_size)
        first = t.shared + 4 * (2 * self.key_size + self.value_size)
        starts = [first + self.column * 4, first + (self.column + self.value_size) * 4, first + 8 * self.value_size]
        parts = [[dot(t, x, list(column)) for column in zip(*state, strict=True)] for x in (q, k)]
        parts.append([dot(t, q, q), dot(t, k, k), dot(t, q, k), q[0]])  # The fourth only fills the store.
        for start, part in zip(starts, parts, strict=True):
            t.store(start + self.team * size, part)
        t.sync_block()
        records = [
            [load_floats(t, start + team * size, 4) for team in range(self.key_size // _ROWS)] for start in starts
        ]
        return [list(map(total, zip(*teams, strict=True))) for teams in records]
