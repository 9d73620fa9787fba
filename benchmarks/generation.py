"""Batches, slots, long caches and drafts, beside the peers where they have them: `python -m benchmarks.generation`."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import llamacpp, machine, report
from benchmarks.cpu import positive
from benchmarks.model_files import random_gguf, smollm2_folder, smollm2_gguf
from benchmarks.process import observe

Rows = list[dict[str, str]]
SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = (4, 8, 32), 16, 32


def work(name: str, *arguments: object) -> Any:
    """One function of `generation_worker`, in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.generation_worker", name, json.dumps(arguments, default=str)]
    return json.loads(observe(command, machine.cores()).lines[-1])


def batches(path: Path, rounds: int) -> Rows:
    rates, cores = defaultdict(list), machine.cores()
    peer = [llamacpp.tool("llama-batched-bench"), "--model", path, "--threads", len(cores), "--output-format", "jsonl"]
    peer += ["-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", ",".join(map(str, SEQUENCES)), "--ctx-size", 8192]
    for _ in range(rounds):
        for count, rate in zip(SEQUENCES, work("batches", path, SEQUENCES, PROMPT_TOKENS, NEW_TOKENS), strict=True):
            rates[count, "ours"].append(rate)
        for flash in ("on", "off"):
            for line in observe([*peer, "--flash-attn", flash], cores).lines:
                if line.startswith("{"):
                    rates[json.loads(line)["pl"], flash].append(json.loads(line)["speed_tg"])
    medians = {key: statistics.median(values) for key, values in rates.items()}
    pairs = {count: (medians[count, "ours"], max(medians[count, "on"], medians[count, "off"])) for count in SEQUENCES}
    return [
        ratio_row(f"Total decode of {count}, tokens/s", *pair, "llama-batched-bench") for count, pair in pairs.items()
    ]


def many_prompts(count: int, sizes: Sequence[int]) -> Rows:
    """transformers gets its faster type, and batches of prompts with like limits."""
    folder = smollm2_folder()
    dtype = work("faster_dtype", folder)
    ours = work("many_prompts", smollm2_gguf("Q8_0"), count)
    theirs = {size: work("many_prompts_in_transformers", folder, count, dtype, size) for size in sizes}
    return [
        ratio_row(f"{count} prompts, tokens/s", ours, rate, f"transformers, {dtype}, batches of {size}")
        for size, rate in theirs.items()
    ]


def long_cache(path: Path, rounds: int) -> Rows:
    long, short = work("long_cache", path, 3 * rounds)
    return [ratio_row(f"{path.stem}: decode in a cache of 32,768, tokens/s", long, short, "a cache of 256")]


def long_prompt(path: Path) -> Rows:
    grown, total = work("long_prompt", path, 8192)
    return [
        ratio_row(
            "Prefill of 8,192: MB beyond weights and cache, less what was held before",
            grown / 1e6,
            total / 1e6,
            "the whole process",
        )
    ]


def drafts(rounds: int) -> Rows:
    found = work("drafts", smollm2_gguf("Q8_0"), 3 * rounds)
    return [ratio_row(f"Lookup, {task}, tokens/s", *rates, "no draft") for task, rates in found.items()]


def ratio_row(case: str, ours: float, other: float, against: str) -> dict[str, str]:
    row = {
        "Case": case,
        "Ours": f"{ours:.1f}",
        "Against": against,
        "Its figure": f"{other:.1f}",
        "Ratio": f"{ours / other:.2f}",
    }
    print(*row.values(), sep="  ", file=sys.stderr)
    return row


def main(argv: Sequence[str] | None = None) -> None:
    def large() -> Path:
        return random_gguf("qwen2.5-1.5b", "Q4_K_M")

    cases = {
        "batches": lambda: batches(large(), args.rounds),
        "many-prompts": lambda: many_prompts(args.prompts, args.peer_batches),
        "long-cache": lambda: long_cache(smollm2_gguf("Q8_0"), args.rounds) + long_cache(large(), args.rounds),
        "long-prompt": lambda: long_prompt(large()),
        "drafts": lambda: drafts(args.rounds),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases), help="what to measure")
    parser.add_argument("--rounds", type=positive, default=2, help="turns for each engine, but for many-prompts")
    parser.add_argument("--prompts", type=positive, default=256, help="for many-prompts")
    parser.add_argument(
        "--peer-batches", type=positive, nargs="+", default=[32, 64], help="sizes that transformers tries"
    )
    args = parser.parse_args(argv)
    rows = [row for name in args.cases for row in cases[name]()]
    print(f"{machine.processor_name()}, {len(machine.cores())} threads\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
