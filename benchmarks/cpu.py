"""Time realizar-jax, llama.cpp and transformers in turn, on the same weights and cores: `python -m benchmarks.cpu`."""

import argparse
import json
import platform
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import accuracy, llamacpp, machine, report
from benchmarks.bandwidth import measure_bandwidth
from benchmarks.engines import LLAMACPP, OURS, SETTINGS, TRANSFORMERS, Workload, measure
from benchmarks.model_files import random_gguf, smollm2_folder, smollm2_gguf

Case = Mapping[str, Callable[[], Path]]
"""For each engine that takes part, what makes its file."""

CASES: dict[str, Case] = {
    "1.5b-q4_k_m": dict.fromkeys((OURS, LLAMACPP), partial(random_gguf, "qwen2.5-1.5b", "Q4_K_M")),
    "smollm2-q4_k_m": dict.fromkeys((OURS, LLAMACPP), partial(smollm2_gguf, "Q4_K_M")),
    "smollm2-q8_0": dict.fromkeys((OURS, LLAMACPP), partial(smollm2_gguf, "Q8_0")),
    "smollm2-bf16": {OURS: smollm2_folder, LLAMACPP: partial(smollm2_gguf, "BF16"), TRANSFORMERS: smollm2_folder},
}


def benchmark(cases: Mapping[str, Case], work: Workload, rounds: int) -> dict[str, Any]:
    """Every engine runs once a round, so that a machine whose speed drifts treats them alike."""
    paths = {name: {engine: make() for engine, make in case.items()} for name, case in cases.items()}
    runs: dict[str, dict] = {name: defaultdict(list) for name in cases}
    bandwidth, start, others_at_start = 0.0, time.perf_counter(), machine.others_seconds(work.cores)
    for index in range(rounds):
        bandwidth = max(bandwidth, measure_bandwidth(work.cores))
        for name, files in paths.items():
            for engine, path in files.items():
                for setting in SETTINGS[engine]:
                    print(f"Round {index + 1} of {rounds}, {name}: {engine}, {setting}", file=sys.stderr)
                    runs[name][engine, setting].append(measure(engine, setting, path, work))
    others = max(0.0, machine.others_seconds(work.cores) - others_at_start)
    packages = ("realizar-jax", "jax", "llvmlite", "transformers", "torch")
    return {
        "processor": machine.processor_name(),
        "versions": {"Python": platform.python_version()}
        | {package: version(package) for package in packages}
        | {"llama.cpp": f"of llama-cpp-python {llamacpp.RELEASE}"},
        "workload": work._asdict(),
        "rounds": rounds,
        "bandwidth": bandwidth,
        "share_of_other_work": others / (len(work.cores) * (time.perf_counter() - start)),
        "cases": {name: report.summarise(runs[name], work, bandwidth) for name in cases},
    }


def main(argv: Sequence[str] | None = None) -> None:
    cores = machine.cores()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES), help="what to time")
    parser.add_argument("--prompt", type=positive, default=512, help="tokens to prefill")
    parser.add_argument("--decode", type=positive, default=128, help="tokens to decode")
    parser.add_argument("--rounds", type=positive, default=3, help="processes for each engine")
    parser.add_argument("--repeats", type=positive, default=3, help="timings in each process")
    parser.add_argument("--threads", type=positive, default=len(cores), help="cores that every engine is held to")
    parser.add_argument("--kl", type=Path, metavar="TEXT", help="also measure mean KL from float32 on this text file")
    parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"), help="where the figures go")
    args = parser.parse_args(argv)
    if args.threads > len(cores):
        parser.error(f"--threads is {args.threads}, and there are {len(cores)} cores")
    if args.kl and not args.kl.is_file():
        parser.error(f"there is no file {args.kl}")

    work = Workload(args.prompt, args.decode, args.repeats, cores[: args.threads])
    results = benchmark({name: CASES[name] for name in args.cases}, work, args.rounds)
    # Last, because it runs engines in this process, whose threads could then disturb a timing.
    results["mean_kl"] = accuracy.compare(args.kl) if args.kl else {}
    print(report.render(results))
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps(results, indent=1))
    print(f"Wrote {args.json}", file=sys.stderr)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


if __name__ == "__main__":
    main()
