"""Compiling ahead: in this process, and on disk for the next."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.typing import DTypeLike

from realizar_jax.generation.driver import Driver
from realizar_jax.generation.pace import cache_length, pace_of
from realizar_jax.generation.reader import read
from realizar_jax.generation.request import make_request, new_cache
from realizar_jax.generation.sampler import Sampler
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import as_count
from realizar_jax.ops.cache_folder import cache_folder

_MOST_BYTES_ON_DISK = 1 << 30


def warmup(
    model: Model,
    *,
    batch: int = 1,
    prompt_length: int = 512,
    max_new_tokens: int = 256,
    sampler: Sampler | None = None,
    draft: str | Model | None = None,
    samples: int = 1,
    top_logprobs: int = 0,
    slots: int | None = None,
    cache_dtype: DTypeLike | None = None,
) -> int:
    """Compile all that `generate`, `complete` and `stream` need for a list of `batch` prompts, up to these lengths.

    The other arguments are theirs. One sampler stands for all with the same processor. Gives the number of programs.
    """
    check_model(model)
    batch, prompt_length = as_count("batch", batch), as_count("prompt_length", prompt_length)
    pace, context = pace_of(model.device.platform), model.config.context_length
    options: dict[str, Any] = {"draft": draft, "samples": samples, "top_logprobs": top_logprobs, "dtype": cache_dtype}
    options |= {"sampler": sampler, "key": sampler and jax.random.key(0), "slots": slots, "usual_slots": pace.slots}
    request = make_request(model, np.full(batch, prompt_length), max_new_tokens=max_new_tokens, **options)

    # Two tokens after one, in as few rows as refill a slot, go through the same programs as the real work.
    rules = request.rules.of_rows(np.arange(min(request.rows, request.slots + 1)))
    rules = replace(rules, max_new_tokens=np.full_like(rules.row, 2), eos=np.full_like(rules.eos, -1))
    prompts, refills = [np.zeros(1, np.int32)] * batch, request.slots < request.rows
    first_rows = -(-request.slots // request.samples)
    compilations = needed = 0
    while needed < request.cache_length:
        shortest, needed = needed + 1 - request.most_new_tokens, cache_length(needed + 1, request.slots, context)
        driver = Driver(replace(request, rules=rules, cache_length=needed), prompts)
        for _ in driver.pieces():
            pass
        lengths = range(1 if refills else max(1, shortest), min(prompt_length, needed) + 1)
        for rows in (first_rows, pace.staged) if refills else (first_rows,):
            cache = driver.programs.run(
                new_cache, model, np.ones(rows, np.int32), length=needed, dtype=request.cache_dtype
            )
            for width in {pace.chunk(rows, length) for length in lengths}:
                _, cache = read(driver.programs, model, prompts[:1] * rows, cache, width)
        compilations += driver.programs.compilations
    return compilations


def use_compile_cache(folder: str | os.PathLike[str] | None = None) -> None:
    """Keep what XLA compiles on disk, for later processes. This sets JAX's own cache, and so covers all JAX programs.

    The default folder is `xla` in REALIZAR_CACHE. A cache that JAX has been given already is then left as it is.
    """
    if folder is None and jax.config.values["jax_compilation_cache_dir"]:
        return
    path = cache_folder() / "xla" if folder is None else Path(folder).expanduser()
    # The cache only saves time, so a default folder that cannot be made is no error.
    with contextlib.suppress(*[OSError] * (folder is None)):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(path))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES_ON_DISK)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
