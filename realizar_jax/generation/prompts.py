"""Prompts as users give them, turned into checked arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model import inputs
from realizar_jax.model.values import as_array, is_traced


def as_ragged(prompts: Any, mask: Any, vocab_size: int, name: str = "prompt") -> list[np.ndarray]:
    """The ids of each prompt, from lists of any lengths or from an array. There may be no prompts."""
    if isinstance(prompts, Sequence) and mask is None:
        rows = [_as_ids(prompt, name) for prompt in prompts]
    elif is_empty(prompts):
        rows = []
    else:
        tokens = np.asarray(inputs.as_integers(f"{name}s", prompts))
        rows = [ids[real] for ids, real in zip(tokens, np.asarray(inputs.as_mask(mask, tokens.shape)), strict=True)]
    for index, ids in enumerate(rows):
        if not ids.size:
            raise InputError(f"{name} {index} is empty: a model needs at least one token")
        inputs.check_ids(ids, np.ones(ids.shape, bool), vocab_size)
    return [ids.astype(np.int32) for ids in rows]


def as_padded(prompts: Any, mask: Any, vocab_size: int) -> tuple[Any, Any]:
    """Ids and their mask, both `[batch, tokens]`. They may be traced."""
    if not is_traced(prompts, mask):
        rows = as_ragged(prompts, mask, vocab_size)
        if isinstance(prompts, Sequence) and rows:
            return pad(rows)
    tokens = inputs.as_integers("prompts", prompts)
    return tokens, inputs.as_mask(mask, tokens.shape)


def is_empty(prompts: Any) -> bool:
    """Whether there are no prompts at all."""
    return not prompts if isinstance(prompts, list | tuple) else getattr(prompts, "shape", ())[:1] == (0,)


def pad(rows: Sequence[np.ndarray], width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Ids and their mask, padded on the right to `width` or to the longest row."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(width or lengths.max()) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def _as_ids(prompt: Any, name: str) -> np.ndarray:
    ids = np.asarray(as_array(f"{name}s", prompt))
    if ids.ndim != 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
        raise InputError(f"{name}s must be lists of integer token ids, such as [[1, 2, 3]]; `complete` takes text")
    return ids
