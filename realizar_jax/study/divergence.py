"""Telling a fault from rounding.

A layer that is fed the reference's input inherits no error from the others. Within it, a site may differ by a few
times its own rounding, and by a few times the errors that were seen at the sites that it reads. Rounding also points
nowhere in particular, so a smaller error is a fault too if it is mostly a change of scale. Biases and norms are never
quantised, so where those are known to differ, any error is a fault.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from realizar_jax.loading.weights import download
from realizar_jax.study.corpus import Corpus, spelling
from realizar_jax.study.sides import ModelSide, Side
from realizar_jax.study.tallies import SiteTally
from realizar_jax.text.tokenizer import Tokenizer
from realizar_jax.weights.formats import FloatFormat
from realizar_jax.weights.lora import LoraArray
from realizar_jax.weights.packed import Weight, format_of

# The relative error that a precision, or a type of cache, adds to a site.
_ROUNDING = {"fast": 2e-2, "int8": 2e-2, "bfloat16": 8e-3, "float16": 1e-3}
_EXACT_ROUNDING = 4e-5
_ANGLE_ROUNDING = 2e-8  # For each position: RoPE's angles are float32.

# About twice the most that sound quantised files of trained models show.
_MARGIN = 5.0
_AMPLIFICATION = 6.0
_OTHER_AMPLIFICATIONS = {"attention.heads": 15.0, "attention.q_rope": 1.5, "attention.k_rope": 1.5}
_MOSTLY = 0.7
_ONE_TOKEN = 2.0
_FIRST_TOKEN = 4.0  # It is an attention sink, whose few huge values round worse. That tells where few tokens differ.

# For each site, the sites in its layer that it reads, and the weights that make it, biases aside.
_ATTENTION = ("attention.q", "attention.k", "attention.v", "attention.q_rope", "attention.k_rope", "attention.qkv")
_SOURCES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "embedding": ((), ("embedding", "position_embedding")),
    "input": ((), ()),
    "attention.norm": (("input",), ("attention.norm", "delta.norm")),
    **{f"attention.{x}": (("attention.norm",), (f"attention.{x}",)) for x in "qkv"},
    **{f"attention.{x}_norm": ((f"attention.{x}",), (f"attention.{x}_norm",)) for x in "qk"},
    **{f"attention.{x}_rope": ((f"attention.{x}", f"attention.{x}_norm"), ()) for x in "qk"},
    "attention.qkv": (("attention.norm",), ("delta.qkv",)),
    "attention.heads": (_ATTENTION, ("attention.gate", "delta.gate", "delta.alpha", "delta.beta", "delta.conv")),
    "attention.out": (("attention.heads",), ("attention.out", "attention.post_norm", "delta.out")),
    "middle": (("input", "attention.out"), ()),
    "mlp.norm": (("middle",), ("mlp.norm", "experts.norm")),
    **{f"mlp.{x}": (("mlp.norm",), (f"mlp.{x}",)) for x in ("gate", "up")},
    "mlp.router": (("mlp.norm",), ("experts.router",)),
    "mlp.choice": (("mlp.router",), ()),
    "mlp.shares": (("mlp.router", "mlp.choice"), ()),
    "mlp.hidden": (("mlp.norm", "mlp.gate", "mlp.up", "mlp.choice"), ("experts.gate", "experts.up")),
    "mlp.shared_hidden": (("mlp.norm",), ("experts.shared_gate", "experts.shared_up")),
    "mlp.out": (
        ("mlp.hidden", "mlp.shares", "mlp.shared_hidden"),
        ("mlp.down", "mlp.post_norm", "experts.down", "experts.shared_down", "experts.shared_router"),
    ),
    "output": (("middle", "attention.out", "mlp.out"), ()),
    "final_norm": (("output",), ("final_norm",)),
    "logits": (("final_norm",), ("head",)),
}


class SiteError(NamedTuple):
    """Errors are relative to the reference's size. For `mlp.choice`, the square is the share of choices that differ."""

    site: str
    layer: int | None
    part: str
    accumulated: float
    """With each side running on its own."""
    alone: float
    """With the candidate's layer reading the reference's input."""
    worst: float
    """The same, of the worst token."""
    limit: float
    gain: float
    """The factor by which the candidate holds the reference's values, in the layer alone."""
    diverges: bool


class Divergence(NamedTuple):
    """The first site that is past its limit, and the first token that is past it there."""

    site: str
    error: float
    limit: float
    gain: float
    chunk: int
    position: int
    token: int
    text: str | None

    def __str__(self) -> str:
        token = f"id {self.token}" if self.text is None else repr(self.text)
        found = f"error {self.error:.3g}, limit {self.limit:.3g}, gain {self.gain:.3g}"
        place = f"position {self.position} of chunk {self.chunk} ({token})"
        return f"{self.site}, from {place}: {found if math.isfinite(self.error) else 'not finite'}"


def part_of(site: str) -> str:
    return site.split(".", 2)[-1]


def differing_settings(reference: Side, candidate: Side) -> dict[str, tuple[Any, Any]]:
    """The fields of two of our models' configs. A GGUF rounds its numbers to float32."""
    if not (isinstance(reference, ModelSide) and isinstance(candidate, ModelSide)):
        return {}
    ours, theirs = reference.model.config, candidate.model.config
    pairs = {field.name: (getattr(ours, field.name), getattr(theirs, field.name)) for field in fields(ours)}

    def differ(one: Any, other: Any) -> bool:
        are_floats = isinstance(one, float) and isinstance(other, float)
        return not math.isclose(one, other, rel_tol=1e-6) if are_floats else one != other

    return {name: pair for name, pair in pairs.items() if differ(*pair)}


