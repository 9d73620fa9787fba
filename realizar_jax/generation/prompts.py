"""Prompts as users give them, turned into checked arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model import inputs


def as_prompts(prompts: Any, mask: Any, vocab_size: int) -> tuple[Any, Any]:
    """Ids and their mask, both `[batch, tokens]`, from lists of any lengths or from an array."""
    if isinstance(prompts, Sequence) and prompts and mask is None and not inputs.is_traced(prompts):
        prompts, mask = pad([_as_ids(prompt) for prompt in prompts])
    tokens = inputs.as_integers("prompts", prompts)
    mask = inputs.as_mask(mask, tokens.shape)
    if not inputs.is_traced(mask) and (empty := np.flatnonzero(~np.asarray(mask).any(-1))).size:
        raise InputError(f"prompt {empty[0]} is empty: a model needs at least one token")
    inputs.check_ids(tokens, mask, vocab_size)
    return tokens, mask


def pad(rows: Sequence[np.ndarray], width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Ids and their mask, padded on the right to `width` or to the longest row."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(width or lengths.max()) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def _as_ids(prompt: Any) -> np.ndarray:
    ids = np.asarray(inputs.as_array("prompts", prompt))
    if ids.ndim != 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
        raise InputError("prompts must be lists of integer token ids, such as [[1, 2, 3]]; `complete` takes text")
    return ids.astype(np.int64)
