"""What surrounds the kernels: XLA's interface, threads, and the cache on disk."""

import os
import subprocess
import sys

import jax
import pytest

import realizar_jax as rj
from realizar_jax.ops.cpu import isa, library, pool, xla_abi
from tests.ops.calls import relative_error

pytestmark = pytest.mark.slow

PRODUCTS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import jax
from realizar_jax.ops import project
from realizar_jax.ops.projection import project_unfused
from tests.ops.calls import projection, relative_error

def agrees(caller):
    call = projection(["Q8_0"], [3000 + 32 * (caller % 3)], 64, (1, 9))
    expected = jax.jit(project_unfused)(call)[0]
    return all(relative_error(project(call)[0], expected) < 2e-6 for _ in range(50))

callers = int(sys.argv[1])
assert all(ThreadPoolExecutor(callers).map(agrees, range(callers)))
"""


def run_products(callers=1, **environment):
    subprocess.run(
        [sys.executable, "-c", PRODUCTS, str(callers)], env=os.environ | environment, check=True, timeout=300
    )


def test_the_installed_header_is_the_one_declared():
    assert xla_abi.mismatch(xla_abi.installed_header()) is None


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("XLA_FFI_DataType dtype;\n  void* data;", "void* data;\n  XLA_FFI_DataType dtype;", "XLA_FFI_Buffer"),
        ("int64_t rank;", "int32_t rank;", "XLA_FFI_Buffer"),
        ("  _XLA_FFI_API_STRUCT_FIELD(XLA_FFI_State_Get);\n", "", "XLA_FFI_Api"),
        ("#define XLA_FFI_API_MAJOR 0", "#define XLA_FFI_API_MAJOR 1", "version"),
    ],
)
def test_a_changed_header_is_noticed(old, new, named):
    assert named in xla_abi.mismatch(xla_abi.installed_header().replace(old, new))


def test_without_executable_memory_the_reference_runs_and_says_so_once(monkeypatch):
    def refuse():
        raise OSError("cannot allocate executable memory")

    model, tokens = rj.random_model("tiny", precision="exact", device="cpu"), [[1, 2, 3]]
    expected = rj.forward(model, tokens).logits
    monkeypatch.setattr(library.llvm, "check_jit_execution", refuse)
    library._can_run.cache_clear()
    jax.clear_caches()
    try:
        with pytest.warns(UserWarning, match="reference path.*executable memory") as warned:
            assert relative_error(rj.forward(model, tokens).logits, expected) < 1e-5
            assert set(model.kernels().values()) == {"reference"}
        assert len(warned) == 1
    finally:
        library._can_run.cache_clear()
        jax.clear_caches()


@pytest.mark.parametrize("threads", ["1", "2", "64"])
def test_many_callers_share_any_number_of_threads(threads):
    run_products(callers=12, NPROC=threads, PJRT_NPROC=threads, REALIZAR_THREADS=threads)


def test_a_damaged_cache_is_rebuilt_and_a_sound_one_is_reused(tmp_path):
    run_products(REALIZAR_CACHE=str(tmp_path))
    damaged, *sound = sorted((tmp_path / "kernels").iterdir())
    whole, written = damaged.read_bytes(), [path.stat().st_mtime_ns for path in sound]
    damaged.write_bytes(whole[:100])
    run_products(REALIZAR_CACHE=str(tmp_path))
    assert damaged.read_bytes() == whole
    assert sound and [path.stat().st_mtime_ns for path in sound] == written


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    run_products(REALIZAR_CACHE=str(tmp_path / "file"))


@pytest.mark.parametrize(("text", "threads"), [("150000 100000\n", 2), ("max 100000\n", 3), ("900000 100000\n", 3)])
def test_the_cpu_quota_and_the_affinity_limit_the_threads(tmp_path, monkeypatch, text, threads):
    monkeypatch.delenv("REALIZAR_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5}, raising=False)
    (tmp_path / "cpu.max").write_text(text)
    assert pool.thread_limit(tmp_path / "cpu.max") == threads


@pytest.mark.parametrize(("name", "read"), [("REALIZAR_THREADS", pool.thread_limit), ("REALIZAR_ISA", isa.chosen)])
def test_a_bad_setting_is_refused_by_name(monkeypatch, name, read):
    monkeypatch.setenv(name, "many")
    with pytest.raises(rj.RealizarError, match=name):
        read()
