"""A whole `Project` for a few tokens in one launch.

Each block takes some tiles of 16 rows. It rounds the activations into shared memory, shares the tiles' chunks among
its warps, and adds up their results. The norm's division is one number a token, so it is applied last.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp

from realizar_jax.ops.gpu.hopper import thread
from realizar_jax.ops.gpu.hopper.products import Bfloat16Product, BlockProduct, FloatProduct, Product, Words
from realizar_jax.ops.gpu.hopper.thread import WARP, Grid, Register, Thread
from realizar_jax.ops.gpu.hopper.warp import MULTIPROCESSORS, dot, load_floats, sigmoid, sum_across, total
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.projection import Project
from realizar_jax.weights.formats import LinearFormat
from realizar_jax.weights.packed import PackedArray, Weight, format_of
from realizar_jax.weights.planes import QUAD, STEP, PlaneArray

_TILE = 16
_THREADS = 512
_MOST_TOKENS = 8  # For each block.
_MOST_TOKENS_IN_ALL = 32
_MOST_TOKENS_AN_EXPERT = 8  # On average. Each reads its expert again.
_MOST_RESULTS = 4  # For each thread of a block.
_SHARED_BYTES = 200 << 10
_PREFETCH_BYTES = 48 << 10  # How far ahead of its warps each block keeps the L2 cache.
_MOST_TILES = 12


@dataclass(frozen=True)
class _Job:
    """One result of the call, and how its blocks compute it."""

    product: Product
    matrices: tuple[int, ...]
    rows: int
    row_bytes: int
    tiles: int
    """Of each matrix, for one block."""

    @property
    def blocks(self) -> int:
        return -(-self.rows // (_TILE * self.tiles))

    @property
    def units(self) -> int:
        """A unit is a chunk of a tile."""
        return len(self.matrices) * self.tiles * self.product.chunks

    @property
    def shared_bytes(self) -> int:
        """The activations, then each unit's results, then each chunk's sum of squares."""
        return self.product.shared_bytes + 4 * self.product.tokens * (_TILE * self.units + self.product.chunks)


def _storage(weight: Any) -> jax.Array:
    return weight.data if isinstance(weight, PlaneArray) else weight


def _job(weight: Any, matrices: tuple[int, ...], tokens: int, tiles: int) -> _Job:
    (rows, columns), storage = weight.shape[-2:], _storage(weight)
    product: Product
    if isinstance(weight, PlaneArray):
        product = BlockProduct(cast(LinearFormat, weight.format), columns, tokens)
    elif weight.dtype == jnp.bfloat16:
        product = Bfloat16Product(columns, tokens)
    else:
        product = FloatProduct(weight.dtype.itemsize, columns, tokens)
    return _Job(product, matrices, rows, storage.shape[-1] * storage.dtype.itemsize, tiles)


def reads(weight: Weight, tokens: int) -> bool:
    """Whether the kernel takes that many tokens with this weight."""
    if isinstance(weight, PackedArray):
        known, most = isinstance(weight, PlaneArray) and isinstance(weight.format, LinearFormat), _MOST_TOKENS_IN_ALL
    else:
        known = weight.dtype in (jnp.bfloat16, jnp.float16, jnp.float32) and weight.shape[-1] % 64 == 0
        most = _MOST_TOKENS_IN_ALL if weight.dtype == jnp.bfloat16 else FloatProduct.most_tokens
    if not known or tokens > (most if len(weight.shape) == 2 else _MOST_TOKENS_AN_EXPERT * weight.shape[0]):
        return False
    job = _job(weight, (0, 1), 1, 1)
    return job.rows * job.row_bytes < 2**31 and job.shared_bytes <= _SHARED_BYTES


def fuses(call: Project) -> bool:
    """Whether the kernel can also do what follows the products."""
    unlike_pair = call.gated and len(set(map(format_of, call.weights))) > 1
    return call.activation in (None, "silu", "gelu_tanh") and not unlike_pair


def _plan(call: Project) -> list[_Job]:
    """As many tokens a block as shared memory holds, then as few tiles a block as give each multiprocessor one."""
    groups = [(0, 1)] if call.gated else [(index,) for index in range(len(call.weights))]
    count = call.real.size

    def jobs(tokens: int, tiles: int) -> list[_Job]:
        return [_job(call.weights[group[0]], group, tokens, tiles) for group in groups]

    def fits(tokens: int, tiles: int) -> bool:
        few_results = tokens * tiles * _TILE <= _MOST_RESULTS * _THREADS
        return few_results and all(job.shared_bytes <= _SHARED_BYTES for job in jobs(tokens, tiles))

    tokens, tiles = 1, 1
    while call.choice is None and tokens < min(count, _MOST_TOKENS) and fits(2 * tokens, 1):
        tokens *= 2
    while (
        sum(job.blocks for job in jobs(tokens, tiles)) * -(-count // tokens) > MULTIPROCESSORS
        and fits(tokens, tiles + 1)
        and tiles < _MOST_TILES
    ):
        tiles += 1
    return jobs(tokens, tiles)


def project(call: Project) -> Arrays:
    """For a call that the kernel `fuses`, with weights that it `reads` and no layer norm."""
    jobs = _plan(call)
    passes = -(-call.real.size // jobs[0].product.tokens)
    grid = Grid(passes * sum(job.blocks for job in jobs), _THREADS, max(job.shared_bytes for job in jobs))
    inputs = {
        "x": call.x,
        "real": call.real.astype(jnp.int32),
        "choice": call.choice,
        "norm": call.norm,
        "residual": call.residual,
        "weights": [_storage(weight) for weight in call.weights],
        "biases": call.biases,
    }

    def kernel(t: Thread, inputs: dict[str, Any], outputs: list[Register], _: Any) -> None:
        # Blocks that read the same rows for other tokens are neighbours, so they share them through the L2 cache.
        block, first_token = t.block // passes, t.block % passes * jobs[0].product.tokens
        for job, output in zip(jobs, outputs, strict=True):
            with t.when(block < job.blocks):
                _Block(t, call, job, inputs, block * (job.tiles * _TILE), first_token).run(output)
            block = block - job.blocks

    outputs = [jax.ShapeDtypeStruct((*call.real.shape, job.rows), jnp.float32) for job in jobs]
    return tuple(thread.launch("project", kernel, grid, inputs, outputs)[0])


class _Block:
    def __init__(
        self, t: Thread, call: Project, job: _Job, inputs: dict[str, Any], first_row: Register, first_token: Register
    ) -> None:
        self.t, self.call, self.job, self.product, self.inputs = t, call, job, job.product, inputs
        self.first_row, self.first_token = first_row, first_token
        self.matrices = [inputs["weights"][index] for index in job.matrices]
        self.partial_sums = t.shared + job.product.shared_bytes
        self.squares = self.partial_sums + 4 * job.product.tokens * _TILE * job.units

    def run(self, output: Register) -> None:
        t, job, warps = self.t, self.job, _THREADS // WARP
        if self.call.choice is not None:
            t.await_inputs()
            self._choose_expert()
        ahead = min(job.units, _THREADS, _PREFETCH_BYTES * job.product.chunks // (_TILE * job.row_bytes))
        self._prefetch(t.index, where=t.index < ahead)
        if self.call.norm is not None:
            with t.when(t.index < 1):
                t.prefetch(self.inputs["norm"], 4 * job.product.columns)
        t.await_inputs()

        warp = t.index // WARP
        first = self._fetch(warp)
        results = [t.index + start for start in range(0, job.tiles * _TILE * job.product.tokens, _THREADS)]
        extras = [self._fetch_extras(result) for result in results]
        steps = job.product.chunks * job.product.chunk // STEP
        t.loop(warp * WARP, steps * job.product.tokens, _THREADS, functools.partial(self._stage, steps))
        t.sync_block()

        def multiply(unit: Register, rows: list[Words]) -> list[Words]:
            following = self._fetch(unit + warps)
            if 0 < ahead < job.units:
                self._prefetch(unit + ahead, where=(t.index % WARP < 1) & (unit + ahead < job.units))
            self._multiply(unit, rows)
            return following

        t.loop(warp, job.units, warps, multiply, first)
        t.sync_block()
        for result, extra in zip(results, extras, strict=True):
            self._finish(result, extra, output)

    def _choose_expert(self) -> None:
        t, experts = self.t, self.call.weights[0].shape[0]
        (choice,) = t.load(self.inputs["choice"] + self.first_token * 4, 4)
        expert = t.select(choice >> 31 < 1, t.minimum(choice, experts - 1), 0)
        start = t.multiply_wide(expert, self.job.rows * self.job.row_bytes)
        self.matrices = [stack + start for stack in self.matrices]

    def _locate(self, unit: Register) -> tuple[Register, Register, Register]:
        """A unit's matrix, first row and chunk."""
        tile, chunk = unit // self.product.chunks, unit % self.product.chunks
        matrix = self.t.select(tile % 2 < 1, *self.matrices) if self.call.gated else self.matrices[0]
        return matrix, self.first_row + tile // len(self.matrices) * _TILE, chunk

    def _prefetch(self, unit: Register, where: Register) -> None:
        """A tile is contiguous, so a unit stands for an equal share of its bytes."""
        t, job = self.t, self.job
        matrix, row, chunk = self._locate(unit)
        size = -(-job.row_bytes // job.product.chunks) * _TILE
        start, end = row * job.row_bytes + chunk * size, t.minimum(row + _TILE, job.rows) * job.row_bytes
        with t.when(where & (start < end)):
            t.prefetch(matrix + start, t.minimum(end - start, size))

    def _fetch(self, unit: Register) -> list[Words]:
        t, job = self.t, self.job
        matrix, first_row, chunk = self._locate(unit)
        rows = (t.minimum(first_row + t.index % WARP // QUAD + half, job.rows - 1) for half in (0, _TILE // 2))
        return [job.product.fetch(t, matrix + row * job.row_bytes, chunk, unit < job.units) for row in rows]

    def _stage(self, steps: int, first_of_warp: Register, _: Any) -> None:
        t, product = self.t, self.product
        item = first_of_warp + t.index % WARP
        token, step = item // steps, item % steps
        staged, column = token < product.tokens, step * STEP
        present = staged & (self.first_token + token < self.call.real.size) & (column < product.columns)
        start = ((self.first_token + token) * product.columns + column) * 4
        values = load_floats(t, self.inputs["x"] + start, STEP, present)
        if self.call.norm is not None:
            scales = load_floats(t, self.inputs["norm"] + column * 4, STEP, present)
            squares = sum_across(t, dot(t, values, values), product.chunk // STEP)
            with t.when(staged):
                t.store(self.squares + (column // product.chunk * product.tokens + token) * 4, [squares])
            values = [value * scale for value, scale in zip(values, scales, strict=True)]
        product.stage(t, token, step, values, staged)

    def _multiply(self, unit: Register, rows: list[Words]) -> None:
        t, tokens = self.t, self.product.tokens
        results = self.product.multiply(t, rows, unit % self.product.chunks)
        row, token = unit * _TILE + t.index % WARP // QUAD, t.index % QUAD * 2
        with t.when(token < tokens):
            for half, sums in zip((0, _TILE // 2), results, strict=True):
                t.store(self.partial_sums + ((row + half) * tokens + token) * 4, sums)

    def _place(self, result: Register) -> tuple[Register, Register, Register]:
        """A result's token and row in the whole call, and whether there is such a one."""
        job, tokens = self.job, self.product.tokens
        token, row = self.first_token + result % tokens, self.first_row + result // tokens
        return token, row, (result < job.tiles * _TILE * tokens) & (token < self.call.real.size) & (row < job.rows)

    def _fetch_extras(self, result: Register) -> dict[Any, Register]:
        """What `_finish` needs from the card's memory, asked for early so that nothing waits for it."""
        token, row, exists = self._place(result)
        wanted: dict[Any, Any] = {index: (self.inputs["biases"][index], row) for index in self.job.matrices}
        wanted |= {
            "residual": (self.inputs["residual"], token * self.job.rows + row),
            "real": (self.inputs["real"], token),
        }
        return {
            name: self.t.load(array + index * 4, 4, floats=name != "real", where=exists)[0]
            for name, (array, index) in wanted.items()
            if array is not None
        }

    def _finish(self, result: Register, extras: dict[Any, Register], output: Register) -> None:
        t, job, product = self.t, self.job, self.product
        token, row, exists = self._place(result)
        tile_results = _TILE * product.tokens

        def sum_chunks(start: Register, stride: int) -> Register:
            return total(load_floats(t, start + 4 * stride * chunk, 1)[0] for chunk in range(product.chunks))

        with t.when(exists):
            scale: Any = 1.0
            if self.call.norm is not None:
                squares = sum_chunks(self.squares + result % product.tokens * 4, product.tokens)
                scale = t.rsqrt(t.fma(squares, 1 / product.columns, float(self.call.epsilon)))
            values = []
            for place, matrix in enumerate(job.matrices):
                unit = (result // tile_results * len(job.matrices) + place) * product.chunks
                value = sum_chunks(self.partial_sums + (unit * tile_results + result % tile_results) * 4, tile_results)
                values.append(t.fma(value, scale, extras.get(matrix, 0.0)))
            value = self._activate(values[0]) * values[1] if self.call.gated else self._activate(values[0])
            value = t.select(extras["real"] >= 1, value + extras.get("residual", 0.0), 0.0)
            t.store(output + (token * job.rows + row) * 4, [value])

    def _activate(self, x: Register) -> Register:
        t = self.t
        if self.call.activation == "gelu_tanh":
            return x * sigmoid(t, x * t.fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))
        return x * sigmoid(t, x) if self.call.activation else x
