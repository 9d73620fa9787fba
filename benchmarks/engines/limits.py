"""The most that the cores can read from memory, and multiply, by loops that do nothing else."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from benchmarks.engines import Call, Meter, on_the_clock
from realizar_jax.ops.cpu import library
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I16, I32, I64, POINTER, Code, Value, Variable
from realizar_jax.ops.cpu.isa import InstructionSet

_BUFFER_BYTES = 2**30  # Far more than any processor's cache holds.
_PAGE, _STAGGER = 4096, 5 * CACHE_LINE
_PASSES, _STEPS, _UNROLLED = 4, 400_000, 32


def write_read(module: ir.Module, name: str, isa: InstructionSet, _source: str, streams: int, ahead: int) -> None:
    """Sums `streams` runs of `size` bytes at once. One run a core may not keep the bus full."""
    code = Code(module, name, [POINTER, I64], I64)
    start, size = code.arguments
    totals = [Variable(code.value(0, I32).splat(CACHE_LINE // 4)) for _ in range(2)]
    with code.loop(size, step=CACHE_LINE) as offset:
        for stream in range(streams):
            line, total = start + (size + _STAGGER) * stream + offset, totals[stream % 2]
            if ahead:
                (line + ahead).prefetch()
            total.value = total.value + line.load(I32, CACHE_LINE // 4)
    code.finish((totals[0].value + totals[1].value).sum().to(I64))


def write_products(module: ir.Module, name: str, isa: InstructionSet, _source: str, kind: str) -> None:
    """Multiplies within registers. The operand comes from the start of `results`, and the sums go there."""
    code = Code(module, name, [POINTER, I64])
    results, steps = code.arguments
    element, in_pairs = I32 if kind == "int8" else F32, kind == "int8" and not isa.has_byte_dot

    def add_product(total: Value, operand: Value) -> Value:
        if in_pairs:  # Narrow codes can gather in 16 bits for long, which is the cheapest way.
            return total + isa.pair_dot(operand, operand, signed=False)
        return isa.byte_dot(total, operand, operand) if kind == "int8" else operand.fma(operand, total)

    operand = isa.pin(results.load(element).splat(isa.lanes))
    totals = [Variable(isa.pin(code.value(0, element).splat(isa.lanes))) for _ in range(isa.registers - 4)]
    with code.loop(steps):
        sums = [code.value(0, I16).splat(2 * isa.lanes) if in_pairs else total.value for total in totals]
        for index in list(range(len(sums))) * _UNROLLED:
            operand = isa.pin(operand)  # Or LLVM would do one product for all.
            sums[index] = isa.pin(add_product(sums[index], operand))
        for total, added in zip(totals, sums, strict=True):
            total.value = total.value + isa.word_dot(added, code.value(1, added.type)) if in_pairs else added
    for index, total in enumerate(totals):
        (results + 4 * isa.lanes * index).store(total.value)
    code.finish()


@functools.cache
def loop(generator: Callable[..., None], *parameters: object) -> Callable[[int, int], int]:
    """The name of cached code must cover its source."""
    name = library.link(generator, library.instruction_set(), Path(__file__).read_text(), *parameters)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(llvm.address_of_symbol(name))


def products(kind: str, steps: int) -> int:
    """Does some, and counts them by their sum, since every operand is 1."""
    results = np.zeros(_PAGE, np.int32 if kind == "int8" else np.float32)
    results[:1].view(kind)[:] = 1
    loop(write_products, kind)(results.ctypes.data, steps)
    return int(results.sum(dtype=np.float64))


def _on_all_cores(call: Call, run: Callable[[int], int]) -> Meter:
    """`run` does one thread's part, and gives its amount."""
    pool = ThreadPoolExecutor(len(call.cores))
    return on_the_clock(lambda: sum(pool.map(run, range(len(call.cores)))))


@functools.cache
def _buffer() -> np.ndarray:
    memory = mmap.mmap(-1, _BUFFER_BYTES, access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(memory, np.uint8)
    buffer[:] = 1
    return buffer


def bandwidth(call: Call, streams: int, ahead: int) -> Meter:
    """In bytes a second."""
    start, share = _buffer().ctypes.data, _BUFFER_BYTES // len(call.cores) // _PAGE * _PAGE
    read, size = loop(write_read, streams, ahead), (share // streams // _PAGE - 1) * _PAGE

    def run(thread: int) -> int:
        for _ in range(_PASSES):
            read(start + thread * share, size)
        return _PASSES * streams * size

    return _on_all_cores(call, run)


def arithmetic(call: Call, kind: str) -> Meter:
    """In operations a second."""
    return _on_all_cores(call, lambda _: 2 * products(kind, _STEPS))
