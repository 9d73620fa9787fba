"""What capture, steering, perplexity and comparison cost, beside the peers: `python -m benchmarks.studies`."""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks import llamacpp, machine, report
from benchmarks.cpu import positive
from benchmarks.generation import ratio_row
from benchmarks.model_files import random_gguf, smollm2_folder, smollm2_gguf
from benchmarks.process import Observed, observe

Rows = list[dict[str, str]]
_CHARACTERS_A_TOKEN = 6  # More than enough. Both engines tokenise the whole file, so it should not be far longer.


def _observe(name: str, *arguments: object) -> Observed:
    """One function of `studies_worker`, in a process of its own."""
    command = [sys.executable, "-m", "benchmarks.studies_worker", name, json.dumps(arguments, default=str)]
    return observe(command, machine.cores())


def _work(name: str, *arguments: object) -> Any:
    return json.loads(_observe(name, *arguments).lines[-1])


def capture(path: Path, prefill: int = 512, new_tokens: int = 32, repeats: int = 7) -> Rows:
    seconds = _work("capture", path, prefill, new_tokens, repeats)
    return [
        ratio_row(
            f"{path.stem}: `{call}` of {count} tokens with every layer's output, ms",
            1e3 * seconds[f"{call}, captured"],
            1e3 * seconds[call],
            "no capture",
        )
        for call, count in (("forward", prefill), ("generate", new_tokens))
    ]


def hooks(path: Path, folder: Path, rounds: int, new_tokens: int = 32, strengths: int = 64) -> Rows:
    """Each call reads its prompt too. transformers gets the faster of its types in each case."""
    taken = defaultdict(list)
    for _ in range(rounds):
        runs = {"ours": _work("hooks", path, new_tokens, strengths, 3)}
        for dtype in ("float32", "bfloat16"):
            runs[dtype] = _work("hooks_in_transformers", folder, dtype, new_tokens, strengths, 1)
        for engine, cases in runs.items():
            for case, seconds in cases.items():
                taken[engine, case].append(seconds)

    def row(title: str, case: str, tokens: int) -> dict[str, str]:
        theirs, dtype = min(
            (statistics.median(taken[each, case.split()[-1]]), each) for each in ("float32", "bfloat16")
        )
        ours = statistics.median(taken["ours", case])
        return ratio_row(
            f"{path.stem}: {title}, tokens/s", tokens / ours, tokens / theirs, f"transformers, {dtype}, hooks"
        )

    return [
        row("generating with every layer's output", "capture", new_tokens),
        row(f"{strengths} steering strengths, one for each row", "sweep", strengths * new_tokens),
        row(f"{strengths} steering strengths, by `vmap`", "mapped sweep", strengths * new_tokens),
    ]


def perplexity(path: Path, rounds: int, context: int = 512, chunks: int = 8) -> Rows:
    """llama-perplexity gets the faster of flash attention on and off. Our command has its compile cache filled."""
    taken, cores = defaultdict(list), machine.cores()
    with tempfile.TemporaryDirectory() as folder:
        text, log = Path(folder) / "text.txt", Path(folder) / "log.txt"
        words = " ".join(" ".join(topics.values()).split())
        text.write_text(words[: _CHARACTERS_A_TOKEN * context * chunks], encoding="utf-8")
        ours = [sys.executable, "-m", "realizar_jax", "perplexity", path, text, "--device", "cpu"]
        ours += ["--context", context, "--chunks", chunks]
        peer = [llamacpp.tool("llama-perplexity"), "--model", path, "--file", text, "--threads", len(cores)]
        peer += ["--ctx-size", context, "--chunks", chunks, "--no-warmup", "--log-file", log, "--log-timestamps"]
        observe(ours, cores)
        for _ in range(rounds):
            taken["ours", "call"].append(_work("perplexity", path, text, context, chunks))
            taken["ours", "command"].append(_wall_seconds(ours))
            for flash in ("on", "off"):
                taken[flash, "command"].append(whole := _wall_seconds([*peer, "--flash-attn", flash]))
                taken[flash, "call"].append(whole - start_up_seconds(log.read_text(errors="replace")))
    rates = {key: context * chunks / statistics.median(seconds) for key, seconds in taken.items()}
    return [
        ratio_row(
            f"{path.stem}: perplexity of {chunks} chunks of {context}, {title}, tokens/s",
            rates["ours", case],
            max(rates["on", case], rates["off", case]),
            "llama-perplexity",
        )
        for case, title in (("call", "without start-up"), ("command", "as a whole command"))
    ]


def start_up_seconds(log: str) -> float:
    """When llama-perplexity began its first chunk, by its log's minutes, seconds and milliseconds."""
    minutes, seconds = re.search(r"(\d+)\.(\d+\.\d+)\.\d+ .*calculating perplexity", log).groups()
    return 60 * int(minutes) + float(seconds)


def _wall_seconds(command: Sequence[object]) -> float:
    start = time.perf_counter()
    observe(command, machine.cores())
    return time.perf_counter() - start


def compare_memory(many: int = 100_000, few: int = 10_000, layers: int = 2, vocabulary: int = 8192) -> Rows:
    """The model is small, so that whatever grows with the tokens is a large share of the peak."""
    long, short = (_observe("compare", layers, vocabulary, count).peak_bytes / 1e6 for count in (many, few))
    shape = f"SmolLM2's width, {layers} layers, {vocabulary:,} ids"
    return [ratio_row(f"{shape}: `compare` of {many:,} tokens, peak MB", long, short, f"{few:,} tokens")]


def main(argv: Sequence[str] | None = None) -> None:
    cases = {
        "capture-smollm2": lambda: capture(smollm2_gguf("Q8_0"), repeats=15),
        "capture-1.5b": lambda: capture(random_gguf("qwen2.5-1.5b", "Q4_K_M"), repeats=5),
        "hooks": lambda: hooks(smollm2_gguf("Q8_0"), smollm2_folder(), args.rounds),
        "perplexity-q8_0": lambda: perplexity(smollm2_gguf("Q8_0"), args.rounds),
        "perplexity-q4_k_m": lambda: perplexity(smollm2_gguf("Q4_K_M"), args.rounds),
        "compare-memory": compare_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases), help="what to measure")
    parser.add_argument("--rounds", type=positive, default=1, help="turns for each engine, where there is a peer")
    args = parser.parse_args(argv)
    rows = [row for name in args.cases for row in cases[name]()]
    print(f"{machine.processor_name()}, {len(machine.cores())} threads\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
