"""Every family and every weight type beside llama.cpp, at a real width: `python -m benchmarks.breadth`."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import machine, report
from benchmarks.cpu import positive
from benchmarks.engines import LLAMACPP, OURS, SETTINGS, Workload, measure
from benchmarks.shapes import FAMILIES, shortened
from realizar_jax import Config
from realizar_jax.formats.ggml_types import GGML_IDS
from realizar_jax.loading.saving import write
from realizar_jax.loading.synthetic import random_weights
from realizar_jax.weights.formats import FORMATS

VOCAB_SIZE = 16_384
"""Keeps the output matrix to about its share of a model that has all its layers."""
CASES: dict[str, tuple[Config, str]] = {
    **{family: (shortened(*shape, VOCAB_SIZE), "Q4_K_M") for family, shape in FAMILIES.items()},
    **{name: (shortened(*FAMILIES["llama"], VOCAB_SIZE), name) for name in FORMATS if name in GGML_IDS},
}


def run_case(config: Config, weights: str, work: Workload, rounds: int) -> dict[str, Any]:
    """The engines take turns on one file of random weights, which is then deleted."""
    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        path = write(random_weights(config, weights), Path(folder, "model.gguf"))
        for _ in range(rounds):
            for engine in (OURS, LLAMACPP):
                for setting in SETTINGS[engine]:
                    runs[engine, setting].append(measure(engine, setting, path, work))
    return {"width": config.width, "layers": config.layers} | report.summarise(runs, work, bandwidth=float("inf"))


def _cells(name: str, case: dict[str, Any]) -> dict[str, str]:
    ours, ratios = case["rows"][0], case["ratios"][LLAMACPP]
    cells = {"Case": name, "Width": str(case["width"]), "Layers": str(case["layers"])}
    for title, figure in (("Prefill", "prefill_rate"), ("Decode", "decode_rate")):
        rate = ours[figure]["median"]
        cells |= {f"{title}, ours / llama.cpp": f"{rate:.0f} / {rate / ratios[figure]:.0f}"}
        cells |= {f"{title} ratio": f"{ratios[figure]:.2f}"}
    return cells | {"No kernel": ", ".join(name for name, by in ours["kernels"].items() if "reference" in by)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="what to time")
    parser.add_argument("--prompt", type=positive, default=256, help="tokens to prefill")
    parser.add_argument("--decode", type=positive, default=64, help="tokens to decode")
    parser.add_argument("--rounds", type=positive, default=1, help="processes for each engine")
    parser.add_argument("--repeats", type=positive, default=3, help="timings in each process")
    parser.add_argument("--json", type=Path, default=Path("build/breadth.json"), help="where the figures go")
    args = parser.parse_args(argv)

    work, cases = Workload(args.prompt, args.decode, args.repeats, machine.cores()), {}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    for name in args.cases:
        cases[name] = run_case(*CASES[name], work, args.rounds)
        print(*_cells(name, cases[name]).values(), sep="  ", file=sys.stderr)
        args.json.write_text(json.dumps({"processor": machine.processor_name(), "cases": cases}, indent=1))
    print(f"{machine.processor_name()}, {len(work.cores)} threads, in tokens/s\n")
    print(report.table([_cells(name, case) for name, case in cases.items()]))


if __name__ == "__main__":
    main()
