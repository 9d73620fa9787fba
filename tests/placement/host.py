"""What each of the processes of `test_hosts.py` runs."""

import os
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS

TOKENS = np.random.default_rng(0).integers(3, 96, (2, 7))


def results(model):
    return np.asarray(rj.forward(model, TOKENS).logits), rj.generate(model, TOKENS, max_new_tokens=12, eos=()).tokens


def save_results(folder, index):
    sources = sorted(path for path in Path(folder).iterdir() if path.suffix != ".npz")
    for source in sources:
        mesh = {"data": 2, "model": 2} if source.name == "llama" else {"model": 4}
        logits, tokens = results(rj.load(source, precision="exact", mesh=mesh))
        np.savez(f"{source}.{index}.npz", logits=logits, tokens=tokens)


def keep(folder, index):
    """What is split among the hosts comes back whole to each."""
    one = rj.random_model(replace(PRESETS["tiny"], layers=1), weights="F32", precision="exact")
    split, rows = rj.place(one, {"model": 2}), rj.place(one, {"data": 2})
    adapter = rj.lora.init(one, jax.random.key(0), targets="*.q", rank=2)
    halves = jax.NamedSharding(split.mesh, jax.P("model"))
    spread = jax.tree.map(lambda factor: jax.device_put(np.asarray(factor), halves), adapter)
    rj.lora.save(spread, f"{folder}/{index}")
    cache = rj.init_cache(rows, 2, 8)
    for found, expected in (
        (rj.lora.load(f"{folder}/{index}", one), adapter),
        (rj.place(rj.lora.attach(split, spread), "cpu"), rj.lora.attach(one, adapter)),
        (rj.place(rj.dequantize(rj.lora.merge(split, spread), "*.up"), "cpu"), one),
        (rj.place(cache, "cpu"), rj.init_cache(one, 2, 8)),
    ):
        assert all(map(np.array_equal, jax.tree.leaves(found), jax.tree.leaves(expected)))
    slopes = [rj.site_gradients(each, TOKENS, jax.numpy.sum, sites="embedding").gradients for each in (rows, one)]
    np.testing.assert_allclose(*(each["embedding"] for each in slopes), atol=1e-2)
    assert rj.compare(one, split, list(range(8))).divergence is None
    with pytest.raises(rj.InputError, match="all 2 hosts"):
        rj.place(one, jax.sharding.Mesh([jax.devices()[1 - int(index)]], ("model",)))


def die(folder, index):
    model = rj.random_model("tiny", mesh={"model": 2})
    rj.generate(model, [[1]], max_new_tokens=2, eos=())
    print("generating", flush=True)
    if index == "1":
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        rj.generate(model, [[1]], max_new_tokens=500, eos=())


if __name__ == "__main__":
    work, folder, address, hosts, index = sys.argv[1:]
    jax.distributed.initialize(address, int(hosts), int(index), heartbeat_timeout_seconds=4 if work == "die" else 60)
    {"results": save_results, "keep": keep, "die": die}[work](folder, index)
