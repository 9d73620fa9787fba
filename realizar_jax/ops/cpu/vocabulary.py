"""The kernels behind `weigh` and `mass_ahead`. One thread takes a whole row, which then stays in its cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.cpu import library, maths
from realizar_jax.ops.cpu.emit import F32, I32, Value, Variable, ceil_div
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.pool import link_pool, parallel
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.vocabulary import BLOCK, MassAhead, Weigh, mass_ahead_unfused, weigh_unfused

_LANES = 16  # On every instruction set, so that sums have one order.

type _Reduction = tuple[Callable[[Value, Value], Value], float]
_SUM, _LARGEST, _LEAST = (Value.__add__, 0.0), (Value.maximum, -math.inf), (Value.minimum, math.inf)


def weigh(call: Weigh) -> Arrays:
    if (isa := library.instruction_set()) is None:
        return weigh_unfused(call)
    tempered = call.temperature is not None
    shapes = [call.logits.shape[:1]] * 4 + [call.logits.shape] * tempered
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    kernel = jax.ffi.ffi_call(library.register(write_weigh, isa, link_pool(isa), tempered), types)
    return tuple(kernel(*jax.tree.leaves(call)))


def mass_ahead(call: MassAhead) -> Arrays:
    if (isa := library.instruction_set()) is None:
        return mass_ahead_unfused(call)
    rows, vocab = call.weights.shape
    masses = jax.ShapeDtypeStruct((rows, ceil_div(vocab, BLOCK)), jnp.float32)
    return (jax.ffi.ffi_call(library.register(write_mass_ahead, isa, link_pool(isa)), masses)(*jax.tree.leaves(call)),)


def write_weigh(module: ir.Module, name: str, isa: InstructionSet, pool: str, tempered: bool) -> None:
    handler = Handler(module, name)
    source = handler.next_argument()
    temperatures = handler.next_argument().data if tempered else None
    results = [handler.next_result().data for _ in range(4 + tempered)]
    with parallel(handler, pool, source.size(0), (source.data, source.size(1), temperatures, results)) as (row, inside):
        logits, vocab, temperatures, results = inside
        logits, code = logits + 4 * row * vocab, row.code
        temperature = None if temperatures is None else (temperatures + 4 * row).load(F32)
        largest, least = _reduce(
            code.value(0), vocab, [_LARGEST, _LEAST], lambda at, lanes: [(logits + 4 * at).load(F32, lanes)] * 2
        )

        def terms(at: Value, lanes: int) -> list[Value]:
            shifted = (logits + 4 * at).load(F32, lanes) - largest
            weights = maths.exp(shifted if temperature is None else shifted / temperature)
            if tempered:
                (results[4] + 4 * (row * vocab + at)).store(weights)
            return [weights, shifted.equals(0).select(_ids(at, lanes).to(F32), math.inf)]

        # Summed block by block, and with what each addition lost, or a long tail of small weights would vanish.
        total, lost, best = (Variable(code.value(start, F32)) for start in (0, 0, math.inf))
        with _blocks(vocab) as (start, stop):
            mass, first = _reduce(start, stop, [_SUM, _LEAST], terms)
            before, mass = total.value, mass + lost.value
            total.value, best.value = before + mass, best.value.minimum(first)
            lost.value = mass - (total.value - before)
        found = total.value.equals(total.value).select(best.value, -1), largest, least, total.value
        for result, value in zip(results, found, strict=False):
            (result + 4 * row).store(value)
    handler.succeed()


def write_mass_ahead(module: ir.Module, name: str, isa: InstructionSet, pool: str) -> None:
    handler = Handler(module, name)
    source, *others = *(handler.next_argument() for _ in range(3)), handler.next_result()
    captured = source.data, source.size(1), *(buffer.data for buffer in others)
    with parallel(handler, pool, source.size(0), captured) as (row, (table, vocab, tokens, bounds, masses)):
        token, weight = (tokens + 4 * row).load(I32), (bounds + 4 * row).load(F32)

        def terms(at: Value, lanes: int) -> list[Value]:
            weights = (table + 4 * (row * vocab + at)).load(F32, lanes)
            return [((weights > weight) | (weights.equals(weight) & (_ids(at, lanes) < token))).select(weights, 0)]

        with _blocks(vocab) as (start, stop):
            (masses + 4 * (row * ceil_div(vocab, BLOCK) + start // BLOCK)).store(*_reduce(start, stop, [_SUM], terms))
    handler.succeed()


@contextmanager
def _blocks(vocab: Value) -> Iterator[tuple[Value, Value]]:
    with vocab.code.loop(vocab, step=BLOCK) as start:
        yield start, vocab.minimum(start + BLOCK)


def _ids(first: Value, lanes: int) -> Value:
    return first.to(I32) + first.code.table(range(_LANES), I32).load(I32, lanes)


def _reduce(
    start: Value, stop: Value, reductions: Sequence[_Reduction], terms: Callable[[Value, int], list[Value]]
) -> list[Value]:
    """`terms(at, lanes)` gives one for each reduction. Whole vectors come first, and then the rest one by one."""
    code, whole = start.code, stop - (stop - start) % _LANES
    results = [code.value(identity, F32) for _, identity in reductions]
    for lanes, first, last in ((_LANES, start, whole), (1, whole, stop)):
        totals = [Variable(result.splat(lanes)) for result in results]
        with code.loop(last, start=first, step=lanes) as at:
            for total, (combine, _), term in zip(totals, reductions, terms(at, lanes), strict=True):
                total.value = combine(total.value, term)
        results = [
            total.value.fold(combine) if lanes > 1 else total.value
            for total, (combine, _) in zip(totals, reductions, strict=True)
        ]
    return results
