"""The kernel behind `recur`: convolve every head of channels, then run the rule for every head of the state.

The rule goes token by token, so a result is the same whether a token arrives alone or in a prompt. The state's columns
are independent. A slab of them stays in the nearest cache for all the tokens, so memory is read and written once.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I8, Value, Variable, vector
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.pool import link_pool, parallel
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.delta import LENGTH_EPSILON, Recur
from realizar_jax.ops.operation import Arrays

_LINE = CACHE_LINE // 4  # In floats.
STATE_SIZES = range(_LINE, 513, _LINE)
_PREFETCH_TOKENS = 4  # A head's tokens lie too far apart for the processor to see them coming.


@dataclass(frozen=True)
class _Variant:
    key_size: int
    value_size: int
    taps: int
    epsilon: float


class _Buffers(NamedTuple):
    qkv: Value
    gate: Value
    alpha: Value
    beta: Value
    real: Value
    conv: Value
    decay: Value
    dt_bias: Value
    norm: Value
    mixed: Value
    recent: Value
    state: Value
    convolved: Value
    """For each row and head of channels, its real tokens one after another."""
    factors: Value
    """For each row, head and real token, how much of the state it keeps and how strongly it writes."""
    tokens: Value
    channels: Value
    heads: Value
    key_heads: Value


def recur_by_token(call: Recur, isa: InstructionSet) -> Arrays:
    (batch, tokens), (heads, key_size, value_size) = call.real.shape, call.state.shape[-3:]
    variant = _Variant(key_size, value_size, call.conv.shape[1], call.epsilon)
    shapes = (call.gate.shape, call.recent.shape, call.state.shape, call.qkv.shape, (batch, heads, tokens, 2))
    kernel = jax.ffi.ffi_call(
        library.register(write_recur, isa, link_pool(isa), variant),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        input_output_aliases={0: 1, 1: 2},
    )
    inputs = (call.qkv, call.gate, call.alpha, call.beta, call.real, call.conv, call.decay, call.dt_bias, call.norm)
    return tuple(kernel(call.recent, call.state, *inputs)[:3])


def write_recur(module: ir.Module, name: str, isa: InstructionSet, pool: str, variant: _Variant) -> None:
    code = Handler(module, name)
    _, state, qkv = (code.next_argument() for _ in range(3))
    pointers = [qkv.data, *(code.next_argument().data for _ in range(8)), *(code.next_result().data for _ in range(5))]
    batch, heads, channels = qkv.size(0), state.size(-3), qkv.size(2)
    key_heads = (channels - heads * variant.value_size) // (2 * variant.key_size)
    buffers = _Buffers._make([*pointers, qkv.size(1), channels, heads, key_heads])

    with parallel(code, pool, batch * (2 * key_heads + heads), buffers) as (task, inside):
        keys = 2 * inside.key_heads
        row, head = task // (keys + inside.heads), task % (keys + inside.heads)
        with task.code.either(head < keys) as (is_query_or_key, is_value):
            with is_query_or_key:
                _convolve(inside, variant, row, head * variant.key_size, variant.key_size, unit_length=True)
            with is_value:
                _convolve(inside, variant, row, _first_value(inside, variant, head - keys), variant.value_size)
    with parallel(code, pool, batch * heads, buffers) as (task, inside):
        _Head(inside, variant, task).write(width=math.gcd(variant.value_size, isa.lanes * isa.attention_vectors))
    code.succeed()


def _first_value(buffers: _Buffers, variant: _Variant, head: Value) -> Value:
    return 2 * buffers.key_heads * variant.key_size + head * variant.value_size


def _convolved(buffers: _Buffers, row: Value, first_channel: Value) -> Value:
    return buffers.convolved + 4 * buffers.tokens * (row * buffers.channels + first_channel)


@contextmanager
def _real_tokens(buffers: _Buffers, row: Value, count: Variable) -> Iterator[tuple[Value, Value]]:
    """A loop that gives each one's number in the batch and among the row's real tokens, and counts them."""
    code = row.code
    with (
        code.loop((row + 1) * buffers.tokens, start=row * buffers.tokens) as token,
        code.when((buffers.real + token).load(I8) > 0),
    ):
        yield token, count.value
        count.value += 1


def _convolve(
    buffers: _Buffers, variant: _Variant, row: Value, first: Value, size: int, *, unit_length: bool = False
) -> None:
    """One head of channels. Each token moves `recent` along by one."""
    code, taps, stride = row.code, variant.taps, 4 * buffers.channels
    by_tap = code.stack(4 * size * taps)
    with code.loop(size, step=_LINE) as channel:
        weights = (buffers.conv + 4 * taps * (first + channel)).load(F32, _LINE * taps)
        (by_tap + 4 * taps * channel).store(
            weights.shuffle([i % _LINE * taps + i // _LINE for i in range(_LINE * taps)])
        )

    recent = [buffers.recent + (row * (taps - 1) + tap) * stride + 4 * first for tap in range(taps - 1)]
    with _real_tokens(buffers, row, Variable(code.value(0))) as (token, index):
        source, target = buffers.qkv + token * stride + 4 * first, _convolved(buffers, row, first) + 4 * size * index
        squares = Variable(code.value(0, vector(F32, _LINE)))
        with code.loop(4 * size, step=CACHE_LINE) as offset:
            (source + _PREFETCH_TOKENS * stride + offset).prefetch()
            inputs = [(place + offset).load(F32, _LINE) for place in (*recent, source)]
            for place, later in zip(recent, inputs[1:], strict=True):
                (place + offset).store(later)
            products = map(Value.__mul__, inputs, (by_tap + taps * offset).load(F32, _LINE * taps).split(taps))
            values = maths.silu(functools.reduce(Value.__add__, products))
            (target + offset).store(values)
            squares.value = values.fma(values, squares.value)
        if unit_length:
            target.store(target.load(F32, size) * maths.inverse_rms(squares.value, code.value(1), LENGTH_EPSILON))


class _Head:
    """One row's head of the state. Each token's output takes the place of its convolved value."""

    def __init__(self, buffers: _Buffers, variant: _Variant, task: Value) -> None:
        self.buffers, self.variant, self.code = buffers, variant, task.code
        self.row, self.head = task // buffers.heads, task % buffers.heads
        key_head = self.head // (buffers.heads // buffers.key_heads)
        self.queries = _convolved(buffers, self.row, key_head * variant.key_size)
        self.keys = _convolved(buffers, self.row, (buffers.key_heads + key_head) * variant.key_size)
        self.values = _convolved(buffers, self.row, _first_value(buffers, variant, self.head))
        self.state = buffers.state + task * (4 * variant.key_size * variant.value_size)
        self.factors = buffers.factors + 8 * task * buffers.tokens

    def write(self, width: int) -> None:
        code, variant = self.code, self.variant
        count = self._write_factors()
        with code.when(count > 0):
            with code.loop(4 * variant.key_size * variant.value_size, step=CACHE_LINE) as offset:
                (self.state + offset).prefetch(2)
            with code.loop(variant.value_size, step=width) as column:
                self._run_slab(column, width, count)
        self._write_outputs()

    def _write_factors(self) -> Value:
        """Gives the number of real tokens."""
        buffers, count = self.buffers, Variable(self.code.value(0))
        decay, bias = ((table + 4 * self.head).load(F32) for table in (buffers.decay, buffers.dt_bias))
        with _real_tokens(buffers, self.row, count) as (token, index):
            offset = 4 * (token * buffers.heads + self.head)
            (self.factors + 8 * index).store(
                maths.exp(decay * maths.softplus((buffers.alpha + offset).load(F32) + bias))
            )
            (self.factors + 8 * index + 4).store(maths.sigmoid((buffers.beta + offset).load(F32)))
        return count.value

    def _run_slab(self, column: Value, width: int, count: Value) -> None:
        """One pass over the slab updates it for a token, reads that token's output, and recalls the next one's key."""
        code, key_size, value_size = self.code, self.variant.key_size, self.variant.value_size
        stored, slab, zeros = (
            self.state + 4 * column,
            code.stack(4 * key_size * width),
            code.value(0, vector(F32, width)),
        )

        def entry(table: Value, index: Value | int, dimension: Value) -> Value:
            return (table + 4 * key_size * index + 4 * dimension).load(F32)

        recalled = Variable(zeros)
        with code.loop(key_size) as dimension:
            line = (stored + 4 * value_size * dimension).load(F32, width)
            (slab + 4 * width * dimension).store(line)
            recalled.value = line.fma(entry(self.keys, 0, dimension), recalled.value)
        with code.loop(count) as index:
            kept, strength = ((self.factors + 8 * index + offset).load(F32) for offset in (0, 4))
            value = self.values + 4 * (index * value_size + column)
            written = (value.load(F32, width) - recalled.value * kept) * strength
            more = index + 1 < count
            following, target = more.select(index + 1, index), more.select(slab, stored)
            stride = more.select(code.value(4 * width), 4 * value_size)
            output, recalled.value = Variable(zeros), zeros
            with code.loop(key_size) as dimension:
                decayed = (slab + 4 * width * dimension).load(F32, width) * kept
                line = written.fma(entry(self.keys, index, dimension), decayed)
                (target + stride * dimension).store(line)
                output.value = line.fma(entry(self.queries, index, dimension), output.value)
                recalled.value = line.fma(entry(self.keys, following, dimension), recalled.value)
            value.store(output.value * key_size**-0.5)

    def _write_outputs(self) -> None:
        code, buffers, size = self.code, self.buffers, self.variant.value_size
        stride, start = 4 * size * buffers.heads, 4 * size * self.head
        with (
            code.loop((self.row + 1) * buffers.tokens, start=self.row * buffers.tokens) as token,
            code.when((buffers.real + token).load(I8).equals(0)),
        ):
            (buffers.mixed + token * stride + start).clear(4 * size)
        with _real_tokens(buffers, self.row, Variable(code.value(0))) as (token, index):
            output = self.values + 4 * size * index
            whole = output.load(F32, size)
            inverse_rms = maths.inverse_rms(whole * whole, code.value(size), self.variant.epsilon)
            with code.loop(4 * size, step=CACHE_LINE) as offset:
                gate, mixed = (table + token * stride + start + offset for table in (buffers.gate, buffers.mixed))
                for place in (gate, mixed):
                    (place + _PREFETCH_TOKENS * stride).prefetch()
                normed = (output + offset).load(F32, _LINE) * inverse_rms * (buffers.norm + offset).load(F32, _LINE)
                mixed.store(normed * maths.silu(gate.load(F32, _LINE)))
