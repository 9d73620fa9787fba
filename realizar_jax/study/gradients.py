"""The gradient of one number with respect to the activations at many sites, from one backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model import edits, inputs
from realizar_jax.model.capture import Capture, in_order
from realizar_jax.model.forward import Logits, forward
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.sites import Patterns, as_patterns, matching
from realizar_jax.model.values import readable


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SiteGradients:
    value: jax.Array
    """What the metric gave."""
    captured: dict[str, jax.Array]
    gradients: dict[str, jax.Array]
    """Each has the shape of its site, and is zero on padding."""


def site_gradients(
    model: Model,
    tokens: Any,
    metric: Callable[[jax.Array], jax.Array],
    *,
    sites: Patterns = "*",
    mask: Any = None,
    logits: Logits = "all",
) -> SiteGradients:
    """`metric(logits)` is one number. Each gradient says how it would change if something were added at that site.

    The choice of experts has no gradient, and is left out.
    """
    check_model(model)
    if not callable(metric):
        raise InputError(f"metric must be a function of the logits, not {type(metric).__name__}")
    shape, found = inputs.as_integers("tokens", tokens).shape, matching(model.config, as_patterns(sites))
    zeros = {
        name: np.zeros((*shape, *(size or shape[1] for size in site.shape)), np.float32)
        for name, site in found.items()
        if site.dtype == "float32"
    }

    def measured(nudges: dict[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
        nudged = edits.apply(list(nudges), jnp.add, nudges)
        output = forward(model, tokens, mask=mask, logits=logits, capture=Capture(nudges), edits=nudged)
        if jnp.shape(value := metric(output.logits)) != ():
            raise InputError(f"metric must give one number, not an array of shape {list(jnp.shape(value))}: sum it")
        return value, output.captured

    (value, captured), gradients = jax.value_and_grad(measured, has_aux=True)(zeros)
    return readable(SiteGradients(value, captured, in_order(model.config, gradients)), model.mesh)
