"""A report as Markdown."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.results import Report, Result
from benchmarks.row import Table

type Cells = dict[str, str]
_TIMES = "\N{MULTIPLICATION SIGN}"
_DISTURBED = 0.03
"""A row says so if other work took more than this share of the cores."""


def render(report: Report) -> str:
    tables = {kind: [result for result in report.results if result.table is kind] for kind in Table}
    lines = {kind: [cells(result) for result in results] for kind, results in tables.items()}
    lines[Table.TARGETS] += _summary(tables[Table.TYPES])
    parts = [_heading(report)]
    parts += [f"## {kind.value}\n\n{table(rows)}" for kind, rows in lines.items() if rows]
    if report.mean_kl:
        rows = [{"Weights": name} | {by: f"{kl:.5f}" for by, kl in kls.items()} for name, kls in report.mean_kl.items()]
        parts.append(f"## Mean KL from float32 on SmolLM2\n\n{table(rows)}")
    return "\n\n".join(parts)


def _heading(report: Report) -> str:
    results = report.results
    lines = [f"{report.machine}. {', '.join(f'{name} {version}' for name, version in report.versions.items())}."]
    if report.limits:
        bandwidth, bytewise, floating = (report.limit(name) / 1e9 for name in ("bandwidth", "int8", "float32"))
        least, most = (pick(limits["bandwidth"] for limits in report.limits) / 1e9 for pick in (min, max))
        lines.append(
            f"The cores read memory at {bandwidth:.1f} GB/s (from {least:.1f} to {most:.1f}). They do "
            f"{bytewise:.0f} G operations/s in 8 bits, and {floating:.0f} G in float32."
        )
    if seconds := sum(result.seconds for result in results):
        others = sum(result.seconds * result.share_of_other_work for result in results) / seconds
        verdicts = Counter(result.holds for result in results)
        if targets := verdicts[True] + verdicts[False]:
            lines.append(f"{verdicts[True]} of {targets} targets hold.")
        lines.append(
            f"The rows took {seconds / 60:.0f} minutes with seed {report.seed}, "
            f"and other work took {others:.1%} of the cores."
        )
    return "\n".join(lines)


def cells(result: Result) -> Cells:
    found = {"Work": result.title, "Model": f"{result.model}, {result.weights}"}
    if result.error:
        return found | {"Target": _target(result), "Holds": "**failed**"}
    unit = "" if result.measure.more_is_better else f" {result.measure.unit}"
    ratio = _ratio(result) + ("" if result.uncertainty is None else f" ±{result.uncertainty:.0%}")
    holds = [{True: "yes", False: "**no**", None: ""}[result.holds]]
    if result.share_of_other_work > _DISTURBED:
        holds.append(f"other work took {result.share_of_other_work:.0%}")
    return found | {
        "Ours": _number(result.figure) + unit,
        "Peer": result.peer,
        "Its figure": _number(result.peer_figure) + unit,
        "Ratio": ratio,
        "Of bandwidth": "" if result.target.share is None else f"{math.floor(100 * result.share)}%",
        "Target": _target(result),
        "Holds": "; ".join(filter(None, holds)),
    }


def _ratio(result: Result) -> str:
    """Rounded against us, so that a near miss does not read as its target."""
    return f"**{(math.floor if result.measure.more_is_better else math.ceil)(100 * result.ratio) / 100:.2f}{_TIMES}**"


def _target(result: Result) -> str:
    ratio, share = result.target
    bound = "" if result.measure.more_is_better else "at most "
    return " or ".join(filter(None, [ratio and f"{bound}{ratio:g}{_TIMES}", share and f"{share:.0%} of bandwidth"]))


def _summary(types: Sequence[Result]) -> list[Cells]:
    """One line for each work, over all the types."""
    lines = []
    for title in dict.fromkeys(result.title for result in types):
        results = [result for result in types if result.title == title]
        held = sum(bool(result.holds) for result in results)
        line = {"Work": title, "Model": f"{len(results)} weight types"}
        if timed := [result for result in results if not result.error]:
            worst, middle = min(timed, key=lambda each: each.ratio), statistics.median(each.ratio for each in timed)
            line["Peer"] = "llama.cpp"
            line["Ratio"] = (
                f"median **{math.floor(100 * middle) / 100:.2f}{_TIMES}**, worst {_ratio(worst)} ({worst.weights})"
            )
        usual = statistics.mode(map(_target, results))
        line["Target"] = "; ".join(
            [usual, *(f"{each.weights}: {_target(each)}" for each in results if _target(each) != usual)]
        )
        lines.append(line | {"Holds": "yes" if held == len(results) else f"**no**: {held} of {len(results)}"})
    return lines


def _number(value: float) -> str:
    return f"{value:,.{(value < 100) + (value < 10)}f}"


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Columns with nothing in them are left out."""
    titles = [title for title in max(rows, key=len) if any(row.get(title) for row in rows)]
    lines = [titles, ["---"] * len(titles), *([row.get(title, "") for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
