"""What each of the processes of `test_hosts.py` runs."""

import os
import signal
import sys
import threading
from pathlib import Path

import jax
import numpy as np

import realizar_jax as rj

TOKENS = np.random.default_rng(0).integers(3, 96, (2, 7))


def results(model):
    return np.asarray(rj.forward(model, TOKENS).logits), rj.generate(model, TOKENS, max_new_tokens=12, eos=()).tokens


def save_results(folder, index):
    sources = sorted(path for path in Path(folder).iterdir() if path.suffix != ".npz")
    for source in sources:
        mesh = {"data": 2, "model": 2} if source.name == "llama" else {"model": 4}
        logits, tokens = results(rj.load(source, precision="exact", mesh=mesh))
        np.savez(f"{source}.{index}.npz", logits=logits, tokens=tokens)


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
    {"results": save_results, "die": die}[work](folder, index)
