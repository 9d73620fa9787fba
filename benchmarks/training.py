"""A LoRA step on the packed model, beside PEFT's on the dense one: `python -m benchmarks.training`."""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, report
from benchmarks.cpu import positive
from benchmarks.model_files import smollm2_folder, smollm2_gguf
from benchmarks.process import observe

Rows = list[dict[str, str]]
SHAPES = ((4, 128), (2, 512))


def lora_steps(
    paths: Sequence[Path], folder: Path, shapes: Sequence[tuple[int, int]], rounds: int, steps: int = 3
) -> Rows:
    """The engines take turns, each in a process of its own on the same cores. Ratios above one are in our favour."""
    rows = []
    for batch, tokens in shapes:
        engines = [("peft", folder), *(("ours", path) for path in paths)]
        turns = [[_run(*engine, batch, tokens, steps) for engine in engines] for _ in range(rounds)]
        peft, *ours = (
            {key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in zip(*turns, strict=True)
        )
        for path, found in zip(paths, ours, strict=True):
            row = {
                "Case": f"{path.stem}, {batch} x {tokens} tokens",
                "Our step, ms": f"{1e3 * found['step']:.1f}",
                "PEFT's, ms": f"{1e3 * peft['step']:.1f}",
                "Ratio": f"{peft['step'] / found['step']:.2f}",
                "Our first step, s": f"{found['first']:.1f}",
                "Peak MB": f"{found['peak'] / 1e6:.0f} against {peft['peak'] / 1e6:.0f}",
                "First loss": f"{found['loss']:.3f} against {peft['loss']:.3f}",
            }
            print(*row.values(), sep="  ", file=sys.stderr)
            rows.append(row)
    return rows


def _run(*arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.training_worker", json.dumps(arguments, default=str)]
    seen = observe(command, machine.cores())
    return json.loads(seen.lines[-1]) | {"peak": seen.peak_bytes}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--weights", nargs="+", default=["Q8_0", "Q4_K_M"], help="the types of SmolLM2")
    parser.add_argument("--rounds", type=positive, default=2, help="turns for each engine")
    args = parser.parse_args(argv)
    rows = lora_steps([smollm2_gguf(weights) for weights in args.weights], smollm2_folder(), SHAPES, args.rounds)
    print(f"{machine.processor_name()}, {len(machine.cores())} threads\n\n{report.table(rows)}")


if __name__ == "__main__":
    main()
