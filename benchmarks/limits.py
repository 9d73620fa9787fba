"""The most that the cores can read from memory, and multiply, by loops that do nothing else."""

import ctypes
import functools
import json
import mmap
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from benchmarks.process import observe
from realizar_jax.ops.cpu import library
from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, I16, I32, I64, POINTER, Code, Value, Variable
from realizar_jax.ops.cpu.isa import InstructionSet

_BUFFER_BYTES = 2**30  # Far more than any processor's cache holds.
_PAGE, _STAGGER = 4096, 5 * CACHE_LINE
_STREAMS, _PREFETCHES = (1, 2, 4, 8, 16), (0, 1024)
_STEPS, _UNROLLED, _TRIES = 200_000, 32, 3


def measure_limits(cores: Sequence[int]) -> dict[str, float]:
    """Bytes a second as `bandwidth`, and operations a second as `int8` and `float32`."""
    return json.loads(observe([sys.executable, "-m", "benchmarks.limits", len(cores)], cores).lines[0])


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


def _fastest(threads: int, run: Callable[[int], float]) -> float:
    """`run` does one thread's part, and gives its amount."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(1 + _TRIES):
            start = time.perf_counter()
            rates.append(sum(pool.map(run, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def _limits(threads: int) -> dict[str, float]:
    memory = mmap.mmap(-1, _BUFFER_BYTES, access=mmap.ACCESS_COPY)
    memory.madvise(mmap.MADV_HUGEPAGE)
    buffer, share = np.frombuffer(memory, np.uint8), _BUFFER_BYTES // threads // _PAGE * _PAGE
    buffer[:] = 1

    def bandwidth(streams: int, ahead: int) -> float:
        read, size = loop(write_read, streams, ahead), (share // streams // _PAGE - 1) * _PAGE

        def run(thread: int) -> int:
            read(buffer.ctypes.data + thread * share, size)
            return streams * size

        return _fastest(threads, run)

    peaks = {kind: _fastest(threads, lambda _, kind=kind: 2 * products(kind, _STEPS)) for kind in ("int8", "float32")}
    return {"bandwidth": max(bandwidth(streams, ahead) for streams in _STREAMS for ahead in _PREFETCHES), **peaks}


if __name__ == "__main__":
    print(json.dumps(_limits(int(sys.argv[1]))))
