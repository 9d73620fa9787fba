"""The `realizar-jax` command as a user starts it, and the least that any JAX program takes to start."""

import sys
import tempfile

from benchmarks import llamacpp, prompts
from benchmarks.engines import Call, Turn
from benchmarks.process import Observed, observe


def _observe(call: Call, *command: object) -> Observed:
    """An installed package has its bytecode, whatever a checkout has. The warm-up writes any that is missing."""
    unset = ["-u", "PYTHONDONTWRITEBYTECODE", "-u", "JAX_COMPILATION_CACHE_DIR"]
    settings = [f"PYTHONPYCACHEPREFIX={llamacpp.cache_folder() / 'bytecode'}", "JAX_PLATFORMS=cpu"]
    return observe(["env", *unset, *settings, *command], call.cores)


def _started(seen: Observed) -> Turn:
    return Turn([], seen.peak_bytes, seen.first_seconds)


def import_jax(call: Call) -> Turn:
    return _started(_observe(call, sys.executable, "-c", "import jax; print(jax.numpy.add(1, 1), flush=True)"))


def run(call: Call, empty_caches: bool = False) -> Turn:
    with tempfile.TemporaryDirectory() as empty:
        caches = [f"REALIZAR_CACHE={empty}"] if empty_caches else []
        return _started(_observe(call, *caches, "realizar-jax", "run", call.path, "What is the capital of France?"))


def perplexity(call: Call, context: int, chunks: int) -> Turn:
    with prompts.prose_file(context * chunks) as text:
        seen = _observe(call, "realizar-jax", "perplexity", call.path, text, "--context", context, "--chunks", chunks)
    return Turn([context * chunks / seen.seconds], seen.peak_bytes, seen.first_seconds)
