"""The arguments of a generation, checked and put in the shapes that the compiled programs take."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.generation.choosing import Choices, Rules, longest_context
from realizar_jax.generation.drafts import Draft, as_draft
from realizar_jax.generation.recording import as_recorded, blank_record
from realizar_jax.generation.room import Room
from realizar_jax.generation.rows import for_each_row
from realizar_jax.generation.sampler import Processor, Sampler, as_draw
from realizar_jax.generation.steps import for_prompts
from realizar_jax.model import inputs
from realizar_jax.model.cache import Cache, as_cache_dtype, check_cache, init_cache, reach_for
from realizar_jax.model.capture import Wanted
from realizar_jax.model.model import Model
from realizar_jax.model.values import as_array, as_count, bucket, is_traced
from realizar_jax.placement.pace import cache_length

_MOST_NEW_TOKENS = 2**24
_FEWEST_END_TOKENS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    model: Model
    rules: Rules
    """For every row. A prompt's samples are neighbours."""
    most_new_tokens: int
    samples: int
    slots: int
    staged: int
    """How many prompts are read at once to refill slots."""
    draft: Draft | None
    cache: Cache | None
    cache_length: int
    cache_dtype: jnp.dtype
    needed: Any
    """For each prompt, how many tokens its rows may read. The last that they choose is not read."""
    ends: Any
    """For each prompt, the slot after its last token."""

    @property
    def rows(self) -> int:
        return len(self.rules.row)

    def model_for(self, prompts: Any) -> Model:
        return for_prompts(self.model, prompts, self.ends)

    def blank_choices(self, xp: Any) -> Choices:
        record = blank_record(self.model.config, self.rules.captures, 1, self.cache_length, np)
        return Choices.blank(self.rows, self.most_new_tokens, self.rules.top, record, xp)


def make_request(
    model: Model,
    lengths: Any,
    *,
    max_new_tokens: Any,
    sampler: Sampler | None = None,
    key: Any = None,
    eos: Any = None,
    cache: Cache | None = None,
    dtype: Any = None,
    draft: Any = None,
    samples: int = 1,
    top_logprobs: int = 0,
    capture: Wanted = (),
    slots: int | None = None,
    refills: bool = False,
    widest: int | None = None,
) -> Request:
    """For prompts of these `lengths`. If those are traced, `widest` bounds them.

    With `refills`, the rows take turns in as many slots as suit the device, unless `slots` is given.
    """
    config, prompts, samples = model.config, len(lengths), as_count("samples", samples)
    rows, limits = prompts * samples, _as_limits(max_new_tokens, prompts, samples)
    if samples > 1 and sampler is None and key is not None:
        raise InputError("with no sampler, decoding is greedy and all samples are the same: pass sampler=Sampler()")
    rules = Rules(
        draw=as_draw(_with_arrays(sampler), key, config.vocab_size, prompts, samples),
        eos=for_each_row("eos", _as_end_tokens(eos, model), prompts, samples, item_axes=1),
        max_new_tokens=limits,
        row=np.arange(rows, dtype=np.int32),
        captures=as_recorded(capture),
        top=as_count("top_logprobs", top_logprobs, 0, config.vocab_size),
        options=model.options,
        mesh=model.mesh,
    )
    if slots is not None and cache is not None and as_count("slots", slots) < rows:
        raise InputError(f"a cache that is passed in runs all its {rows} rows at once, and not in {slots} slots")
    is_free = refills and slots is None and cache is None
    slots = rows if slots is None else min(rows, as_count("slots", slots))
    most_new = limits.reshape(prompts, samples).max(-1)
    if cache is not None:
        if dtype is not None:
            raise InputError("cache_dtype is for a new cache, and one was passed in")
        check_cache(model, cache, prompts)
    dtype = as_cache_dtype(dtype, model.options) if cache is None else cache.dtype
    room = Room.beside(model, dtype) if rows and widest is None else None
    if cache is None:
        _check_reach(model, lengths, limits.reshape(prompts, samples))
        longest = int(((widest if is_traced(lengths) else lengths) + most_new).max(initial=1))
        slots = room.slots(rows, longest) if room and is_free else slots
        length = room.length(rows, slots, longest) if room else cache_length(longest, slots, config.context_length)
    else:
        length = cache.length
    ends = lengths if cache is None else _host_if_known(cache.position) + lengths
    _check_fit(model, cache, lengths, ends)
    if room:
        room.check(rows, slots, length)
    inputs.check_chosen(model.edits if prompts else (), ends, more=most_new - 1)
    return Request(
        model=model,
        rules=rules,
        most_new_tokens=int(np.max(np.asarray(max_new_tokens), initial=0)),
        samples=samples,
        slots=slots,
        staged=room.staged(slots) if room else 0,
        draft=as_draft(draft, model),
        cache=cache,
        cache_length=length,
        cache_dtype=dtype,
        needed=(lengths + most_new - 1).astype(np.int32),
        ends=ends.astype(np.int32),
    )


