"""A roofline: how near each engine comes to the machine's limits, by how much arithmetic a byte of memory gets."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.results import Report, Result
from benchmarks.rows import LARGE
from realizar_jax.display import new_figure

_OURS, _THEIRS, _LIMIT = "#0072b2", "#d55e00", "#555555"
_SPAN = (2, 4000)
"""Of operations a byte."""
_CROWDED = 1.8
"""Points are at least this many times as far to the right as the last."""


def save_roofline(report: Report, path: Path) -> None:
    if not (results := _shown(report)):
        raise ValueError(f"the plot is of {LARGE.name} in {LARGE.weights}, and no row has its prefill or decode")
    figure = new_figure(7, 3.8)
    axes = figure.add_subplot(xscale="log", yscale="log", xlim=_SPAN)
    _draw_limits(axes, report)
    across = [result.cost.operations / result.cost.bytes for result in results]
    ours = [result.figure * result.cost.operations / 1e9 for result in results]
    theirs = [result.peer_figure * result.cost.operations / 1e9 for result in results]
    axes.vlines(across, theirs, ours, color="#bbbbbb", linewidth=1)
    axes.plot(across, ours, "o", color=_OURS, label="realizar-jax")
    axes.plot(across, theirs, "s", color=_THEIRS, label="llama.cpp")
    for result, x, y in zip(results, across, map(min, ours, theirs), strict=True):
        place = {"xytext": (0, -7), "textcoords": "offset points", "ha": "center", "va": "top"}
        axes.annotate(_label(result), (x, y), **place, fontsize=8)

    axes.set_ylim(min([report.limit("bandwidth") / 1e9, *ours, *theirs]) * 0.8, report.limit("int8") / 1e9 * 1.4)
    axes.set(xlabel="Operations for each byte read", ylabel="G operations/s")
    axes.set_title(f"{LARGE.name}, {LARGE.weights}", loc="left", fontsize=10)
    for axis, steps in ((axes.xaxis, (1, 3)), (axes.yaxis, (1, 2, 5))):
        axis.set_major_locator(LogLocator(subs=steps))
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "roofline"}):
        figure.savefig(path, facecolor="white", metadata={"Date": None})


def _draw_limits(axes: Axes, report: Report) -> None:
    bandwidth, text = report.limit("bandwidth") / 1e9, {"color": _LIMIT, "fontsize": 9, "textcoords": "offset points"}
    for kind, name, style in (("int8", "8-bit", "-"), ("float32", "float32", ":")):
        peak = report.limit(kind) / 1e9
        axes.plot([peak / bandwidth, _SPAN[1]], [peak, peak], style, color=_LIMIT, linewidth=1.2)
        axes.annotate(f"{name} peak, {peak:,.0f} G/s", (300, peak), xytext=(0, 4), ha="center", **text)
    slope = np.array([_SPAN[0], report.limit("int8") / 1e9 / bandwidth])
    axes.plot(slope, slope * bandwidth, color=_LIMIT, linewidth=1.2)
    middle = slope.prod() ** 0.5
    along = {"rotation": np.degrees(np.arctan(bandwidth)), "transform_rotates_text": True, "rotation_mode": "anchor"}
    axes.text(
        middle / 1.1,
        middle * bandwidth,
        f"memory, {bandwidth:.0f} GB/s",
        color=_LIMIT,
        fontsize=9,
        ha="center",
        **along,
    )


def _shown(report: Report) -> list[Result]:
    """The large model's rows, less those that would cover another."""
    shown: dict[float, Result] = {}
    for result in report.results:
        if result.cost and result.target.ratio and (result.model, result.weights) == (LARGE.name, LARGE.weights):
            across = result.cost.operations / result.cost.bytes
            if all(max(across / other, other / across) >= _CROWDED for other in shown):
                shown[across] = result
    return list(shown.values())


def _label(result: Result) -> str:
    if result.group == "prefill":
        return f"prefill\nof {result.arguments['tokens']}"
    return f"decode\nof {result.arguments.get('sequences', 1)}"