def rounding(reference: Side, candidate: Side, sites: Sequence[str], context: int) -> dict[str, float]:
    """The relative error that a sound candidate adds at each site. It is zero where it cannot be sound."""
    setups = reference.setup, candidate.setup
    arithmetic = max(_ROUNDING.get(setup.precision, _EXACT_ROUNDING) for setup in setups)
    further = dict.fromkeys(("attention.q_rope", "attention.k_rope"), context * _ANGLE_ROUNDING)
    further["attention.heads"] = max(_ROUNDING.get(setup.cache_dtype or "", 0) for setup in setups)
    expected, actual, found = _weights(reference), _weights(candidate), {}
    epsilons_differ = "norm_epsilon" in differing_settings(reference, candidate)
    for site in sites:
        part = part_of(site)
        names = [site.removesuffix(part) + name for name in _SOURCES[part][1]]
        stored = [_stored_rounding(expected.get(name), actual[name]) for name in names if name in actual]
        vectors = [(expected.get(name), actual.get(name)) for base in names for name in (base, f"{base}_bias")]
        unsound = expected and actual and any(_vectors_differ(*pair) for pair in vectors)
        found[site] = (
            0.0
            if unsound or (epsilons_differ and part.endswith("norm"))
            else math.hypot(arithmetic, further.get(part, 0), *stored)
        )
    return found


def judged(
    accumulated: SiteTally, alone: SiteTally, rounding: Mapping[str, float], corpus: Corpus, tolerance: float | None
) -> list[SiteError]:
    sites, totals, gains = [], accumulated.errors, alone.gains
    distinct = float(np.mean([len(np.unique(row)) for row in corpus.rows]))
    seen: dict[str, float] = {}
    for site, error in alone.errors.items():
        part, stretch = part_of(site), abs(gains[site] - 1)
        if part == "input":
            seen.clear()
        own, incoming = rounding[site], max((seen.get(name, 0) for name in _SOURCES[part][0]), default=0)
        own, incoming = (each * (1 + _FIRST_TOKEN / distinct) for each in (own, incoming))
        limit = math.hypot(_MARGIN * own, _OTHER_AMPLIFICATIONS.get(part, _AMPLIFICATION) * incoming)
        worst, most_stretched = alone.worst(site)
        stands_out = tolerance is None and part != "mlp.choice" and max(worst / _ONE_TOKEN, most_stretched) > limit
        if tolerance is not None:
            limit = tolerance
        elif not own:
            limit = 0.0
        elif part == "mlp.choice":  # The share of near ties that swap grows with the router's error.
            limit = _MARGIN * limit**0.5
        elif stretch > _MOSTLY * error:
            limit = math.hypot(own, incoming)
        seen[part] = error if math.isfinite(error) else 0
        layer = None if part == site else int(site.split(".")[1])
        sites.append(
            SiteError(
                site, layer, part, totals[site], error, worst, limit, gains[site], stands_out or not error <= limit
            )
        )
    return sites


def first(
    sites: Sequence[SiteError], alone: SiteTally, corpus: Corpus, tokenizer: Tokenizer | None
) -> Divergence | None:
    if (site := next((site for site in sites if site.diverges), None)) is None:
        return None
    chunk, position = alone.first_token(site.site, site.limit if math.isfinite(site.alone) else math.inf)
    token = int(corpus.rows[chunk, position])
    text = spelling([token], tokenizer)
    return Divergence(
        site.site,
        site.worst if site.alone <= site.limit else site.alone,
        site.limit,
        site.gain,
        chunk,
        position,
        token,
        text,
    )


def _weights(side: Side) -> Mapping[str, Weight]:
    return side.model.weights_with_head if isinstance(side, ModelSide) else {}


def _vectors_differ(*pair: Weight | None) -> bool:
    """By more than storing them in bfloat16 would do. One that is absent counts as zeros."""
    if any(weight is not None and len(weight.shape) > 1 for weight in pair):
        return False
    one, other = (np.asarray(0.0 if weight is None else weight) for weight in pair)
    return bool(np.linalg.norm(one - other) > _ROUNDING["bfloat16"] * np.linalg.norm(one))


def _stored_rounding(reference: Weight | None, candidate: Weight) -> float:
    """The reference counts as the truth, so its type matters only beside a candidate that is quantised too."""
    if reference is not None and _identical(reference, candidate):
        return 0.0
    if reference is None or isinstance(format_of(candidate), FloatFormat):
        return _type_rounding(candidate)
    return math.hypot(_type_rounding(reference), _type_rounding(candidate))


def _type_rounding(weight: Weight) -> float:
    """Each bit halves it, from about 9% for the types of 4.5 bits."""
    if isinstance(format := format_of(weight), FloatFormat):
        return float(jnp.finfo(format.dtype).eps) / 4
    return 2 * 2 ** (-8 * format.block_bytes / format.block)


def _identical(*pair: Weight) -> bool:
    """Under any adapter, and however each is laid out or split."""
    one, other = (weight.data if isinstance(weight, LoraArray) else weight for weight in pair)
    if one is other or format_of(one) != format_of(other):
        return one is other
    ours, theirs = download(one), download(other)
    return ours.form == theirs.form and np.array_equal(ours.raw, theirs.raw)
