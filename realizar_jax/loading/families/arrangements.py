"""The ways in which files reorder, fuse and recode weights."""

from collections.abc import Callable, Sequence

import numpy as np

from realizar_jax.loading.layout import Coding, RowOrder, Stored
from realizar_jax.model.config import Config

LESS_ONE = Coding(read=lambda stored: stored + 1, write=lambda scale: scale - 1)
"""A norm that multiplies by one plus what is stored."""
TRANSPOSED = Coding(np.transpose, np.transpose, lambda shape: shape[::-1], in_float32=False)
FLOAT32 = Coding(np.asarray, np.asarray)
DEPTHWISE = Coding(lambda taps: taps[:, 0], lambda taps: taps[:, None], lambda shape: (shape[0], 1, shape[1]))
NEGATED_LOG = Coding(read=lambda stored: -np.exp(stored), write=lambda decay: np.log(-decay))


def neighbouring_pairs(config: Config, heights: Sequence[int]) -> np.ndarray:
    """In each head, row `half * s + i` is stored as row `2i + s`, so that RoPE turns neighbours."""
    return np.arange(sum(heights)).reshape(-1, 2, config.head_size // 2).swapaxes(1, 2).ravel()


def in_turns(count: Callable[[Config], int], sections: Callable[[Config], Sequence[int]] | None = None) -> RowOrder:
    """Each weight, or each of these sections of the rows, gives one of `count` equal shares at a time."""

    def order(config: Config, heights: Sequence[int]) -> np.ndarray:
        parts = np.split(np.arange(sum(heights)), np.cumsum(sections(config) if sections else heights)[:-1])
        return np.concatenate([part.reshape(count(config), -1) for part in parts], 1).ravel()

    return order


def fused(name: str, *parts: Stored) -> Stored:
    """One tensor that holds these one after another, each arranged as it would be alone."""

    def order(config: Config, heights: Sequence[int]) -> np.ndarray:
        orders, first = [], 0
        for part in parts:
            own = heights[first : first + len(part.weights)]
            orders.append(sum(heights[:first]) + (part.rows(config, own) if part.rows else np.arange(sum(own))))
            first += len(part.weights)
        return np.concatenate(orders)

    weights = tuple(weight for part in parts for weight in part.weights)
    return Stored(name, weights, order if any(part.rows for part in parts) else None)
