"""The search for the scales and minima of the K types.

Arrays are `[weights of a group, groups of a block, blocks]`, so that each vector lane works on a group of its own.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.weights.formats import BlockFormat

SLICE = 2**16
"""The most weights in one search. It compiles once a type, and works within a core's cache."""

Pair = tuple[jax.Array, jax.Array]


class Blocks(NamedTuple):
    """What blocks hold before their bits are packed, one block a row."""

    codes: np.ndarray
    d: np.ndarray
    dmin: np.ndarray | None = None
    factors: np.ndarray | None = None


def search(format: BlockFormat, values: np.ndarray) -> Blocks:
    padded = np.pad(values, ((0, SLICE // format.block - len(values)), (0, 0)))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        found = _search(format, padded)
    return Blocks(*(None if part is None else np.asarray(part)[: len(values)] for part in found))


@functools.partial(jax.jit, static_argnums=0)
def _search(format, values):
    x = values.reshape(len(values), -1, format.group).T
    w = jnp.abs(x) + jnp.sqrt(jnp.mean(x * x, 0))
    lo, hi = -format.zero, 2**format.codes.bits - 1 - format.zero
    def codes(s, m):
        return jnp.clip(jnp.round((x + m) * _inverse(s)), lo, hi)
    def error(s, m):
        return jnp.sum(w * (s * codes(s, m) - m - x) ** 2, 0)
    def best(moves, candidate, cost):
        moves = jnp.asarray(list(moves), jnp.float32)
        def step(carry, move):
            c = candidate(*move); e = cost(*c)
            better = e < carry[0]
            return jax.tree.map(lambda a, b: jnp.where(better, a, b), (e, c), carry), None
        return jax.lax.scan(step, (jnp.full(x.shape[1:], jnp.inf, jnp.float32), candidate(*moves[0])), moves)[0][1]
    if format.has_minimum:
        low, high = jnp.minimum(x.min(0), 0), x.max(0)
        step = (high - low) / hi
        s, m = best(itertools.product(np.linspace(-.4,.6,5), repeat=2), lambda a, b: (step * (1 - (a + b) / hi), jnp.maximum(-low - a * step, 0)), error)
        d, dmin = _half(s.max(0) / 63), _half(m.max(0) / 63)
        s0 = jnp.round(s * _inverse(d))
        def candidate(a, b):
            S = jnp.clip(s0 + a, 0, 63)
            return S, jnp.clip(jnp.round((m + (S * d - s) * hi / 2) * _inverse(dmin)) + b, 0, 63)
        S, M = best(itertools.product((0, -1, 1), repeat=2), candidate, lambda S, M: error(S * d, M * dmin))
        return codes(S * d, M * dmin).astype(jnp.uint8).T.reshape(values.shape), d[:, None], dmin[:, None], jnp.concatenate([S, M]).T.astype(jnp.uint8)
    s = _extreme(x) / lo
    d = _half(_extreme(s) / -128)
    S, = best([(a,) for a in range(-8, 9)], lambda a: (jnp.clip(jnp.round(s * _inverse(d)) + a, -128, 127),), lambda S: error(S * d, 0))
    return (codes(S * d, 0) - lo).astype(jnp.uint8).T.reshape(values.shape), d[:, None], None, S.T.astype(jnp.int8)


def _extreme(x):
    low, high = x.min(0), x.max(0)
    return jnp.where(high > -low, high, low)


def _inverse(x):
    return jnp.where(x == 0, 0, 1 / x)


def _half(x):
    return jnp.where(jnp.abs(x) < 2**-14, jnp.sign(x) * jnp.ceil(jnp.abs(x) * 2**24) * 2**-24, jax.lax.reduce_precision(x, 5, 10))
