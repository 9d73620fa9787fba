"""What a comparison found, as numbers, tables and a page."""

import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from realizar_jax import display
from realizar_jax.errors import InputError
from realizar_jax.study import plots
from realizar_jax.study.corpus import Corpus, exp_of_mean, mean_and_error, spelling
from realizar_jax.study.divergence import Divergence, SiteError
from realizar_jax.study.setups import Setup
from realizar_jax.study.tallies import Scores
from realizar_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PERCENTILES = (50, 90, 95, 99, 99.9)
_WORST_TOKENS, _PRECEDING_TOKENS = 10, 8
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>Comparison</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0 }
th, td { padding: .2em .8em; border-bottom: 1px solid #ddd; white-space: pre-wrap; vertical-align: top }
summary { cursor: pointer; margin: .5em 0 }
</style></head><body><h1>Comparison</h1>%s</body></html>
"""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison:
    """KL is KL(reference || candidate) in nats. A token whose logits are NaN makes every figure of it NaN."""

    reference: Setup
    candidate: Setup
    corpus: Corpus
    path: str
    scores: Scores
    """Arrays `[chunks, scored]`. The last token of a whole prompt has a KL but no loss."""
    sites: dict[str, SiteError]
    """In order of computation. Empty if only logits were compared."""
    divergence: Divergence | None
    settings: dict[str, tuple[Any, Any]]
    """The fields in which two of our models' configs differ: the reference's value, then the candidate's."""
    notes: tuple[str, ...]
    tokenizer: Tokenizer | None

    @property
    def mean_kl(self) -> float:
        return mean_and_error(self.scores.kl)[0]

    @property
    def kl_standard_error(self) -> float:
        return mean_and_error(self.scores.kl)[1]

    @property
    def kl_percentiles(self) -> dict[float, float]:
        with np.errstate(invalid="ignore"):
            return dict(zip(_PERCENTILES, np.percentile(self.scores.kl, _PERCENTILES).tolist(), strict=True))

    @property
    def max_kl(self) -> float:
        return float(self.scores.kl.max())

    @property
    def top_agreement(self) -> float:
        """The share of tokens after which both sides find the same one likeliest."""
        return float(self.scores.same_top.mean())

    @property
    def reference_perplexity(self) -> float:
        return exp_of_mean(self.scores.reference_loss)[0]

    @property
    def candidate_perplexity(self) -> float:
        return exp_of_mean(self.scores.candidate_loss)[0]

    @property
    def perplexity_ratio(self) -> float:
        """The candidate's over the reference's."""
        return self._ratio[0]

    @property
    def _ratio(self) -> tuple[float, float]:
        with np.errstate(invalid="ignore"):
            return exp_of_mean(self.scores.candidate_loss - self.scores.reference_loss)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the values for each token, in plain types."""
        figures = ("mean_kl", "kl_standard_error", "kl_percentiles", "max_kl", "top_agreement")
        figures_of_loss = ("reference_perplexity", "candidate_perplexity", "perplexity_ratio")
        return {
            "reference": self.reference._asdict(),
            "candidate": self.candidate._asdict(),
            **self.corpus.to_dict(),
            "path": self.path,
            **{name: getattr(self, name) for name in (*figures, *figures_of_loss)},
            "perplexity_ratio_standard_error": self._ratio[1],
            "divergence": self.divergence and self.divergence._asdict(),
            "settings": self._settings_in_brief,
            "notes": list(self.notes),
            "worst_tokens": self._worst_tokens(),
            "sites": [site._asdict() for site in self.sites.values()],
        }

    def to_frame(self, of: str = "sites") -> Any:
        """A DataFrame with a row for each of the "sites", or for each of the scored "tokens"."""
        if of == "sites":
            columns = {name: [getattr(site, name) for site in self.sites.values()] for name in SiteError._fields}
            return display.data_frame(columns, "site").astype({"layer": "Int64"})
        if of != "tokens":
            raise InputError(f"there are frames of 'sites' and of 'tokens', not of {of!r}")
        scored, (chunks, places) = self.corpus.scored, np.indices(self.scores.kl.shape)
        arrays = {"chunk": chunks, "position": places + scored.start, "token": self.corpus.rows[:, scored]}
        for name, values in self.scores._asdict().items():
            lacking = len(scored) - values.shape[1]
            arrays[name] = np.pad(values, [(0, 0), (0, lacking)], constant_values=np.nan) if lacking else values
        return display.data_frame({name: values.ravel() for name, values in arrays.items()})

    def plot(self) -> "Figure":
        """KL by position and by rank, and the error of each layer and site."""
        return plots.comparison(self.scores.kl, self.corpus.scored, list(self.sites.values()), self.divergence)

    def to_html(self) -> str:
        """A page that needs no other file."""
        return _PAGE % self._html(display.figure_html(self.plot(), plots.DESCRIPTION))

    def _repr_html_(self) -> str:
        return self._html(display.plot_if_possible(self.plot, plots.DESCRIPTION), every_site=False)

    def __repr__(self) -> str:
        return display.fields_text(self._fields())

    def _html(self, image: str, every_site: bool = True) -> str:
        parts = [display.fields_table(self._fields()), image]
        parts.append(display.folded("The tokens with the highest KL", display.table(self._worst_tokens())))
        if listed := [site._asdict() for site in self.sites.values() if every_site or site.layer == self._layer]:
            parts.append(display.folded("Every site" if every_site else "Sites around it", display.table(listed)))
        return "".join(parts)

    @property
    def _settings_in_brief(self) -> dict[str, list[str]]:
        def brief(value: Any) -> str:
            return f"{value:g}" if isinstance(value, float) else textwrap.shorten(str(value), 60)

        return {name: list(map(brief, pair)) for name, pair in self.settings.items()}

    @property
    def _layer(self) -> int | None:
        """Where the sides diverge, or -1."""
        return self.sites[self.divergence.site].layer if self.divergence else -1

    def _fields(self) -> dict[str, object]:
        percentiles = ", ".join(f"{share}%: {kl:.3g}" for share, kl in self.kl_percentiles.items())
        ratio, error = self._ratio
        perplexities = f"{self.reference_perplexity:.4f} to {self.candidate_perplexity:.4f}"
        fields: dict[str, object] = {}
        for role, setup in (("reference", self.reference), ("candidate", self.candidate)):
            fields[role] = f"{setup}" + f", kernels {display.format_kernels(setup.kernels)}" * bool(setup.kernels)
        fields |= {
            "text": f"{self.corpus}, by {self.path}",
            "mean KL": f"{self.mean_kl:.4g} ± {self.kl_standard_error:.2g}",
            "KL percentiles": f"{percentiles}, maximum: {self.max_kl:.3g}",
            "perplexity": f"{perplexities}, a ratio of {ratio:.4f} ± {error:.4f}",
            "same top token": f"{self.top_agreement:.2%}",
        }
        if self.sites:
            fields["first divergence"] = self.divergence or f"none: all {len(self.sites)} sites are within their limits"
        if (parts := Counter(site.part for site in self.sites.values() if site.diverges)).total() > 1:
            fields["all that diverge"] = ", ".join(f"{count} x {part}" for part, count in parts.items())
        if self.settings:
            changes = (f"{name} {one} to {other}" for name, (one, other) in self._settings_in_brief.items())
            fields["settings that differ"] = "; ".join(changes)
        return fields | ({"note": " ".join(self.notes)} if self.notes else {})

    def _worst_tokens(self) -> list[dict[str, Any]]:
        kl, rows = self.scores.kl, []
        for index in np.argsort(-np.nan_to_num(kl, nan=np.inf), axis=None, kind="stable")[:_WORST_TOKENS]:
            chunk, place = divmod(int(index), kl.shape[1])
            position = self.corpus.scored[place]
            ids = self.corpus.rows[chunk, max(0, position + 1 - _PRECEDING_TOKENS) : position + 1]
            text = spelling(ids, self.tokenizer)
            after = ids.tolist() if text is None else text
            rows.append({"chunk": chunk, "position": position, "kl": float(kl[chunk, place]), "after": after})
        return rows
