"""Compiling ahead."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from realizar_jax.generation.driver import Driver
from realizar_jax.generation.reader import read
from realizar_jax.generation.request import make_request, new_cache
from realizar_jax.generation.sampler import Sampler
from realizar_jax.model.capture import Wanted
from realizar_jax.model.editing import Edits
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import as_count
from realizar_jax.placement.pace import cache_length, pace_of


def warmup(
    model: Model,
    *,
    batch: int = 1,
    prompt_length: int = 512,
    max_new_tokens: int = 256,
    sampler: Sampler | None = None,
    draft: str | Model | None = None,
    capture: Wanted = (),
    edits: Edits = (),
    samples: int = 1,
    top_logprobs: int = 0,
    slots: int | None = None,
    cache_dtype: DTypeLike | None = None,
) -> int:
    """Compile all that `generate`, `complete` and `stream` need for a list of `batch` prompts, up to these lengths.

    The other arguments are theirs. One sampler stands for all with the same processor. Gives the number of programs.
    """
    check_model(model)
    model = model.with_edits(edits)
    batch, prompt_length = as_count("batch", batch), as_count("prompt_length", prompt_length)
    pace, context = pace_of(model.platform), model.config.context_length
    options: dict[str, Any] = {"draft": draft, "samples": samples, "top_logprobs": top_logprobs, "dtype": cache_dtype}
    options |= {"sampler": sampler, "key": sampler and jax.random.key(0), "slots": slots, "refills": True}
    request = make_request(
        model, np.full(batch, prompt_length), max_new_tokens=max_new_tokens, capture=capture, **options
    )

    # Two tokens after one, in as few rows as refill a slot, go through the same programs as the real work.
    first_rows = -(-request.slots // request.samples)
    refills = request.slots < request.rows or pace.stragglers([1] * (first_rows - 1) + [prompt_length]).any()
    rules = request.rules.of_rows(np.arange(request.slots + refills) % request.rows)
    rules = replace(rules, max_new_tokens=np.full_like(rules.row, 2), eos=np.full_like(rules.eos, -1))
    prompts, needs = [np.zeros(1, np.int32)] * (batch + 1), np.ones(batch + 1, np.int32)
    compilations = needed = 0
    while needed < request.cache_length:
        shortest, needed = needed + 1 - request.most_new_tokens, cache_length(needed + 1, request.slots, context)
        needed = min(needed, request.cache_length)
        driver = Driver(replace(request, rules=rules, cache_length=needed, needed=needs), prompts)
        for _ in driver.pieces():
            pass
        lengths = range(1 if refills else max(1, shortest), min(prompt_length, needed) + 1)
        for rows in (first_rows, request.staged) if refills else (first_rows,):
            cache = driver.programs.run(
                new_cache, model.without_layers, needs[:1].repeat(rows), length=needed, dtype=request.cache_dtype
            )
            for width in {pace.chunk(rows, length) for length in lengths}:
                reader = request.model_for(np.zeros(rows, np.int32))
                _, cache = read(driver.programs, reader, prompts[:1] * rows, cache, width, rules.captures)
        compilations += driver.programs.compilations
    return compilations
