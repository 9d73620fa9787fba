"""A model with streamed layers beside a resident one, each in a process of its own."""

import math
from collections.abc import Iterator
from typing import Any

import jax

import realizar_jax as rj
from benchmarks import plans
from benchmarks.gpu_check.sizes import Sizes


def check(device: jax.Device, sizes: Sizes) -> Iterator[dict[str, Any]]:
    run, name = sizes.streamed, f"{device.platform}:{device.id}"
    shape, options = {"batch": run.batch, "context": run.prompt}, {"weights": run.weights, "device": name}
    least = rj.plan(run.model, memory_budget=1e6, **shape, **options)
    resident = plans.measure(run.model, **shape, **options)
    yield resident
    streamed = plans.measure(run.model, **shape, **options, memory_budget=least.total + least.streamed_bytes // 4)
    yield streamed | {"passed": math.isclose(streamed["logprob"], resident["logprob"], rel_tol=1e-4)}
