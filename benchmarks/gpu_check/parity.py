"""Small random models on the device, against the same weights on the CPU's reference path."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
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

_PROMPT, _STEPS = 24, 4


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


def _compare(device: jax.Device, sizes: Sizes, family: str, weights: str) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, sizes.families[family].vocab_size, (3, _PROMPT + _STEPS), np.int32)
    mask = np.ones(tokens.shape, bool)
    mask[1, :5] = mask[2, _PROMPT - 7 : _PROMPT + 1] = False  # Padding on each side, and a row that skips a step.
    make = functools.partial(rj.random_model, sizes.families[family], weights=weights)
    reference, model = make(device="cpu", kernels="reference"), make(device=device)

    def results(model: rj.Model, precision: Any) -> dict[str, jax.Array]:
        model = model.with_options(precision=precision)
        return _logits(model, tokens, mask) | (_transformed(model, tokens, mask) if weights == "Q4_K_M" else {})

    truth, rounded = results(reference, "exact"), results(reference, "fast")
    fast_limit = max(FAST_FLOOR, FAST_MARGIN * max(_error(rounded[name], truth[name]) for name in truth))
    rows = []
    for precision, limit in (("exact", EXACT_LIMIT), ("fast", fast_limit)):
        errors = {name: _error(value, truth[name]) for name, value in results(model, precision).items()}
        passed = all(error <= limit for error in errors.values())
        rows.append(
            {"family": family, "weights": weights, "precision": precision, **errors, "limit": limit, "passed": passed}
        )
    return rows


def check(device: jax.Device, sizes: Sizes) -> Iterator[dict[str, Any]]:
    """Relative errors from the exact reference. Nearly all the time goes on compiling, so cases run side by side."""
    with ThreadPoolExecutor() as pool:
        for rows in pool.map(lambda case: _compare(device, sizes, *case), sizes.parity):
            yield from rows
