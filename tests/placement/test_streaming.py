"""A model with streamed layers gives just what a resident one does."""

import ctypes
import errno
import gc
import mmap
import re
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import realizar_jax as rj
from benchmarks.machine import drop_streamed_pages
from realizar_jax.loading import uploading
from realizar_jax.loading.presets import PRESETS
from realizar_jax.ops.pages import MAPPED, turn_pages
from realizar_jax.placement.upload import Uploader

CONFIG = replace(PRESETS["tiny"], layers=6)
TOKENS = np.random.default_rng(0).integers(0, 96, (2, 7))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")


def short_by(layers, config=CONFIG):
    """Arguments whose budget lacks a little less than that many layers."""
    whole = rj.plan(config, batch=2, context=256, device="cpu", memory_budget=1e12)
    least = rj.plan(config, batch=2, context=256, device="cpu", memory_budget=1e6)
    budget = whole.total - int((layers - 0.3) * least.streamed_bytes / config.layers)
    return {"device": "cpu", "memory_budget": budget, "room_for": (2, 256)}


def mapped_bytes(model):
    """How much of its streamed layers' file is resident."""
    address = jax.tree.leaves(model.layers[model.placement.streamed[0]].mlp.up)[0].unsafe_buffer_pointer()
    for start, end, resident in re.findall(r"(?ms)^(\w+)-(\w+) .*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text()):
        if int(start, 16) <= address < int(end, 16):
            return 1024 * int(resident)
    raise AssertionError("the weight is in no mapping")


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.fixture(scope="module")
def resident():
    return rj.random_model(CONFIG, device="cpu")


@pytest.fixture(scope="module")
def streamed():
    return rj.random_model(CONFIG, **short_by(3))


def test_as_many_layers_stay_as_fit(streamed):
    # One more than the budget lacks, since they pass through the room of one.
    assert streamed.placement.streamed == (0, 2, 3, 5)


def test_generation_scores_and_captures_are_the_same(resident, streamed):
    def results(model):
        generated = rj.generate(model, TOKENS, max_new_tokens=5, eos=(), capture="layers.2.output")
        return generated.tokens, generated.logprobs, generated.captured, rj.score(model, TOKENS)

    assert_same(results(streamed), results(resident))


@pytest.mark.slow
def test_every_site_and_derivative_is_the_same(resident, streamed):
    def results(model):
        def total(model, strength):
            return rj.score(model, TOKENS, edits=rj.edits.add("embedding", jnp.ones(256), strength=strength)).sum()

        return rj.forward(model, TOKENS, capture="*").captured, jax.jit(jax.grad(total, 1))(model, 0.1)

    assert_same(results(streamed), results(resident))


@on_linux
def test_only_one_layer_stays_mapped_and_a_copy_is_left_alone(resident, streamed):
    expected, layer = rj.score(resident, TOKENS), sum(leaf.nbytes for leaf in jax.tree.leaves(streamed.layers[5]))
    copied = jax.tree.map(jnp.copy, streamed)
    assert mapped_bytes(streamed) > 3 * layer
    assert_same(rj.score(streamed, TOKENS), expected)
    assert mapped_bytes(streamed) < 1.5 * layer
    for _ in range(2):
        assert_same(rj.score(copied, TOKENS), expected)


@on_linux
def test_the_coming_layer_is_read_from_the_disk_though_nothing_touches_it(streamed):
    (array,), libc = jax.tree.leaves(streamed.layers[3].mlp.up), ctypes.CDLL(None)
    address, size, flags = (
        ctypes.c_void_p(array.unsafe_buffer_pointer()),
        ctypes.c_size_t(array.nbytes),
        (ctypes.c_uint8 * 64)(),
    )

    def is_cached():
        assert libc.mincore(address, size, flags) == 0
        return all(flag & 1 for flag in flags[: array.nbytes // mmap.PAGESIZE])

    turn_pages(jnp.zeros((1, 1, 1)), done=streamed.layers, coming=()).block_until_ready()
    drop_streamed_pages()
    if is_cached():
        pytest.skip("the cache folder is in memory")
    turn_pages(jnp.zeros((1, 1, 1)), done=(), coming=array).block_until_ready()
    deadline = time.monotonic() + 60
    while not is_cached():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_layers_in_the_hosts_memory_are_fetched(resident, monkeypatch):
    """The way of an accelerator."""
    streaming = Uploader.streamed
    monkeypatch.setattr(Uploader, "streamed", lambda self, outline, weight, _: streaming(self, outline, weight, None))
    model = rj.random_model(CONFIG, **short_by(3))
    assert model.layers[2].mlp.up.data.sharding.memory_kind == "pinned_host"
    found, expected = (rj.generate(each, TOKENS, max_new_tokens=5, eos=()) for each in (model, resident))
    assert_same((found.tokens, found.logprobs), (expected.tokens, expected.logprobs))
    np.testing.assert_array_equal(model.layers[2].mlp.up, np.asarray(resident.layers[2].mlp.up))


def test_place_streams_and_brings_back(resident, streamed):
    how = short_by(3)
    assert rj.place(resident, how.pop("device"), **how).placement == streamed.placement
    back = rj.place(streamed, "cpu")
    assert_same(back, resident)


def test_the_default_budget_is_nine_tenths_of_what_is_free(monkeypatch, streamed):
    how = short_by(3)
    monkeypatch.setattr(uploading, "free_bytes", lambda _: how["memory_budget"] / 0.9)
    assert rj.random_model(CONFIG, device="cpu", room_for=(2, 256)).placement.streamed == streamed.placement.streamed


def test_too_small_a_budget_is_refused_with_both_numbers_before_any_weight_is_made(monkeypatch):
    least = rj.plan("llama-3.3-70b", weights="Q4_K_M", device="cpu", memory_budget=2e9)
    monkeypatch.delattr(uploading, "Uploader")
    with pytest.raises(rj.MemoryBudgetError, match=f"needs {least.total / 1e6:,.1f} MB .* budget is 2,000.0 MB"):
        rj.random_model("llama-3.3-70b", device="cpu", memory_budget=2e9)


def test_a_full_disk_is_named(monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(rj.FileError, match=r"streamed layers need .*No space left.*REALIZAR_CACHE"):
        rj.random_model(CONFIG, **short_by(3))


def test_the_file_goes_with_the_model(monkeypatch, tmp_path):
    monkeypatch.setenv("REALIZAR_CACHE", str(tmp_path))
    gc.collect()
    before = np.count_nonzero(MAPPED)
    model = rj.random_model(CONFIG, **short_by(3))
    assert np.count_nonzero(MAPPED) == before + 1 and not any(tmp_path.iterdir())
    del model
    gc.collect()
    assert np.count_nonzero(MAPPED) == before
