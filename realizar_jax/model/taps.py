"""What the blocks call at each site, to have it edited and kept."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from realizar_jax.model.capture import Capture, Captures, by_site
from realizar_jax.model.config import Config
from realizar_jax.model.editing import Edit
from realizar_jax.model.positions import Tokens
from realizar_jax.model.sites import all_sites, matching
from realizar_jax.model.values import where_rows
from realizar_jax.weights.packed import static


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Plan:
    """What happens at the sites of one layer, or at those outside the layers, by their names within it."""

    edits: dict[str, list[Edit]] = field(default_factory=dict)
    captures: dict[str, Capture] = field(default_factory=dict)
    layer: Any = None
    layers: int = static(default=0)


def plans(config: Config, edits: tuple[Edit, ...], captures: Captures) -> dict[int | None, Plan]:
    """For the layers that have any. None stands for the sites outside them."""
    found: dict[int | None, Plan] = defaultdict(Plan)
    for edit in edits:
        for name, site in matching(config, edit.sites).items():
            found[site.layer].edits.setdefault(site.part, []).append(edit.at(name))
    for name, capture in by_site(config, captures).items():
        site = all_sites(config)[name]
        found[site.layer].captures[site.part] = Capture((), capture.positions, capture.reduce)
    return {layer: Plan(plan.edits, plan.captures, layer, config.layers) for layer, plan in found.items()}


class Taps:
    """Lives within one trace. A site that is only read may be computed on the side, so that kernels stay fused."""

    def __init__(self, plan: Plan | None = None, tokens: Tokens | None = None) -> None:
        self.plan, self.tokens = plan or Plan(), tokens
        self.captured: dict[str, Any] = {}

    def edits(self, *parts: str) -> bool:
        return any(part in self.plan.edits for part in parts)

    def uses(self, *parts: str) -> bool:
        return self.edits(*parts) or any(part in self.plan.captures for part in parts)

    def __call__(self, part: str, x: jax.Array, within: jax.Array | None = None) -> jax.Array:
        """Edits see zeros on padding, and can put nothing outside `within`."""
        if self.tokens is None:
            return x
        for edit in self.plan.edits.get(part, ()):
            x = where_rows(self.tokens.real, x, jnp.zeros_like(x))
            x = edit.applied(x, part, self.tokens, self.plan.layer, self.plan.layers)
            x = x if within is None else jnp.where(within, x, 0)
        if capture := self.plan.captures.get(part):
            self.captured[part] = capture.kept(x, self.tokens)
        return x


UNTAPPED = Taps()
