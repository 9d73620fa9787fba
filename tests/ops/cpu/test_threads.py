"""How work is shared, for more threads than this machine has cores."""

import ctypes
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from realizar_jax.ops import Options, cpu
from realizar_jax.ops.cpu import library, pool
from realizar_jax.ops.cpu.emit import I32
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.projection_back import ProjectBack
from tests.ops.calls import attention, normal, on_kernels, projection, recurrence, routed
from tests.ops.cpu.emulation import guarded
from tests.ops.test_delta import paddings

pytestmark = pytest.mark.slow
COUNTS = []


@ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)
def count_tasks(frame, task, closure, count):
    """A pool that runs nothing."""
    COUNTS.append(count)


def going_back(call):
    ys = tuple(normal(np.random.default_rng(1), *call.real.shape, weight.shape[-2]) for weight in call.weights)
    return ProjectBack(ys=ys, weights=call.weights, real=call.real, choice=call.choice, options=Options())


def write_visits(module, name, isa, loop):
    code = Handler(module, name)
    counts = code.next_result()
    counts.data.clear(4 * counts.size(0))
    with pool.parallel(code, loop, counts.size(0), counts.data) as (index, data):
        (data + 4 * index).store((data + 4 * index).load(I32) + 1)
    code.succeed()


@pytest.mark.parametrize("name", ["avx2", "neon"])
def test_a_loop_visits_each_index_once(name):
    with guarded(name) as runner:
        isa = cpu.instruction_set()
        visits = library.register(write_visits, isa, pool.link_pool(isa))

        @given(count=st.integers(1, 300) | st.integers(1, 10**6), threads=st.integers(1, 64))
        def check(count, threads):
            runner.threads = threads
            np.testing.assert_array_equal(jax.ffi.ffi_call(visits, jax.ShapeDtypeStruct((count,), np.int32))(), 1)

        check()


@pytest.mark.optimised
def test_the_bits_do_not_depend_on_the_number_of_threads():
    prompt = projection(["Q8_0"], [130], 96, (1, 301), norm=True)
    calls = [
        (cpu.project, prompt),
        (cpu.project, routed(["Q8_0"], 3, 64, 96, np.random.default_rng(0).integers(3, size=(1, 301)))),
        (cpu.project_back, going_back(prompt)),
        (cpu.attend, attention([70, 0], 150, 6, 2, 16, 231)),
        (cpu.attend, attention([4000], 1, 6, 2, 16, 4100)),
        (cpu.recur, recurrence(paddings(5), 2, 6, 16, 16)),
    ]
    with guarded("avx2") as runner, pytest.MonkeyPatch.context() as monkeypatch:

        def results(threads):
            runner.threads = threads
            monkeypatch.setenv("REALIZAR_THREADS", str(threads))
            return [np.asarray(result).tobytes() for each in calls for result in on_kernels(*each)]

        assert results(1) == results(7) == results(64)


@pytest.mark.parametrize(
    ("operation", "rows", "tokens", "least"),
    [("project", 2048, 1, 64), ("project", 576, 512, 128), ("project", 1536, 512, 256), ("project_back", 32, 512, 128)],
)
def test_there_are_tasks_for_64_threads(monkeypatch, operation, rows, tokens, least):
    monkeypatch.setenv("REALIZAR_THREADS", "64")
    call = replace(projection(["Q8_0"], [rows], 1024, (1, tokens)), real=np.ones((1, tokens), bool))
    cpu.instruction_set()
    library.llvm.add_symbol("count_tasks", ctypes.cast(count_tasks, ctypes.c_void_p).value)
    for module in (cpu.projection, cpu.projection_back):
        monkeypatch.setattr(module, "link_pool", lambda isa: "count_tasks")
    COUNTS.clear()
    jax.block_until_ready(on_kernels(getattr(cpu, operation), call if operation == "project" else going_back(call)))
    assert COUNTS[-1] >= least


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_every_helper_goes_to_sleep():
    def running():
        others = (task for task in Path("/proc/self/task").iterdir() if int(task.name) != threading.get_native_id())
        return any((task / "stat").read_text().rpartition(")")[2].split()[0] == "R" for task in others)

    jax.block_until_ready(on_kernels(cpu.project, projection(["Q8_0"], [2048], 1024, (1, 1))))
    for _ in range(600):
        time.sleep(0.1)
        if not running():
            return
    pytest.fail("a thread is still running")
