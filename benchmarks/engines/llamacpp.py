"""llama.cpp's own tools, by their own clocks. The setting is that of flash attention."""

import json
import re
import tempfile
from pathlib import Path

from benchmarks import llamacpp, prompts
from benchmarks.engines import Call, Turn
from benchmarks.process import Observed, observe

_SMALLEST_CONTEXT = 256


def _run(tool: str, call: Call, *options: object) -> Observed:
    shared = ["--model", call.path, "--threads", len(call.cores), "--flash-attn", call.setting.removeprefix("flash ")]
    return observe([llamacpp.tool(tool), *shared, *options], call.cores)


def _bench(call: Call, *options: object) -> Turn:
    repeats = ["--repetitions", call.repeats, *([] if call.warm_up else ["--no-warmup"])]
    seen = _run("llama-bench", call, "--output", "jsonl", *repeats, *options)
    (line,) = seen.lines
    return Turn(json.loads(line)["samples_ts"], seen.peak_bytes, seen.first_seconds)


def prefill(call: Call, tokens: int) -> Turn:
    return _bench(call, "--n-prompt", tokens, "--n-gen", 0)


def decode(call: Call, tokens: int, sequences: int = 1, depth: int = 0) -> Turn:
    if sequences == 1:
        return _bench(call, "--n-prompt", 0, "--n-gen", tokens, "--n-depth", depth)
    work = ["-npp", 1, "-ntg", tokens, "-npl", ",".join([str(sequences)] * call.repeats)]
    room = sequences * max(_SMALLEST_CONTEXT, 1 + tokens)
    seen = _run("llama-batched-bench", call, "--output-format", "jsonl", "--ctx-size", room, *work)
    rates = [json.loads(line)["speed_tg"] for line in seen.lines if line.startswith("{")]
    return Turn(rates, seen.peak_bytes, seen.first_seconds)


def answer(call: Call, prompt: int, tokens: int) -> Turn:
    return _bench(call, "--n-prompt", 0, "--n-gen", 0, "-pg", f"{prompt},{tokens}")


def perplexity(call: Call, context: int, chunks: int, with_start_up: bool = False) -> Turn:
    with prompts.prose_file(context * chunks) as text, tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.txt")
        work = ["--file", text, "--ctx-size", context, "--chunks", chunks, "--no-warmup"]
        seen = _run("llama-perplexity", call, *work, "--log-file", log, "--log-timestamps")
        seconds = seen.seconds - (0 if with_start_up else start_up_seconds(log.read_text(errors="replace")))
    return Turn([context * chunks / seconds], seen.peak_bytes, seen.first_seconds)


def start_up_seconds(log: str) -> float:
    """When llama-perplexity began its first chunk, by its log's minutes, seconds and milliseconds."""
    minutes, seconds = re.search(r"(\d+)\.(\d+\.\d+)\.\d+ .*calculating perplexity", log).groups()
    return 60 * int(minutes) + float(seconds)
