"""Statistics of every site in one pass, and where values first stop being finite."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from realizar_jax import display
from realizar_jax.generation.prompts import as_ragged, pad
from realizar_jax.generation.steps import for_prompts
from realizar_jax.model import inputs
from realizar_jax.model.cache import init_cache
from realizar_jax.model.capture import Capture
from realizar_jax.model.editing import Edits
from realizar_jax.model.forward import forward
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.sites import Patterns, Site, as_patterns, matching
from realizar_jax.model.values import refuse_tracing
from realizar_jax.study.setups import Setup, setup_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOKENS_AT_ONCE = 512  # Of each row. This bounds the attention weights and the logits that are held.
_PLOTTED = ("attention.out", "mlp.hidden", "mlp.out", "output")


class Statistics(NamedTuple):
    """Of one site's real tokens. The first four are of the finite values, and NaN if there are none."""

    min: float
    max: float
    mean: float
    std: float
    nan: int
    inf: int
    zero: int
    values: int


class Fault(NamedTuple):
    site: str
    row: int
    position: int


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Mapping[str, Statistics]):
    """Maps each site's name to its `Statistics`, in the order that the model computes them."""

    statistics: dict[str, Statistics]
    first_non_finite: Fault | None
    """The first site with a NaN or an infinity, and its earliest such token."""
    setup: Setup

    def __getitem__(self, site: str) -> Statistics:
        return self.statistics[site]

    def __iter__(self) -> Iterator[str]:
        return iter(self.statistics)

    def __len__(self) -> int:
        return len(self.statistics)

    def to_dict(self) -> dict[str, Any]:
        fault = self.first_non_finite and self.first_non_finite._asdict()
        return {"first_non_finite": fault, **self.setup._asdict(), "sites": self._rows()}

    def to_frame(self) -> Any:
        return display.data_frame(self._rows(), "site")

    def plot(self) -> "Figure":
        """The size of the largest and of the typical value, layer by layer."""
        parts: dict[str, dict[int, Statistics]] = defaultdict(dict)
        for name, statistics in self.items():
            if name.startswith("layers."):
                _, layer, part = name.split(".", 2)
                parts[part][int(layer)] = statistics
        figure = display.new_figure(9, 3.2)
        largest, spread = figure.subplots(1, 2, sharex=True)
        for part in [part for part in _PLOTTED if part in parts] or parts:
            layers, rows = list(parts[part]), parts[part].values()
            largest.plot(layers, [max(-row.min, row.max) for row in rows], ".-", label=part)
            spread.plot(layers, [row.std for row in rows], ".-")
        for axes, title in ((largest, "Largest magnitude"), (spread, "Standard deviation")):
            axes.set(title=title, xlabel="layer")
            axes.set_yscale("symlog", linthresh=1e-3)
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.grid(alpha=0.3)
        if parts:
            figure.legend(loc="outside right upper")
        return figure

    def _rows(self) -> list[dict[str, Any]]:
        return [{"site": name, **statistics._asdict()} for name, statistics in self.items()]

    def _fields(self) -> dict[str, object]:
        fault = self.first_non_finite
        verdict = f"{fault.site}, row {fault.row}, position {fault.position}" if fault else "none"
        return {"model": self.setup, "first non-finite": verdict}

    def __repr__(self) -> str:
        rows = [("site", *Statistics._fields), *(map(display.as_text, row.values()) for row in self._rows())]
        width = max(map(len, self), default=0)
        lines = (f"{site:{width}}" + "".join(f"{cell:>12}" for cell in cells) for site, *cells in rows)
        return "\n".join([*lines, "", display.fields_text(self._fields())])

    def _repr_html_(self) -> str:
        plot = display.plot_if_possible(self.plot, "The size of the activations in each layer")
        sites = display.folded(f"{len(self)} sites", display.table(self._rows()))
        return display.fields_table(self._fields(), "Trace") + plot + sites


def trace(
    model: Model,
    tokens: Any,
    *,
    mask: Any = None,
    sites: Patterns = "*",
    edits: Edits = (),
    cache_dtype: DTypeLike | None = None,
) -> Trace:
    """Run one list of ids, or several, or an array with a `mask`. Each site is reduced on the device."""
    check_model(model)
    refuse_tracing("trace", "forward(..., capture=Capture(..., reduce=))", model, tokens, mask, edits)
    model, chosen = model.with_edits(edits), matching(model.config, patterns := as_patterns(sites))
    one_row = mask is None and not (np.iterable(tokens) and np.ndim(next(iter(tokens), 0)))
    rows = as_ragged([tokens] if one_row else tokens, mask, model.config.vocab_size, "row")
    lengths = np.array(list(map(len, rows)), np.int32)
    inputs.check_chosen(model.edits, lengths)
    if (longest := int(lengths.max())) > _TOKENS_AT_ONCE:
        model = for_prompts(model, np.arange(len(rows)), lengths)
    width, cache = min(longest, _TOKENS_AT_ONCE), init_cache(model, len(rows), longest, dtype=cache_dtype)
    pieces = []
    for start in range(0, longest, width):
        ids, real = pad([row[start : start + width] for row in rows], width)
        output = forward(model, ids, cache, mask=real, logits="none", capture=Capture(patterns, reduce=_by_token))
        cache = output.cache
        pieces.append(jax.device_get(output.captured))

    statistics, fault, real = {}, None, np.arange(len(pieces) * width) < lengths[:, None]
    for name, site in chosen.items():
        found = np.concatenate([piece[name] for piece in pieces], 1, dtype=np.float64)
        statistics[name] = _combined(found[real], site, lengths)
        if fault is None and (statistics[name].nan or statistics[name].inf):
            position, row = np.argwhere((found[..., 4:6].any(-1) & real).T)[0].tolist()
            fault = Fault(name, row, position)
    return Trace(statistics, fault, setup_of(model, cache_dtype))


@jax.jit
def _by_token(x: jax.Array) -> jax.Array:
    """The fields of `Statistics` for each token, along a last axis."""
    x = jax.lax.collapse(x, 2).astype(jnp.float32)
    finite = jnp.isfinite(x)
    low, high = x.min(-1, where=finite, initial=jnp.inf), x.max(-1, where=finite, initial=-jnp.inf)
    unit = jnp.maximum(-low, high).clip(1e-30, 1e30)  # Squares of large values would overflow.
    scaled = x / unit[..., None]
    mean, std = scaled.mean(-1, where=finite) * unit, scaled.std(-1, where=finite) * unit
    counts = (jnp.sum(kind, -1, jnp.float32) for kind in (jnp.isnan(x), jnp.isinf(x), x == 0, jnp.ones_like(x)))
    return jnp.stack([low, high, mean, std, *counts], -1)


def _combined(tokens: np.ndarray, site: Site, lengths: np.ndarray) -> Statistics:
    low, high, mean, std = tokens[:, :4].T
    nan, inf, zero, values = map(int, tokens[:, 4:].sum(0))
    finite = tokens[:, 7] - tokens[:, 4] - tokens[:, 5]
    if None in site.shape:  # A short row has fewer keys. The zeros in their place are padding.
        real = math.prod(filter(None, site.shape)) * int((lengths.astype(np.int64) ** 2).sum())
        zero, values = zero - (values - real), real
    if not finite.any():
        return Statistics(math.nan, math.nan, math.nan, math.nan, nan, inf, zero, values)
    first, second = (float(np.nansum(finite * moment)) / (values - nan - inf) for moment in (mean, std**2 + mean**2))
    spread = math.sqrt(max(second - first**2, 0))
    return Statistics(float(low.min()), float(high.max()), first, spread, nan, inf, zero, values)
