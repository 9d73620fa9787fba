"""The kernel behind `turn_pages`."""

import ctypes
import mmap

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from realizar_jax.ops.cpu.emit import I8, I32, I64, Value
from realizar_jax.ops.cpu.library import instruction_set, register
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.pages import MAPPED, TurnPages

_READ_AHEAD_BYTES = 1 << 17  # Linux may drop the rest of a longer request.
_MAPPED_AROUND = 1 << 21  # A fault also maps the pages near it.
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

    def advise(size: int, advice: int, step: int, margin: int = 0) -> None:
        array = Value(code, code.builder.ptrtoint(code.next_argument().data.raw, I64))
        with code.loop(ctypes.sizeof(MAPPED), step=16) as offset:
            first, end = ((mapped + offset + field).load(I64) for field in (0, 8))
            start, stop = (array - margin).maximum(first), (array + size + margin).minimum(end)
            with code.when((array >= first) & (array < end)), code.loop(stop, start=start, step=step) as at:
                code.call("madvise", I32, at, (stop - at).minimum(step), code.value(advice, I32))

    code.next_argument()
    for size in done:
        advise(size, mmap.MADV_DONTNEED, size + 2 * _MAPPED_AROUND, _MAPPED_AROUND)
    for size in coming:
        advise(size, mmap.MADV_WILLNEED, _READ_AHEAD_BYTES)
    code.succeed()
