"""The plots of a comparison. They hold only numbers and our own names, and no text of the user's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from realizar_jax import display
from realizar_jax.study.divergence import Divergence, SiteError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DESCRIPTION = "KL by position and by rank, and any errors by layer and site"
_MOST_POINTS = 1000
_LEAST_ERROR = 1e-7


def comparison(kl: np.ndarray, scored: range, sites: Sequence[SiteError], first: Divergence | None) -> "Figure":
    figure = display.new_figure(11, 7 if sites else 2.8)
    layout: Any = [["position", "rank"], ["layers", "sites"]] if sites else [["position", "rank"]]
    axes = figure.subplot_mosaic(layout, height_ratios=[2, 3][: len(layout)])
    axes["position"].set(title="KL by position", xlabel="position", ylabel="mean KL (nats)")
    axes["position"].locator_params("x", integer=True)
    _line(axes["position"], scored, kl.mean(0))
    ranks = np.unique(np.linspace(0, kl.size - 1, _MOST_POINTS).astype(int))
    axes["rank"].set(title="KL of each token, sorted", xlabel="percentile", ylabel="KL (nats)")
    _line(axes["rank"], 100 * (ranks + 1) / kl.size, np.sort(kl, axis=None)[ranks])
    if sites:
        _by_layer(axes["layers"], [site for site in sites if site.part == "output"])
        _by_site(axes["sites"], [site for site in sites if site.layer is not None], first)
    return figure


def _line(axes: Any, x: Any, y: Any, **style: Any) -> None:
    """On a logarithmic scale, where zero and NaN leave gaps."""
    y = np.asarray(y, float)
    shown = np.isfinite(y) & (y > 0)
    axes.plot(x, np.where(shown, y, np.nan), marker="." if len(y) < 100 else "", linewidth=1, **style)
    axes.grid(alpha=0.3)
    if shown.any():
        axes.set_yscale("log")
    elif not style:
        axes.text(0.5, 0.5, "not finite" if y.any() else "zero throughout", ha="center", transform=axes.transAxes)


def _by_layer(axes: Any, outputs: Sequence[SiteError]) -> None:
    for kind in ("accumulated", "alone"):
        _line(axes, [site.layer for site in outputs], [getattr(site, kind) for site in outputs], label=kind)
    axes.set(
        title="Error of each layer's output", xlabel="layer", ylabel="relative error", xlim=(-0.5, len(outputs) - 0.5)
    )
    axes.locator_params("x", integer=True)
    axes.legend()


def _by_site(axes: Any, sites: Sequence[SiteError], first: Divergence | None) -> None:
    """Layers of different kinds have different sites, and the longest list sets the order."""
    layers = [[site.part for site in sites if site.layer == layer] for layer in range((sites[-1].layer or 0) + 1)]
    parts = list(dict.fromkeys(part for layer in sorted(layers, key=len, reverse=True) for part in layer))
    grid = np.full((len(parts), len(layers)), np.nan)
    for site in sites:
        grid[parts.index(site.part), site.layer] = np.clip(np.nan_to_num(site.alone, nan=1), _LEAST_ERROR, 1)
    least = min(0.1, np.nanmin(grid, initial=1, where=grid > _LEAST_ERROR))
    image = axes.imshow(grid, aspect="auto", cmap="YlGnBu", norm="log", vmin=least, vmax=1, interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, label="relative error")
    for site in sites:
        if first and site.site == first.site:
            axes.plot(site.layer, parts.index(site.part), "o", color="red", markersize=14, fillstyle="none", mew=2)
    axes.set(title="Error of each site, alone" + " (ring: first divergence)" * bool(axes.lines), xlabel="layer")
    axes.set_yticks(range(len(parts)), parts, fontsize=8)
    axes.locator_params("x", integer=True)
