"""One timed run of an engine, in a new process that has ended by the time the next one starts."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks import llamacpp
from benchmarks.process import observe

OURS, LLAMACPP, TRANSFORMERS = "realizar-jax", "llama.cpp", "transformers"
SETTINGS = {
    OURS: ("fast",),
    LLAMACPP: ("flash on", "flash off"),
    TRANSFORMERS: ("float32", "bfloat16"),
}
"""We run with our defaults. A peer runs with each setting that might be its best."""


class Workload(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    repeats: int
    cores: list[int]


@dataclass(frozen=True, kw_only=True)
class Run:
    prefill_seconds: list[float]
    decode_seconds: list[float]
    cold_seconds: float
    """From the start of the process to the first token after the prompt."""
    peak_bytes: int
    weight_bytes: int
    kernels: dict[str, str] = field(default_factory=dict)


def measure(engine: str, setting: str, path: Path, work: Workload) -> Run:
    if engine == LLAMACPP:
        return _llama_bench(setting.removeprefix("flash "), path, work)
    counts = (work.prompt_tokens, work.new_tokens, work.repeats)
    seen = observe([sys.executable, "-m", "benchmarks.worker", engine, path, setting, *counts], work.cores)
    return Run(**json.loads(seen.lines[-1]), cold_seconds=seen.first_line_seconds, peak_bytes=seen.peak_bytes)


def _llama_bench(flash: str, path: Path, work: Workload) -> Run:
    command = [llamacpp.tool("llama-bench"), "--model", path, "--threads", len(work.cores), "--flash-attn", flash]
    command += ["--n-prompt", work.prompt_tokens, "--output", "jsonl"]
    cold = observe([*command, "--n-gen", 0, "--repetitions", 1, "--no-warmup"], work.cores)
    warm = observe([*command, "--n-gen", work.new_tokens, "--repetitions", work.repeats], work.cores)
    prefill, decode = map(json.loads, warm.lines)
    return Run(
        prefill_seconds=[nanoseconds / 1e9 for nanoseconds in prefill["samples_ns"]],
        decode_seconds=[nanoseconds / 1e9 for nanoseconds in decode["samples_ns"]],
        cold_seconds=cold.first_line_seconds,
        peak_bytes=warm.peak_bytes,
        weight_bytes=decode["model_size"],
    )
