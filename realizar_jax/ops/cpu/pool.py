"""Spreading a loop over XLA's own threads.

A caller posts its loop on a free board and starts on it at once. Helpers from XLA's pool claim what they can. The
caller waits only for iterations that somebody has claimed, so a busy pool slows it down and can never block it.
A helper lingers briefly after its last claim, because waking a thread takes longer than a small product.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from llvmlite import ir

from realizar_jax.errors import InputError
from realizar_jax.ops.cpu import library
from realizar_jax.ops.cpu.emit import CACHE_LINE, I8, I32, I64, POINTER, VOID, Code, Value, Variable, ceil_div
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.xla_abi import Handler, Struct, call_api

_BOARDS = 8  # With more callers than this at once, the rest work alone.
_LINGER_MICROSECONDS = 1000  # Spans the gap between two tokens.
_MOST_THREADS = 1 << 16
_SPINS_BEFORE_YIELD = 1024
# A board's fields. Those that different threads write lie on different cache lines.
_TICKETS, _PARTS, _COUNT, _TASK, _CLOSURE, _SHARES = range(0, 48, 8)
_DONE, _TAKEN = CACHE_LINE, 2 * CACHE_LINE
_BOARD_BYTES = 4 * CACHE_LINE
_HELPERS = _BOARDS * _BOARD_BYTES  # After the boards: how many helpers are running or on their way.


def thread_limit(cpu_max: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """REALIZAR_THREADS, or else the cores that this process may use. The size of XLA's pool is a further limit."""
    if asked := os.environ.get("REALIZAR_THREADS"):
        if not asked.isdecimal() or int(asked) < 1:
            raise InputError(f"REALIZAR_THREADS must be a positive integer, not {asked!r}")
        return min(int(asked), _MOST_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, cpu_max.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def link_pool(isa: InstructionSet) -> str:
    return library.link(write_pool, isa, thread_limit())


@contextlib.contextmanager
def parallel[Captured](
    handler: Handler, pool: str, count: Value, captured: Captured, *, is_brief: Value | None = None
) -> Iterator[tuple[Value, Captured]]:
    """A loop whose body is written into a function of its own, where it sees the pytree `captured` and nothing else.

    A thread's first part is half its share, in case it is slow. If the loop `is_brief`, more parts would cost more.
    """
    values = jax.tree.leaves(captured)
    closure = handler.stack(8 * len(values))
    for slot, value in enumerate(values):
        (closure + 8 * slot).store(value)
    task = Code(handler.module, handler.module.get_unique_name("task"), [POINTER, I64, I64])
    task.function.linkage = "internal"
    shared, start, stop = task.arguments
    loaded = ((shared + 8 * slot).load(value.type) for slot, value in enumerate(values))
    inside = jax.tree.unflatten(jax.tree.structure(captured), loaded)
    with task.loop(stop, start=start) as index:
        yield index, inside
    task.finish()
    each = handler.value(2) if is_brief is None else is_brief.select(handler.value(1), 2)
    handler.call(pool, VOID, handler.frame.address, handler.address_of(task.function), closure, count, each)


def write_pool(module: ir.Module, name: str, isa: InstructionSet, limit: int) -> None:
    """`name(frame, task, closure, count, each)` calls `task(closure, start, stop)` on parts of `range(count)`."""
    kind = ir.ArrayType(I8, _HELPERS + CACHE_LINE)
    state = ir.GlobalVariable(module, kind, "state")
    state.initializer, state.linkage, state.align = ir.Constant(kind, None), "internal", CACHE_LINE
    helper = _write_helper(module, isa, state)

    code = Code(module, name, [POINTER, POINTER, POINTER, I64, I64])
    frame, (task, closure, count, each) = Struct("CallFrame", code.arguments[0]), code.arguments[1:]
    pool_size = code.stack(8)
    pool_size.store(code.value(1))
    with code.when(count > 1):
        call_api(frame, "ThreadPool_NumThreads", num_threads=pool_size)
    threads = pool_size.load(I64).minimum(limit).minimum(count)
    with code.when(threads > 1), code.loop(_HELPERS, step=_BOARD_BYTES) as offset:
        board = code.address_of(state) + offset
        with code.when(_swap(board + _TAKEN, code.value(0), code.value(1))):
            shares, left, parts = each * threads, Variable(count), Variable(code.value(0))
            with code.repeat(lambda: left.value > 0):
                left.value, parts.value = left.value - _part(left.value, shares), parts.value + 1
            fields = {_PARTS: parts.value, _COUNT: count, _TASK: task, _CLOSURE: closure, _SHARES: shares}
            for field, value in {**fields, _DONE: code.value(0)}.items():
                (board + field).store(value)
            _write(board + _TICKETS, parts.value, "seq_cst")
            _summon(frame, code.address_of(state) + _HELPERS, threads - 1, helper)
            _work(board)
            _wait(isa, board + _DONE, count)
            _write(board + _TAKEN, code.value(0))
            code.finish()
    code.call(task, VOID, closure, code.value(0), count)
    code.finish()


def _write_helper(module: ir.Module, isa: InstructionSet, state: ir.GlobalVariable) -> ir.Function:
    code = Code(module, "helper", [POINTER])
    code.function.linkage = "internal"
    boards = code.address_of(state)

    def now() -> Value:
        return isa.microseconds(code)

    def work_if_any(then: Any) -> None:
        with code.loop(_HELPERS, step=_BOARD_BYTES) as offset, code.when(_read(boards + offset + _TICKETS) > 0):
            _work(boards + offset)
            then()

    deadline, spins = Variable(now() + _LINGER_MICROSECONDS), Variable(code.value(0))

    def stay() -> None:
        deadline.value, spins.value = now() + _LINGER_MICROSECONDS, code.value(0)

    with code.repeat(lambda: now() < deadline.value):
        work_if_any(then=stay)
        _rest(isa, spins)
    _add(boards + _HELPERS, code.value(-1))
    work_if_any(then=lambda: None)  # A loop posted just now has counted on this helper.
    code.finish()
    return code.function


def _summon(frame: Struct, helpers: Value, wanted: Value, helper: ir.Function) -> None:
    code = helpers.code
    with code.loop(wanted - _read(helpers)):
        _add(helpers, code.value(1))
        scheduled = call_api(frame, "ThreadPool_Schedule", task=code.address_of(helper), data=helpers)
        with code.when(scheduled ^ 1):
            _add(helpers, code.value(-1))


def _part(left: Value, shares: Value) -> Value:
    """Parts shrink as the loop drains: long runs of memory first, and an even finish."""
    return ceil_div(left, shares)


def _work(board: Value) -> None:
    """Each ticket is one part. Taking one never has to be tried again, however many threads do so at once."""
    code = board.code
    ticket = Variable(_add(board + _TICKETS, code.value(-1)))
    with code.when(ticket.value > 0):
        # The board's owner waits until this thread reports, so the board stays as it is.
        parts, count, shares = ((board + field).load(I64) for field in (_PARTS, _COUNT, _SHARES))
        task, closure = ((board + field).load(POINTER) for field in (_TASK, _CLOSURE))
        left, next_ticket, done = Variable(count), Variable(parts), Variable(code.value(0))
        with code.repeat(lambda: ticket.value > 0):
            start, size = count - left.value, _part(left.value, shares)
            with code.when(next_ticket.value.equals(ticket.value)):
                code.call(task, VOID, closure, start, start + size)
                done.value, ticket.value = done.value + size, _add(board + _TICKETS, code.value(-1))
            left.value, next_ticket.value = left.value - size, next_ticket.value - 1
        _add(board + _DONE, done.value)


def _wait(isa: InstructionSet, done: Value, count: Value) -> None:
    spins = Variable(done.code.value(0))
    with done.code.repeat(lambda: _read(done) < count):
        _rest(isa, spins)


def _rest(isa: InstructionSet, spins: Variable) -> None:
    code = spins.value.code
    isa.pause(code)
    spins.value += 1
    with code.when(spins.value > _SPINS_BEFORE_YIELD):  # A thread that has work may be waiting for this core.
        code.call("sched_yield", I32)


def _read(address: Value) -> Value:
    return Value(address.code, address.code.builder.load_atomic(address.raw, "seq_cst", 8, typ=I64))


def _write(address: Value, value: Value, ordering: str = "release") -> None:
    address.code.builder.store_atomic(value.raw, address.pointing_to(I64), ordering, 8)


def _add(address: Value, amount: Value) -> Value:
    """Gives the value as it was."""
    return Value(address.code, address.code.builder.atomic_rmw("add", address.raw, amount.raw, "seq_cst"))


def _swap(address: Value, expected: Value, new: Value) -> Value:
    builder = address.code.builder
    return Value(
        address.code,
        builder.extract_value(builder.cmpxchg(address.pointing_to(I64), expected.raw, new.raw, "seq_cst"), 1),
    )
