"""The log-probabilities of several continuations of one prompt."""

from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float32

from realizar_jax.errors import InputError
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.prompts import as_ragged, pad
from realizar_jax.generation.reader import read
from realizar_jax.generation.request import new_cache
from realizar_jax.generation.steps import for_prompts
from realizar_jax.model.cache import Cache, reach_for
from realizar_jax.model.editing import Edits
from realizar_jax.model.forward import score
from realizar_jax.model.inputs import check_finite
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import as_array, bucket, refuse_tracing
from realizar_jax.placement.pace import cache_length, pace_of

_FORKED_TOKENS = 16_384  # Bounds the copies of the prompt's cache that are held at once.
_SHORTEST = 8


def score_continuations(
    model: Model, prompt: Any, continuations: Any, *, edits: Edits = ()
) -> Float32[Array, "continuations longest"]:
    """The log-probability of each token of each list of ids after `prompt`, and zero past its end.

    The prompt is read once. A row's sum is the continuation's log-likelihood.
    """
    check_model(model)
    model = model.with_edits(edits)
    refuse_tracing("score_continuations", "score(..., cache=cache.fork(count))", model, prompt, continuations)
    if np.ndim(as_array("prompt", prompt)) != 1:
        raise InputError("the prompt must be one list of ids, such as [1, 2, 3]")
    config, programs, pace = model.config, Programs(model.device), pace_of(model.platform)
    (ids,), endings = (
        as_ragged([prompt], None, config.vocab_size),
        as_ragged(continuations, None, config.vocab_size, "continuation"),
    )
    scores = np.zeros((len(endings), max(map(len, endings), default=0)), np.float32)
    if (needed := len(ids) + scores.shape[1]) > config.context_length:
        raise InputError(f"{needed} tokens do not fit in the model's context of {config.context_length}")

    def for_rows(count: int) -> Model:
        return for_prompts(model, np.zeros(count, np.int32), np.array([len(ids)], np.int32))

    by_reach = defaultdict(list)  # LongRoPE reads the prompt otherwise before a long continuation.
    for index in np.argsort(list(map(len, endings))):
        by_reach[reach_for(config, len(ids) + len(endings[index]))].append(index)
    for indices in by_reach.values():
        needed = len(ids) + len(endings[indices[-1]])
        length = cache_length(needed, pace.slots, config.context_length)
        cache = programs.run(new_cache, model, np.array([needed], np.int32), length=length, dtype=model.cache_dtype)
        _, cache = read(programs, for_rows(1), [ids[:-1]], cache, pace.chunk(1, len(ids) - 1))
        rows = max(1, min(bucket(len(indices), 1), pace.slots, _FORKED_TOKENS // length))
        for start in range(0, len(indices), rows):
            group = indices[start : start + rows]
            texts = [np.append(ids[-1], endings[index]) for index in group] + [ids[:0]] * (rows - len(group))
            found = programs.run(
                _score_forks, for_rows(rows), *pad(texts, bucket(max(map(len, texts)), _SHORTEST)), cache
            )
            width = min(found.shape[1], scores.shape[1])
            scores[group, :width] = np.asarray(found)[: len(group), :width]
    check_finite(result := jax.device_put(scores, model.device))
    return result


def _score_forks(model: Model, tokens: jax.Array, mask: jax.Array, shared: Cache) -> jax.Array:
    return score(model, tokens, mask=mask, cache=shared.fork(len(tokens)))
