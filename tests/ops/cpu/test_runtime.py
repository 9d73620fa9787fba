"""What surrounds the kernels: XLA's interface, threads, and the cache on disk."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.ops import project
from realizar_jax.ops.cpu import isa, library, pool, xla_abi
from tests.ops.calls import projection, relative_error

ONE_PRODUCT = """
import jax
from realizar_jax.ops import project
from realizar_jax.ops.projection import project_unfused
from tests.ops.calls import projection, relative_error
call = projection(["Q8_0"], [3000], 64, (1, 9))
expected = jax.jit(project_unfused)(call)[0]
assert all(relative_error(project(call)[0], expected) < 2e-6 for _ in range(20))
"""


def run_one_product(**environment):
    subprocess.run([sys.executable, "-c", ONE_PRODUCT], env=os.environ | environment, check=True, timeout=300)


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


def test_many_callers_at_once_each_get_their_own_result():
    calls = [projection(["Q8_0"], [2048 + 32 * index], 256, (1, 1)) for index in range(12)]
    alone = [np.asarray(project(call)[0]) for call in calls]

    def agrees(index):
        return all(np.array_equal(project(calls[index])[0], alone[index]) for _ in range(100))

    with ThreadPoolExecutor(len(calls)) as threads:
        assert all(threads.map(agrees, range(len(calls))))


@pytest.mark.parametrize("threads", ["1", "13"])
def test_any_number_of_threads(threads):
    run_one_product(NPROC=threads, PJRT_NPROC=threads, REALIZAR_THREADS=threads)


def test_a_damaged_cache_is_rebuilt_and_a_sound_one_is_reused(tmp_path):
    run_one_product(REALIZAR_CACHE=str(tmp_path))
    damaged, *sound = sorted((tmp_path / "kernels").iterdir())
    whole, written = damaged.read_bytes(), [path.stat().st_mtime_ns for path in sound]
    damaged.write_bytes(whole[:100])
    run_one_product(REALIZAR_CACHE=str(tmp_path))
    assert damaged.read_bytes() == whole
    assert sound and [path.stat().st_mtime_ns for path in sound] == written


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    run_one_product(REALIZAR_CACHE=str(tmp_path / "file"))


@pytest.mark.parametrize(("text", "threads"), [("150000 100000\n", 2), ("max 100000\n", os.cpu_count())])
def test_the_cpu_quota_limits_the_threads(tmp_path, monkeypatch, text, threads):
    monkeypatch.delenv("REALIZAR_THREADS", raising=False)
    (tmp_path / "cpu.max").write_text(text)
    assert pool.thread_limit(tmp_path / "cpu.max") == threads


@pytest.mark.parametrize(("name", "read"), [("REALIZAR_THREADS", pool.thread_limit), ("REALIZAR_ISA", isa.chosen)])
def test_a_bad_setting_is_refused_by_name(monkeypatch, name, read):
    monkeypatch.setenv(name, "many")
    with pytest.raises(rj.RealizarError, match=name):
        read()
