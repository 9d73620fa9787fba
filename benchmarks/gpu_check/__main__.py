"""The command: `python -m benchmarks.gpu_check`."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import jax

from benchmarks.gpu_check import parity, peer, placement, speed
from benchmarks.gpu_check.sizes import FULL, TOY, Sizes
from realizar_jax import RealizarError
from realizar_jax.placement.devices import describe_device, resolve_device

PARTS = ("parity", "bandwidth", "generation", "transformers", "kernels", "placement")


def results(device: jax.Device, sizes: Sizes, parts: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each part's rows as they are measured. Nothing else runs while one is being timed."""
    yield "machine", {"device": describe_device(device), "jax": jax.__version__, "python": sys.version.split()[0]}
    idle: tuple[list[Future[Any]], Iterable[dict[str, Any]]] = [], ()
    theirs, transformers = peer.start(device.platform, sizes) if "transformers" in parts else idle
    ours, generation = speed.start_generation(device, sizes) if "generation" in parts else idle
    if "parity" in parts:
        yield from (("parity", row) for row in parity.check(f"{device.platform}:{device.id}", sizes))
    wait(theirs + ours)
    timed = {
        "bandwidth": speed.bandwidth(device, sizes),
        "generation": generation,
        "transformers": transformers,
        "kernels": speed.kernels(device, sizes),
        "placement": placement.check(device, sizes),
    }
    yield from ((part, row) for part, rows in timed.items() if part in parts for row in rows)


def _shown(value: Any) -> str:
    return f"{value:{'.0f' if value >= 100 else '.3g'}}" if isinstance(value, float) else str(value)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description="Check a GPU, and time it.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="by default, all")
    parser.add_argument("--device", default="gpu", help="gpu, gpu:N or cpu")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the check itself")
    parser.add_argument(
        "--output", type=Path, default=Path("build/gpu_check.jsonl"), help="gets a line for each result"
    )
    options = parser.parse_args(arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves room for transformers.
    try:
        device = resolve_device(options.device)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        output = options.output.open("a", encoding="utf-8")
    except (RealizarError, OSError) as error:
        parser.error(str(error))

    start, failures = time.perf_counter(), 0
    with output:
        for part, row in results(device, TOY if options.toy else FULL, options.parts):
            failures += not row.get("passed", True)
            print(json.dumps({"part": part} | row), file=output, flush=True)
            cells = "  ".join(f"{name}={_shown(value)}" for name, value in row.items())
            print(f"{time.perf_counter() - start:4.0f} s  {part}: {cells}", flush=True)
    if failures:
        print(f"{failures} parity checks failed", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
