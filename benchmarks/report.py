"""From runs to figures, and from figures to tables."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.engines import OURS, Run, Workload

_RATIOS = {"prefill_rate": max, "decode_rate": max, "peak_bytes": min, "cold_first_token_seconds": min}
"""The figures that are compared, and how a peer's best setting is chosen for each."""


def summarise(runs: Mapping[tuple[str, str], Sequence[Run]], work: Workload, bandwidth: float) -> dict[str, Any]:
    """One case's figures for each engine and setting, and ours over each peer's best."""
    rows = [
        {"engine": engine, "setting": setting} | _figures(own, work, bandwidth)
        for (engine, setting), own in runs.items()
    ]

    def best(engine: str, figure: str) -> float:
        return _RATIOS[figure](row[figure]["median"] for row in rows if row["engine"] == engine)

    peers = [engine for engine, _ in runs if engine != OURS]
    ratios = {peer: {figure: best(OURS, figure) / best(peer, figure) for figure in _RATIOS} for peer in peers}
    return {"rows": rows, "ratios": ratios}


def _figures(runs: Sequence[Run], work: Workload, bandwidth: float) -> dict[str, Any]:
    prefills = [seconds for run in runs for seconds in run.prefill_seconds]
    decode_rate = _spread(work.new_tokens / seconds for run in runs for seconds in run.decode_seconds)
    read_rate = decode_rate["median"] * runs[0].weight_bytes
    return {
        "prefill_rate": _spread(work.prompt_tokens / seconds for seconds in prefills),
        "decode_rate": decode_rate,
        "weight_bytes": runs[0].weight_bytes,
        "decode_bytes_per_second": read_rate,
        "share_of_bandwidth": read_rate / bandwidth,
        "peak_bytes": _spread(run.peak_bytes for run in runs),
        "warm_first_token_seconds": _spread(prefills),
        "cold_first_token_seconds": _spread(run.cold_seconds for run in runs),
        "kernels": runs[0].kernels,
    }


def _spread(samples: Iterable[float]) -> dict[str, Any]:
    samples = list(samples)
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples), "samples": samples}


def render(report: Mapping[str, Any]) -> str:
    """The report as Markdown."""
    work = report["workload"]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    parts = [
        f"{report['processor']}, {len(work['cores'])} threads, reads memory at {report['bandwidth'] / 1e9:.1f} GB/s\n"
        f"{versions}\n"
        f"Prefill of {work['prompt_tokens']}, decode of {work['new_tokens']}: "
        f"median (least-most) of {report['rounds']} rounds of {work['repeats']}\n"
        f"Other work took {report['share_of_other_work']:.1%} of the cores. More than a little spoils the ratios."
    ]
    for name, case in report["cases"].items():
        parts += [f"## {name}", table([_cells(row) for row in case["rows"]]), _comparison(case)]
    if accuracy := report["mean_kl"]:
        rows = [{"Weights": name} | {by: f"{kl:.5f}" for by, kl in kls.items()} for name, kls in accuracy.items()]
        parts += ["## Mean KL from float32 on SmolLM2", table(rows)]
    return "\n\n".join(parts)


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    rate = "{median:.1f} ({min:.1f}-{max:.1f})".format_map
    return {
        "Engine": f"{row['engine']}, {row['setting']}",
        "Prefill tokens/s": rate(row["prefill_rate"]),
        "Decode tokens/s": rate(row["decode_rate"]),
        "GB/s": f"{row['decode_bytes_per_second'] / 1e9:.1f}",
        "Of bandwidth": f"{row['share_of_bandwidth']:.0%}",
        "Peak MB": f"{row['peak_bytes']['median'] / 1e6:.0f}",
        "First token, warm": f"{row['warm_first_token_seconds']['median']:.2f} s",
        "From start": f"{row['cold_first_token_seconds']['median']:.2f} s",
    }


def _comparison(case: Mapping[str, Any]) -> str:
    sentence = (
        "Ours over the best of {}: prefill {prefill_rate:.2f}x, decode {decode_rate:.2f}x, "
        "peak memory {peak_bytes:.2f}x, time from start {cold_first_token_seconds:.2f}x"
    )
    kernels = next(row["kernels"] for row in case["rows"] if row["engine"] == OURS)
    lines = [sentence.format(peer, **ratios) for peer, ratios in case["ratios"].items()]
    return "\n".join([*lines, "Our kernels: " + "; ".join(f"{served}: {name}" for served, name in kernels.items())])


def table(rows: Sequence[Mapping[str, str]]) -> str:
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    head = [{title: title for title in widths}, {title: "-" * width for title, width in widths.items()}]
    lines = (" | ".join(row[title].ljust(width) for title, width in widths.items()) for row in [*head, *rows])
    return "\n".join(f"| {line} |" for line in lines)
