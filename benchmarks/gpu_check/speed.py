"""Our own timings: the card's memory, the matrix products, and whole generations."""

import functools
import operator
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import realizar_jax as rj
from benchmarks.gpu_check.sizes import Run, Sizes
from benchmarks.shapes import uploaded
from realizar_jax.ops import Options, Project, project
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.random import random_matrix

_QUEUED = 20  # Calls in each timed run, so that the wait for the last is a small part of it.


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    def timed() -> float:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(_QUEUED)])
        return (time.perf_counter() - start) / _QUEUED

    timed()
    return statistics.median(timed() for _ in range(repeats))


def bandwidth(device: jax.Device, sizes: Sizes) -> Iterator[dict[str, Any]]:
    with jax.default_device(device):
        values = jax.random.uniform(jax.random.key(0), (sizes.streamed_bytes // 4096, 4096))
    seconds = _seconds(functools.partial(jax.jit(lambda values: values.sum(-1)), values), sizes.repeats)
    yield {"read_gb_per_second": values.nbytes / seconds / 1e9}


@functools.partial(jax.jit, static_argnames="options")
def _chain(x: jax.Array, weights: list[Any], options: Options) -> jax.Array:
    """Each product waits for the one before it, as in a model."""
    real, norm = jnp.ones(x.shape[:2], bool), jnp.ones(x.shape[-1])
    for weight in weights:
        (x,) = project(Project(x=x, weights=(weight,), biases=(None,), norm=norm, real=real, options=options))
    return x


def kernels(device: jax.Device, sizes: Sizes) -> Iterator[dict[str, Any]]:
    """The rate at which square matrices are read, by type and by number of tokens."""
    rng, shape = np.random.default_rng(0), (sizes.kernel_width,) * 2
    for name in sizes.kernel_types:
        weight = uploaded(name, shape, random_matrix(FORMATS[name], shape, rng), device)
        weights = [jax.tree.map(jnp.copy, weight) for _ in range(-(-sizes.streamed_bytes // weight.nbytes))]
        calls = {}
        for kind, tokens in (("auto", 1), ("auto", 8), ("xla", 1)):
            x = jax.device_put(rng.standard_normal((tokens, 1, shape[1]), np.float32), device)
            calls[f"{kind}_{tokens}_gb_per_second"] = functools.partial(_chain, x, weights, Options(kernels=kind))
        with ThreadPoolExecutor() as pool:
            jax.block_until_ready(list(pool.map(operator.call, calls.values())))
        gigabytes = len(weights) * weight.nbytes / 1e9
        yield {"type": name} | {title: gigabytes / _seconds(call, sizes.repeats) for title, call in calls.items()}


def start_generation(device: jax.Device, sizes: Sizes) -> tuple[list[Future[Any]], Iterator[dict[str, Any]]]:
    """Begin to compile. When the rows are read, which must wait for the futures, `generate` is timed by its `stats`."""
    runs, pool = sizes.compared + sizes.others, ThreadPoolExecutor()
    kinds = dict.fromkeys((run.model, run.weights) for run in runs)
    models = {kind: pool.submit(rj.random_model, kind[0], weights=kind[1], device=device) for kind in kinds}

    @functools.cache  # A new `Model` has its signature worked out again, on the clock.
    def model_of(run: Run) -> rj.Model:
        return models[run.model, run.weights].result().with_options(kernels=run.kernels)

    def generate(run: Run) -> rj.Stats:
        model = model_of(run)
        prompts = np.random.default_rng(0).integers(0, model.config.vocab_size, (run.batch, run.prompt))
        draw: Any = {"sampler": rj.Sampler(temperature=0.8, top_p=0.9), "key": jax.random.key(0)} if run.sampled else {}
        return rj.generate(model, prompts, max_new_tokens=sizes.new_tokens, eos=(), **draw).stats

    def row(run: Run) -> dict[str, Any]:
        model, found = model_of(run), [generate(run) for _ in range(sizes.repeats)]
        step_bytes = model.nbytes - (0 if model.head is None else model.embedding.nbytes)
        decode_rate = statistics.median(stats.decode_rate for stats in found)
        return run._asdict() | {
            "prefill_rate": statistics.median(stats.prefill_rate for stats in found),
            "decode_rate": decode_rate,
            "weights_gb_per_second": decode_rate / run.batch * step_bytes / 1e9,
            "served_by": found[0].kernels,
        }

    warm_ups = [pool.submit(generate, run) for run in runs]
    pool.shutdown(wait=False)
    return warm_ups, map(row, runs)
