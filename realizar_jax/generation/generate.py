"""Token ids in, token ids out."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from realizar_jax.errors import InputError
from realizar_jax.generation import drafts
from realizar_jax.generation.choosing import Reading, Rules, begin
from realizar_jax.generation.drafts import Draft
from realizar_jax.generation.driver import Driver
from realizar_jax.generation.loop import State, advance
from realizar_jax.generation.prompts import as_padded, as_ragged, is_empty
from realizar_jax.generation.recording import blank_record
from realizar_jax.generation.request import Request, make_request, new_cache
from realizar_jax.generation.results import Generation
from realizar_jax.generation.sampler import Sampler
from realizar_jax.generation.steps import Last, for_prompts, read_prompts
from realizar_jax.model.cache import Cache, DroppedCache
from realizar_jax.model.capture import Wanted
from realizar_jax.model.editing import Edits
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import is_traced, select_rows, under_jit
from realizar_jax.ops.mesh import laid_out
from realizar_jax.placement.pace import pace_of


def generate(
    model: Model,
    prompts: Any,
    *,
    max_new_tokens: int | Sequence[int],
    sampler: Sampler | None = None,
    key: Any = None,
    cache: Cache | None = None,
    eos: Any = None,
    mask: Any = None,
    draft: str | Model | None = None,
    capture: Wanted = (),
    edits: Edits = (),
    samples: int = 1,
    top_logprobs: int = 0,
    slots: int | None = None,
    cache_dtype: DTypeLike | None = None,
) -> Generation:
    """Continue each prompt until an end token, `max_new_tokens` or a full context. Works under jit and vmap.

    Args:
        prompts: Lists of ids of any lengths, or an array `[batch, tokens]`.
        max_new_tokens: One limit, or one for each prompt.
        sampler: None is greedy.
        key: One key, or one for each prompt, for a sampler that draws.
        cache: What comes before the prompts. It stays valid. By default, an empty one that is long enough.
        eos: The end tokens, or a collection of them for each prompt. None is the model's own, and `()` is none.
        mask: True on the real tokens of an array that is padded, on either side.
        draft: "lookup" or a smaller model, to guess tokens ahead. It changes the speed and not the result.
        capture: The sites to keep, at the position that chooses each new token.
        edits: Made to the prompt and the new tokens alike, unless they choose positions.
        samples: How many rows each prompt gets, side by side. The prompt is read once.
        top_logprobs: How many of the model's likeliest tokens to report at each step.
        slots: How many rows run at once. By default, up to 32 of a list, and all of an array or a `cache`.
        cache_dtype: For the default cache.
    """
    check_model(model)
    model = model.with_edits(edits)
    request_for = functools.partial(
        make_request,
        model,
        max_new_tokens=max_new_tokens,
        sampler=sampler,
        key=key,
        eos=eos,
        cache=cache,
        dtype=cache_dtype,
        draft=draft,
        samples=samples,
        top_logprobs=top_logprobs,
        capture=capture,
        slots=slots,
    )
    if not (under_jit() or is_traced(model, prompts, mask, max_new_tokens, sampler, key, cache, eos, draft)):
        rows = as_ragged(prompts, mask, model.config.vocab_size)
        return _from_the_host(
            request_for(np.array(list(map(len, rows)), int), refills=isinstance(prompts, Sequence)), rows
        )

    if slots is not None:
        raise InputError("slots= needs the host, to refill them: call generate outside jit and vmap")
    if is_empty(prompts):
        request = request_for(np.zeros(0, int))
        blank, none = request.blank_choices(jnp), jnp.zeros(0, jnp.int32)
        return Generation(**blank._asdict(), lengths=none, finish=none, cache=None)
    tokens, mask = as_padded(prompts, mask, model.config.vocab_size)
    request = request_for(mask.sum(-1), widest=tokens.shape[1])
    cache = cache or new_cache(model, request.needed, length=request.cache_length, dtype=request.cache_dtype)
    return _in_one_program(model, request.draft, tokens, mask, cache, request.rules, request.most_new_tokens)


def _from_the_host(request: Request, prompts: list[np.ndarray]) -> Generation:
    driver = Driver(request, prompts)
    choices = request.blank_choices(np)
    lengths, finish = np.zeros((2, request.rows), np.int32)
    wholes = jax.tree.leaves(choices)
    for piece in driver.pieces():
        start = lengths[piece.row]
        for whole, part in zip(wholes, jax.tree.leaves(piece.choices), strict=True):
            whole[piece.row, start : start + len(part)] = part
        lengths[piece.row], finish[piece.row] = start + len(piece.choices.tokens), piece.finish
    arrays = jax.device_put({**choices._asdict(), "lengths": lengths, "finish": finish}, request.model.device)
    cache = driver.cache if request.slots == request.rows else DroppedCache(request.rows)
    return Generation(**arrays, cache=cache, state=driver.processor_states, stats=driver.stats(int(lengths.sum())))


@functools.partial(jax.jit, static_argnames="most_new_tokens")
def _in_one_program(
    model: Model,
    draft: Draft | None,
    prompts: jax.Array,
    mask: jax.Array,
    cache: Cache,
    rules: Rules,
    most_new_tokens: int,
) -> Generation:
    count, chunk = len(prompts), pace_of(jax.default_backend()).chunk(*prompts.shape)
    ends, owners = cache.position + mask.sum(-1, dtype=jnp.int32), np.arange(count).repeat(len(rules.row) // count)
    unread = Last.unread(model, count, blank_record(model.config, rules.captures, count, cache.length))
    reader, model = for_prompts(model, np.arange(count), ends), for_prompts(model, owners, ends)
    last, cache = read_prompts(reader, prompts, mask, cache, chunk, unread, rules.captures)
    reading = Reading.of(last, cache, model.config)
    if len(owners) > count:
        reading, cache = select_rows((reading, cache), owners)
    rows, choices = begin(model, reading, rules)
    state = State(cache, rows, None if draft is None else drafts.start(draft, cache))
    if steps := most_new_tokens - 1:
        state, progress = advance(model, draft, state, rules, jnp.int32(steps), width=steps)
        choices = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), choices, progress.choices)
    rows, kept = state.rows, state.rows.past and state.rows.past.state
    result = Generation(**choices._asdict(), lengths=rows.lengths, finish=rows.finish, cache=state.cache, state=kept)
    return laid_out(result, model.mesh)
