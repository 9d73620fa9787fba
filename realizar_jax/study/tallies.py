"""Differences between two sides, reduced on the device and gathered a chunk at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model.placement import mesh_at
from realizar_jax.placement.devices import moved


class Scores(NamedTuple):
    """A value for each position. A loss is the negative log-probability of the next token."""

    kl: Any
    same_top: Any
    reference_loss: Any
    candidate_loss: Any


@functools.partial(jax.jit, static_argnames="floors")
def scores(reference: jax.Array, candidate: jax.Array, targets: jax.Array, floors: tuple[float | None, ...]) -> Scores:
    """Of logits `[tokens, vocab]`. A side with a floor has log-probabilities instead, which mean nothing below it."""
    expected, actual = (
        jax.nn.log_softmax(x) if floor is None else x for x, floor in zip((reference, candidate), floors, strict=True)
    )
    p, q, gap = jnp.exp(expected), jnp.exp(actual), actual - expected
    # q - p sums to zero. With it every term is positive, so that a KL of 1e-10 is not lost in the rounding of a sum.
    terms = jnp.where(jnp.abs(gap) < 0.01, p * gap**2 * (0.5 + gap / 6), q - p - jnp.where(p == 0, 0, p * gap))
    if floor := floors[0] or floors[1]:
        terms = jnp.where(expected <= floor, 0, -p * gap)  # As llama.cpp has it, since part of q - p is not zero.
    kl = terms.sum(-1)
    losses = (-jnp.take_along_axis(x, targets[:, None], -1)[:, 0] for x in (expected, actual))
    return Scores(kl, (_top(reference) == _top(candidate)) & ~jnp.isnan(kl), *losses)


def _top(logits: jax.Array) -> jax.Array:
    """As argmax, which XLA does not vectorise on a CPU."""
    ids = jnp.arange(logits.shape[-1], dtype=jnp.float32)
    return jnp.where(logits == logits.max(-1, keepdims=True), ids, jnp.inf).min(-1)


class SiteTally:
    """Each site's error over the tokens so far. It keeps sums and records, and nothing for each token."""

    def __init__(self, sites: Sequence[str]) -> None:
        self.sites, self._count = list(sites), 0
        self._squares, self._stretches, self._most_stretched = np.zeros((3, len(sites)))
        self._records: list[list[tuple[float, int, int]]] = [[(-1.0, 0, 0)] for _ in sites]
        self._pieces: list[np.ndarray] = []

    def add(self, reference: Mapping[str, Any], candidate: Mapping[str, Any]) -> None:
        """The next tokens of a chunk."""
        found = []
        for name in self.sites:
            expected, actual = reference[name], candidate[name]
            if expected.shape != actual.shape:
                raise InputError(
                    f"{name} is {list(expected.shape[1:])} in the reference and {list(actual.shape[1:])} in the "
                    "candidate: only their logits can be compared, so ask for logits only"
                )
            found.append(_sums(expected, beside(actual, expected)))
        self._pieces.append(np.array(jax.device_get(found), np.float64))

    def end_chunk(self, chunk: int) -> None:
        difference, size, along = np.concatenate(self._pieces, -1).swapaxes(0, 1)
        self._pieces.clear()
        # An attention sink's values are near zero, and would make any rounding look vast.
        size = np.maximum(size, np.median(np.nan_to_num(size), -1, keepdims=True))
        with np.errstate(divide="ignore", invalid="ignore"):
            squares, stretches = (np.where(difference == 0, 0, sums / size) for sums in (difference, along))
            self._squares += squares.sum(-1)
            self._stretches += stretches.sum(-1)
            self._most_stretched = np.fmax(self._most_stretched, np.abs(stretches).max(-1))
        self._count += squares.shape[1]
        for records, errors in zip(self._records, np.where(np.isnan(squares), np.inf, squares**0.5), strict=True):
            highest = np.maximum.accumulate(np.append(records[-1][0], errors))
            records += [(errors[at], chunk, int(at)) for at in np.flatnonzero(highest[1:] > highest[:-1])]

    @property
    def errors(self) -> dict[str, float]:
        """The root mean square, over the tokens, of the difference's length as a share of the reference's."""
        return dict(zip(self.sites, np.sqrt(self._squares / self._count).tolist(), strict=True))

    @property
    def gains(self) -> dict[str, float]:
        """The mean factor by which the candidate holds the reference. Noise leaves it near one."""
        return dict(zip(self.sites, (1 + self._stretches / self._count).tolist(), strict=True))

    def worst(self, site: str) -> tuple[float, float]:
        """The largest error of any one token, and the largest change of scale."""
        index = self.sites.index(site)
        return float(self._records[index][-1][0]), float(self._most_stretched[index])

    def first_token(self, site: str, error: float) -> tuple[int, int]:
        """The chunk and position of the first token whose error is past this one, or else of the worst."""
        records = self._records[self.sites.index(site)]
        return next((record for record in records if record[0] > error), records[-1])[1:]


def beside(array: Any, other: Any) -> Any:
    """On the devices that `other` is on."""
    apart = isinstance(array, jax.Array) and isinstance(other, jax.Array) and array.devices() != other.devices()
    return (
        moved(array, jax.NamedSharding(mesh, jax.P()) if (mesh := mesh_at(other.sharding)) else other.device)
        if apart
        else array
    )


@jax.jit
def _sums(reference: jax.Array, candidate: jax.Array) -> jax.Array:
    """For each token: the squared lengths of the difference and of the reference, and the product of the two."""
    expected, actual = (x.reshape(len(x), -1) for x in (reference, candidate))
    if jnp.issubdtype(expected.dtype, jnp.integer):  # Experts are the same or they are not.
        expected, actual = jnp.ones(expected.shape), (expected == actual).astype(jnp.float32)
    banned = jnp.isneginf(expected) & jnp.isneginf(actual)  # As a token's logit may be.
    expected, difference = jnp.where(banned, 0, expected), jnp.where(banned, 0, actual - expected)
    return jnp.stack([(difference**2).sum(-1), (expected**2).sum(-1), (difference * expected).sum(-1)])
