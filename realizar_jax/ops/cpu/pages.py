"""The kernel behind `turn_pages`."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from realizar_jax.ops.cpu.emit import I8, I32, I64, Code, Value, Variable
from realizar_jax.ops.cpu.library import instruction_set, register
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.pages import ADDRESS_UNIT, FILE_UNIT, LENGTH_BITS, MAPPED, TurnPages

_MADV_POPULATE_READ, _MREMAP_MAYMOVE = 22, 1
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
    mapped, cached, thread = code.address_of(ir.GlobalVariable(module, I8, _SYMBOL)), code.stack(8), code.stack(8)

    @contextlib.contextmanager
    def next_array() -> Iterator[tuple[Value, Value, Value]]:
        """If it lies in one of the files: its address, and where that file begins and ends."""
        array = Value(code, code.builder.ptrtoint(code.next_argument().data.raw, I64))
        with code.loop(ctypes.sizeof(MAPPED), step=8) as offset:
            entry = Value(code, code.builder.load_atomic((mapped + offset).raw, "acquire", 8, typ=I64))
            first = (entry >> LENGTH_BITS) * ADDRESS_UNIT
            end = first + (entry & (1 << LENGTH_BITS) - 1) * FILE_UNIT
            with code.when((array >= first) & (array < end)):
                yield array, first, end

    code.next_argument()
    for size in done:
        with next_array() as (array, first, end):  # A fault also maps the pages near it.
            start, stop = (array - _HUGE_PAGE).maximum(first), (array + size + _HUGE_PAGE).minimum(end)
            _advise(start, stop - start, mmap.MADV_DONTNEED)
    for size in coming if sys.platform == "linux" else ():
        with next_array() as (array, *_):
            all_cached = Variable(code.value(1, I8))
            with code.loop(size, step=_HUGE_PAGE) as offset:
                code.call("mincore", I32, array + offset, code.value(1), cached)
                all_cached.value &= cached.load(I8)
            with code.when(all_cached.value.equals(0)):
                _read_ahead(array, size, thread)
    code.succeed()


def _read_ahead(array: Value, size: int, thread: Value) -> None:
    """A thread faults the pages in, through a mapping of its own that may outlive the model.

    MADV_WILLNEED would read small pages, and mapping those makes every later decode step three times as long.
    """
    code = array.code
    reader = Code(code.module, code.module.get_unique_name("reader"), [I64], I64)
    reader.function.linkage, (own,) = "internal", reader.arguments
    with reader.loop(size, step=_HUGE_PAGE) as offset:
        for advice in (_MADV_POPULATE_READ, mmap.MADV_DONTNEED):
            _advise(own + offset, (reader.value(size) - offset).minimum(_HUGE_PAGE), advice)
    reader.call("munmap", I32, own, reader.value(size))
    reader.finish(reader.value(0))

    view = code.call("mremap", I64, array, code.value(0), code.value(size), code.value(_MREMAP_MAYMOVE, I32))
    with code.when(view > 0):
        failure = code.call("pthread_create", I32, thread, code.value(0), code.address_of(reader.function), view)
        with code.when(failure.equals(0)):
            code.call("pthread_detach", I32, thread.load(I64))
        with code.when(failure > 0):
            code.call("munmap", I32, view, code.value(size))


def _advise(start: Value, size: Value, advice: int) -> None:
    start.code.call("madvise", I32, start, size, start.code.value(advice, I32))
