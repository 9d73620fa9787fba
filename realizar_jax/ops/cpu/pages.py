"""The kernel behind `turn_pages`."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from realizar_jax.ops.cpu.emit import I8, I32, I64, Value
from realizar_jax.ops.cpu.library import instruction_set, register
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.pages import MAPPED, TurnPages

_READ_AHEAD_BYTES = 1 << 17  # Linux may drop the rest of a longer request.
_HUGE_PAGE = 1 << 21
_SYMBOL = "realizar_mapped_files"
llvm.add_symbol(_SYMBOL, ctypes.addressof(MAPPED))


def turn_pages(call: TurnPages) -> Arrays:
    if (isa := instruction_set()) is None:
        return (call.x,)
    done, coming = (tuple(array.nbytes for array in arrays) for arrays in (call.done, call.coming))
    same = jax.ShapeDtypeStruct(call.x.shape, call.x.dtype)
    kernel = jax.ffi.ffi_call(register(write_turn, isa, done, coming), same, input_output_aliases={0: 0})
    return (kernel(call.x, *call.done, *call.coming),)


def write_turn(module: ir.Module, name: str, isa: object, done: tuple[int, ...], coming: tuple[int, ...]) -> None:
    code = Handler(module, name)
    mapped = code.address_of(ir.GlobalVariable(module, I8, _SYMBOL))

    cached = code.stack(8)

    @contextlib.contextmanager
    def next_array(size: int, margin: int = 0) -> Iterator[tuple[Value, Value]]:
        """Where it begins and ends, if it lies in one of the files."""
        array = Value(code, code.builder.ptrtoint(code.next_argument().data.raw, I64))
        with code.loop(ctypes.sizeof(MAPPED), step=16) as offset:
            first, end = ((mapped + offset + field).load(I64) for field in (0, 8))
            with code.when((array >= first) & (array < end)):
                yield (array - margin).maximum(first), (array + size + margin).minimum(end)

    def advise(start: Value, size: Value, advice: int) -> None:
        code.call("madvise", I32, start, size, code.value(advice, I32))

    code.next_argument()
    for size in done:
        with next_array(size, margin=_HUGE_PAGE) as (start, stop):  # A fault also maps the pages near it.
            advise(start, stop - start, mmap.MADV_DONTNEED)
    for size in coming:
        with next_array(size) as (start, stop), code.loop(stop, start=start, step=_HUGE_PAGE) as piece:
            # Asking for pages that the system has already would cost a third of a decode step.
            code.call("mincore", I32, piece, code.value(1), cached)
            missing, end = (cached.load(I8) & 1).equals(0), (piece + _HUGE_PAGE).minimum(stop)
            with code.when(missing), code.loop(end, start=piece, step=_READ_AHEAD_BYTES) as at:
                advise(at, (end - at).minimum(_READ_AHEAD_BYTES), mmap.MADV_WILLNEED)
    code.succeed()
