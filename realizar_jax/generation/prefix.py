"""Keeping a cache from one prompt to the next, so that what they share is read once."""

import jax
import numpy as np

from realizar_jax.generation.request import Request
from realizar_jax.model.cache import Cache, reach_for
from realizar_jax.model.model import Model

# A chat template may rewrite the end of the last prompt, as when it drops the opening of a thought.
_UNSETTLED_TOKENS = 16


class PrefixCache:
    """Pass one to each `complete` or `stream` of a conversation, as `cache=`. Unlike a `Cache`, it changes with use.

    It never changes a result: a prompt is still the whole text, and only the tokens that match are reused.
    """

    def __init__(self) -> None:
        self._kept: tuple[Model | None, list[Cache]] = (None, [])

    def resume(self, request: Request, ids: np.ndarray) -> Cache | None:
        """A cache that holds as much of the prompt as can be had, though never its last token."""
        model, dtype, (owner, caches) = request.model, request.cache_dtype, self._kept

        def reusable(cache: Cache) -> int:
            tokens, earliest, reach = jax.device_get((cache.tokens[0], cache.earliest, cache.reach))
            count = min(len(tokens), len(ids) - 1)
            common = int(np.argmin(np.append(tokens[:count] == ids[:count], False)))
            suits = cache.dtype == dtype and reach == reach_for(model.config, request.needed.item())
            return common if suits and common >= earliest[0] else 0

        # An edit that counts from the end of a prompt left its mark elsewhere in the last one.
        alike = owner is model and all(edit.positions is None for edit in model.edits)
        counts = list(map(reusable, caches)) if alike else []
        if not (common := max(counts, default=0)):
            return None
        best = caches[counts.index(common)]
        best = best.rollback(best.position.item() - common).grown(request.cache_length)
        self.keep(model, best)  # Frees the others.
        return best

    @staticmethod
    def checkpoint(model: Model, prompt_length: int) -> int | None:
        """Rings and recurrent state cannot roll back far, so for them a second cache is kept, at this position."""
        return None if model.config.layer_kinds is None else max(0, prompt_length - _UNSETTLED_TOKENS)

    def keep(self, model: Model, *caches: Cache | None) -> None:
        self._kept = model, [cache for cache in caches if cache is not None]
