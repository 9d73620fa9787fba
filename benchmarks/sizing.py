"""`python -m benchmarks.sizing`: what XLA compiles for a 70B model on H100s that are not here, beside its plan."""

from collections.abc import Iterator

import jax
import numpy as np

import realizar_jax as rj
from benchmarks.cards import absent_cards
from benchmarks.outlines import compiled_steps, outlined_model
from realizar_jax.loading.presets import PRESETS

PRESET, CONTEXT, CARDS_A_HOST = "llama-3.3-70b", 8192, 8
BUDGET = 0.9 * 0.75 * 80e9  # JAX takes three quarters of a card, unless it is told otherwise.
CASES = (
    ("Q4_K_M", {"model": 8}, 32),
    ("BF16", {"model": 8}, 32),
    ("Q4_K_M", {"data": 2, "model": 8}, 64),
    ("BF16", {"model": 16}, 32),
)


def row(weights: str, sizes: dict[str, int], batch: int) -> str:
    hosts = int(np.prod(list(sizes.values()))) // CARDS_A_HOST
    plan = rj.plan(
        PRESET, weights=weights, batch=batch, context=CONTEXT, device="gpu", mesh=sizes, memory_budget=BUDGET
    )
    with absent_cards("sm_90", hosts * CARDS_A_HOST) as devices:
        mesh = jax.sharding.Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))
        model = outlined_model(PRESETS[PRESET], weights, jax.NamedSharding(mesh, jax.P()))
        memories = [program.memory_analysis() for program in compiled_steps(model, batch, CONTEXT).values()]
    cache, scratch = (max(getattr(each, f"{part}_size_in_bytes") for each in memories) for part in ("alias", "temp"))
    held = max(each.argument_size_in_bytes for each in memories)
    gigabytes = (f"{size / 1e9:.1f}" for size in (held - cache, cache, scratch, held + scratch, plan.total))
    return f"| {hosts} | `{sizes}` | {weights} | {batch} | {' | '.join(gigabytes)} | {plan.largest_batch} |"


def table() -> Iterator[str]:
    yield "| Hosts | Mesh | Type | Rows | Weights | Cache | Scratch | In all | `plan` | Its largest batch |"
    yield "|--:|---|---|--:|--:|--:|--:|--:|--:|--:|"
    yield from (row(*case) for case in CASES)


if __name__ == "__main__":
    for line in table():
        print(line, flush=True)
