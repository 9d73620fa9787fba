"""Small random models on the device, against the same weights on the CPU's reference path."""

import dataclasses
import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import realizar_jax as rj
from benchmarks.gpu_check.sizes import Sizes

EXACT_LIMIT = 1e-4
FAST_FLOOR = 3e-3
"""What a GPU's TF32 and 16-bit attention may lose where the CPU's fast precision rounds almost nothing."""
FAST_MARGIN = 1.25
FAST_LOGPROBS = 3e-2
"""Rounding moves them by up to 0.015, and those of other tokens or positions would be off by more than 0.1."""

_PROMPT, _STEPS, _NEW_TOKENS = 24, 4, 20
_MOST_WORKERS = 12  # Each takes some of the card's memory.


@jax.jit
def _logits(model: rj.Model, tokens: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    def decode(rows: int, cache: rj.Cache) -> jax.Array:
        def step(cache: rj.Cache, inputs: tuple[jax.Array, jax.Array]) -> tuple[rj.Cache, jax.Array]:
            return rj.decode_step(model, inputs[0], cache, mask=inputs[1])[::-1]

        cache = jax.tree.map(lambda array: array[:rows], cache)
        return jax.lax.scan(step, cache, (tokens[:rows, _PROMPT:].T, mask[:rows, _PROMPT:].T))[1]

    prompt = rj.forward(model, tokens[:, :_PROMPT], rj.init_cache(model, len(tokens), 300), mask=mask[:, :_PROMPT])
    return {"prefill": prompt.logits, "decode": decode(1, prompt.cache), "batch": decode(len(tokens), prompt.cache)}


@jax.jit
def _transformed(model: rj.Model, tokens: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    name = next(name for name in model.weights if name.startswith("layers.0.") and name.endswith(".norm"))

    def score(norm: jax.Array) -> jax.Array:
        return rj.score(model.with_weights({name: norm}), tokens[:, :8], mask=mask[:, :8]).sum()

    def one_token(token: jax.Array) -> jax.Array:
        return rj.forward(model, jnp.reshape(token, (1, 1))).logits

    return {"grad": jax.grad(score)(model.weights[name]), "vmap": jax.vmap(one_token)(tokens[:, 0])}


def _error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _row(family: str, weights: str, model: rj.Model, errors: dict[str, float], limit: float) -> dict[str, Any]:
    case = {"family": family, "weights": weights, **dataclasses.asdict(model.options)}
    return case | errors | {"limit": limit, "passed": all(error <= limit for error in errors.values())}


def _models(device: str, sizes: Sizes, family: str, weights: str) -> tuple[rj.Model, rj.Model]:
    make = functools.partial(rj.random_model, sizes.families[family], weights=weights)
    return make(device="cpu", kernels="reference", precision="exact"), make(device=device)


def compare_logits(device: str, sizes: Sizes, family: str, weights: str) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, sizes.families[family].vocab_size, (3, _PROMPT + _STEPS), np.int32)
    mask = np.ones(tokens.shape, bool)
    mask[1, :5] = mask[2, _PROMPT - 7 : _PROMPT + 1] = False  # Padding on each side, and a row that skips a step.
    (reference, model), thorough = _models(device, sizes, family, weights), weights == "Q4_K_M"

    def results(model: rj.Model) -> dict[str, jax.Array]:
        transformed = thorough and model.options.kernels != "xla"
        return _logits(model, tokens, mask) | (_transformed(model, tokens, mask) if transformed else {})

    def errors(model: rj.Model) -> dict[str, float]:
        return {name: _error(value, truth[name]) for name, value in results(model).items()}

    truth = results(reference)
    fast_limit = max(FAST_FLOOR, FAST_MARGIN * max(errors(reference.with_options(precision="fast")).values()))
    cases = [(model.with_options(precision="exact"), EXACT_LIMIT), (model, fast_limit)]
    cases += [(model.with_options(kernels="xla"), fast_limit)] if thorough else []
    return [_row(family, weights, model, errors(model), limit) for model, limit in cases]


def compare_generations(device: str, sizes: Sizes, family: str, precision: Any) -> list[dict[str, Any]]:
    """The log-probabilities that `generate` reports, against the reference's for the same tokens."""
    reference, model = _models(device, sizes, family, "Q4_K_M")
    model, length = model.with_options(precision=precision), sizes.generated_after
    prompts = np.random.default_rng(0).integers(0, 5, (3, length))

    def error(**options: Any) -> float:
        result = rj.generate(model, prompts.tolist(), max_new_tokens=_NEW_TOKENS, eos=(), **options)
        scores = rj.score(reference, np.hstack([prompts, result.tokens]))
        return _error(result.logprobs, scores[:, length - 1 :])

    sampler = rj.Sampler(temperature=0.8, top_k=200, top_p=0.5)
    errors = {
        "sampled": error(sampler=sampler, key=jax.random.key(0), slots=2),
        # The rows pass the first quarter of this cache, where XLA's attention takes another branch.
        "drafted": error(draft="lookup", cache=rj.init_cache(model, len(prompts), 4 * (length + _NEW_TOKENS // 2))),
    }
    errors |= {"int8_cache": error(cache_dtype="int8")} if precision == "fast" else {}
    return [_row(family, "Q4_K_M", model, errors, EXACT_LIMIT if precision == "exact" else FAST_LOGPROBS)]


def check(device: str, sizes: Sizes) -> Iterator[dict[str, Any]]:
    """Relative errors from the exact reference. Nearly all the time goes on compiling, so cases run side by side."""
    with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS), multiprocessing.get_context("spawn")) as pool:
        cases = {pool.submit(compare_generations, device, sizes, *case): case for case in sizes.generating}
        cases |= {pool.submit(compare_logits, device, sizes, *case): case for case in sizes.parity}
        for future in as_completed(cases):
            error = future.exception()
            yield from [{"case": cases[future], "error": repr(error), "passed": False}] if error else future.result()