def new_cache(model: Model, needed: jax.Array, *, length: int, dtype: jnp.dtype) -> Cache:
    """Each row's own need, and not its batch mates', chooses LongRoPE's divisors."""
    return replace(init_cache(model, len(needed), length, dtype=dtype), reach=reach_for(model.config, needed))


def _host_if_known(array: jax.Array) -> Any:
    return array if is_traced(array) else np.asarray(array)


def _as_limits(given: Any, prompts: int, samples: int) -> np.ndarray:
    limits = None if is_traced(given) else np.asarray(as_array("max_new_tokens", given))
    if limits is None or (
        limits.size and (limits.dtype.kind not in "iu" or not 1 <= limits.min() <= limits.max() <= _MOST_NEW_TOKENS)
    ):
        raise InputError(f"max_new_tokens must be static integers from 1 to 2**24, not {given!r}")
    return for_each_row("max_new_tokens", limits, prompts, samples).astype(np.int32)


def _with_arrays(sampler: Any) -> Any:
    """Programs are compiled for shapes and types, which Python's numbers in a processor's state lack."""
    if not isinstance(sampler, Sampler) or sampler.processor is None:
        return sampler
    try:
        state = jax.tree.map(jnp.asarray, sampler.processor.state)
    except (TypeError, ValueError):
        raise InputError("a processor's state must be a pytree of arrays and numbers") from None
    return replace(sampler, processor=Processor(sampler.processor.function, state))


def _check_reach(model: Model, lengths: Any, limits: np.ndarray) -> None:
    if (limits != limits[:, :1]).any() and reach_for(model.config, 1) is not None:
        reach = None if is_traced(lengths) else reach_for(model.config, lengths[:, None] + limits - 1)
        if reach is None or (reach != reach[:, :1]).any():
            raise InputError("the samples of one prompt share LongRoPE's divisors, so give them the same limit")


def _check_fit(model: Model, cache: Cache | None, lengths: Any, ends: Any) -> None:
    if is_traced(ends):
        return
    if (needed := ends.max(initial=0)) > (context := longest_context(model.config, cache)):
        raise InputError(f"{needed} tokens do not fit in the model's context of {context}")
    if cache is not None:
        inputs.check_counts(cache, lengths)


def _as_end_tokens(eos: Any, model: Model) -> Any:
    """`[count]` for all rows, or `[rows, count]`, padded with -1."""
    if is_traced(eos):
        return jnp.atleast_1d(_as_ids(eos, most_axes=2))
    for_each = (
        np.ndim(eos) == 2 if hasattr(eos, "ndim") else isinstance(eos, Sequence) and any(map(_is_collection, eos))
    )
    lists = [
        np.ravel(_as_ids(each)) for each in (eos if for_each else [model.config.eos_tokens if eos is None else eos])
    ]
    padded = np.full((len(lists), bucket(max(map(len, lists), default=0), _FEWEST_END_TOKENS)), -1, np.int32)
    for row, ids in zip(padded, lists, strict=True):
        inputs.check_ids(ids, np.ones(len(ids), bool), model.config.vocab_size)
        row[: len(ids)] = ids
    return padded if for_each else padded[0]


def _is_collection(value: Any) -> bool:
    return isinstance(value, list | tuple | range | Set) or getattr(value, "ndim", 0) > 0


def _as_ids(given: Any, most_axes: int = 1) -> Any:
    ids = as_array("eos", list(given) if isinstance(given, Set) else given)
    if ids.ndim > most_axes or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
        raise InputError("eos must be a token id, a collection of them, or a collection for each row")
    return _host_if_known(ids)
