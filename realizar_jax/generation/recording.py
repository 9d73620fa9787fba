"""Capturing sites while generating: one entry for each new token, from the position that chose it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model.capture import Capture, Captures, Wanted, as_captures, by_site, in_order
from realizar_jax.model.config import Config
from realizar_jax.model.sites import all_sites

_PROBE = (5, 7)  # Rows and tokens, to see whether a reduction keeps them.


def as_recorded(wanted: Wanted) -> Captures:
    captures = as_captures(wanted)
    if any(capture.positions is not None for capture in captures):
        raise InputError("generate captures the position that chose each new token: for other positions use forward")
    return captures


def at_last_token(captures: Captures) -> Captures:
    return tuple(Capture(capture.sites, -1, capture.reduce) for capture in captures)


def blank_record(config: Config, captures: Captures, rows: int, keys: int, xp: Any = jnp) -> dict[str, Any]:
    """Zeros `[rows, 1, ...]` for each site."""
    record = {}
    for name, capture in by_site(config, captures).items():
        site = all_sites(config)[name]
        kept = jax.ShapeDtypeStruct((*_PROBE, *(size or keys for size in site.shape)), np.dtype(site.dtype))
        kept = kept if capture.reduce is None else jax.eval_shape(capture.reduce, kept)
        if any(leaf.shape[:2] != _PROBE for leaf in jax.tree.leaves(kept)):
            raise InputError(f"generate reduces {name} a step at a time, so `reduce` must keep the first two axes")
        record[name] = jax.tree.map(lambda leaf: xp.zeros((rows, 1, *leaf.shape[2:]), leaf.dtype), kept)
    return in_order(config, record)
