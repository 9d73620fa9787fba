"""`python -m benchmarks.plans`: what `plan` says, beside the peak of a process that fills every row's context."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import realizar_jax as rj
from benchmarks.process import run

NEW_TOKENS = 16
CASES = (
    (("smollm2-135m", "Q8_0"), 1, 512, None),
    (("smollm2-135m", "Q8_0"), 16, 1024, None),
    (("qwen2.5-1.5b", "Q4_K_M"), 1, 2048, None),
    (("qwen2.5-1.5b", "Q4_K_M"), 8, 256, None),
    (("llama-3.2-1b", "BF16", 4), 1, 8192, None),
    (("gemma-2-2b", "Q4_K_M", 4), 64, 128, None),
    (("qwen3-30b-a3b", "Q4_K_M", 4), 4, 1024, None),
    (("qwen3.5-4b", "Q4_K_M", 8), 8, 256, None),
    (("llama-2-7b", "Q4_K_M"), 1, 512, None),
    (("llama-2-7b", "Q4_K_M"), 1, 512, 1.5e9),
)


def measure(source: Path | str, batch: int, context: int, **options: Any) -> dict[str, Any]:
    """In a new process, since a peak cannot be reset. With `weights`, the source is a preset."""
    command = sys.executable, "-m", "benchmarks.plans", json.dumps([str(source), batch, context, options])
    return json.loads(run("env", "JAX_ENABLE_COMPILATION_CACHE=false", *command))


def _generate(source: str, batch: int, context: int, options: dict[str, Any]) -> dict[str, Any]:
    plan = rj.plan(source, batch=batch, context=context, **options)
    model = (rj.random_model if "weights" in options else rj.load)(source, room_for=(batch, context), **options)
    prompts = np.random.default_rng(0).integers(0, model.config.vocab_size, (batch, context - NEW_TOKENS))
    found = rj.generate(model, prompts, max_new_tokens=NEW_TOKENS, eos=())
    if model.platform == "cpu":
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        peak = 1024 * int(status["VmHWM"].split()[0])
    else:
        peak = model.device.memory_stats()["peak_bytes_in_use"]
    return {
        "mode": plan.mode,
        "planned": plan.total,
        "peak": peak,
        "prefill_rate": found.stats.prefill_rate,
        "decode_rate": found.stats.decode_rate,
        "logprob": float(np.sum(found.logprobs)),
    }


def table() -> Iterator[str]:
    from benchmarks.model_files import random_gguf  # It imports torch, which the processes that are measured must not.

    yield "| Shape | Rows x tokens | Mode | Planned, MB | Peak, MB | Plan over peak |\n|---|--:|---|--:|--:|--:|"
    for shape, batch, context, budget in CASES:
        found = measure(random_gguf(*shape), batch, context, memory_budget=budget)
        name = f"{shape[0]}, {shape[1]}" + "".join(f", {layers} layers" for layers in shape[2:])
        sizes = " | ".join(f"{found[key] / 1e6:,.0f}" for key in ("planned", "peak"))
        yield f"| {name} | {batch} x {context:,} | {found['mode']} | {sizes} | {found['planned'] / found['peak']:.2f} |"


if __name__ == "__main__":
    for line in [json.dumps(_generate(*json.loads(sys.argv[1])))] if sys.argv[1:] else table():
        print(line, flush=True)
