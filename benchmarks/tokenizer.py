"""How long a GGUF tokenizer of Qwen's size takes to load, beside `import jax`: `python -m benchmarks.tokenizer`."""

import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.process import run
from realizar_jax.formats.gguf import write_gguf

MERGES = 150_000
RUNS = 7

# Each run is a new process, which times one after the other.
_RUN = """
import json, sys, time

def timed(action):
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return time.perf_counter() - wall, time.process_time() - cpu

importing = timed(lambda: __import__("jax"))
from realizar_jax import load_tokenizer
print(json.dumps([importing, timed(lambda: load_tokenizer(sys.argv[1]).encode("Why is the sky blue?"))]))
"""


def write_vocabulary(path: Path) -> None:
    """Random merges of the byte alphabet, which make tokens of 7 letters on average, and some control tokens."""
    choose = random.Random(0)
    tokens = sorted(ByteLevel.alphabet())
    merges: dict[str, str] = {}
    while len(merges) < MERGES:
        left, right = choose.choice(tokens), choose.choice(tokens[:1000])
        if left + right not in merges and len(left + right) <= 10:
            merges[left + right] = f"{left} {right}"
            tokens.append(left + right)
    controls = [f"<|control_{index}|>" for index in range(300)]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens + controls, "merges": list(merges.values())}
    keys["token_type"] = np.array([1] * len(tokens) + [3] * len(controls), np.int32)
    with path.open("wb") as file:
        write_gguf(file, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, [])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocabulary.gguf"
        write_vocabulary(path)
        runs = [json.loads(run(sys.executable, "-c", _RUN, path)) for _ in range(RUNS)]
    print(f"Medians of {RUNS} runs, with {MERGES:,} merges\n")
    print("| Clock | `import jax` | Load and first encode | Ratio |\n|---|---|---|---|")
    for column, clock in enumerate(("Wall", "CPU")):
        importing, loading = (statistics.median(times[part][column] for times in runs) for part in (0, 1))
        print(f"| {clock} | {importing:.2f} s | {loading:.2f} s | {loading / importing:.2f} |")


if __name__ == "__main__":
    main()
