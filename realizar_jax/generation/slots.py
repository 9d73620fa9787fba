"""The rows that are on the device, and putting new ones there."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.generation import drafts
from realizar_jax.generation.choosing import Reading, Rules, begin
from realizar_jax.generation.loop import Progress, State, admit
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.reader import read
from realizar_jax.generation.request import Request, new_cache
from realizar_jax.generation.steps import Last
from realizar_jax.model.cache import Cache
from realizar_jax.model.model import Model
from realizar_jax.model.values import select_rows
from realizar_jax.placement.caches import move_cache
from realizar_jax.placement.pace import Pace

_NO_TOKENS = np.zeros(0, np.int32)


class Slots:
    state: State
    occupants: np.ndarray
    """The row in each slot."""

    def __init__(self, request: Request, prompts: Sequence[np.ndarray], programs: Programs, pace: Pace) -> None:
        self._request, self._prompts, self._programs, self._pace = request, prompts, programs, pace
        self._staged: tuple[list[int], Any, Any] = ([], None, None)
        self._processor_states: list[np.ndarray] = []
        self.prompt_tokens = 0
        self.checkpoint: Cache | None = None

    @property
    def model(self) -> Model:
        """With its edits set for the rows that are in the slots now."""
        return self._request.model_for(self.occupants // self._request.samples)

    def fill(self, rows: np.ndarray, rules: Rules, checkpoint_at: int | None) -> tuple[Progress, np.ndarray]:
        """Begin all at once, but for those that would keep the others waiting. Gives which slots still need `put`."""
        request, run, self.occupants = self._request, self._programs.run, rows
        prompts, sources = rows // request.samples, np.arange(len(rows))
        if request.samples > 1:
            prompts, sources = np.unique(prompts, return_inverse=True)
        ids, given = [self._prompts[prompt] for prompt in prompts], request.cache
        late = self._pace.stragglers(list(map(len, ids))) & (given is None)

        def own_cache() -> Cache:
            return self._new_cache(prompts) if given is None else move_cache(given, request.model.device)

        if checkpoint_at:
            given, ids = self._read(prompts, [ids[0][:checkpoint_at]], own_cache())[1], [ids[0][checkpoint_at:]]
        self.checkpoint = None if checkpoint_at is None else given
        reading, cache = self._read(
            prompts, [_NO_TOKENS if skip else each for each, skip in zip(ids, late, strict=True)], own_cache()
        )
        if request.samples > 1:
            reading, cache = run(select_rows, (reading, cache), sources.astype(np.int32))
        begun, first = run(begin, self.model.without_layers, reading, rules)
        guesser = None if request.draft is None else run(drafts.start, request.draft, cache)
        self.state = State(cache, begun, guesser)
        found = jax.tree.map(np.array, Progress(first, begun.finish))  # Copied, since the state is given away next.
        self._inform_draft(at_least_once=True)
        return found, late[sources]

    def put(self, row: int, slot: int, rules: Rules, following: Iterable[int]) -> Progress:
        """Begin one row. Its prompt is read with those of the `following` ones, and copied from there."""
        prompt = row // self._request.samples
        if self.occupants[slot] != row:
            self._keep_processor_states([slot])
        if self._request.slots == self._request.samples == 1:  # There may be no room for a second cache.
            del self.state
            return self.fill(np.array([row]), rules, None)[0]
        if prompt not in self._staged[0]:
            self._staged = ([], None, None)
            self._stage(itertools.chain([row], following))
        prompts, reading, cache = self._staged
        self.occupants[slot], places = row, (np.int32(prompts.index(prompt)), np.int32(slot))
        model = self._request.model_for(np.array([prompt]))
        self.state, found = self._programs.run(admit, model.without_layers, self.state, cache, reading, rules, *places)
        self._inform_draft(at_least_once=False)
        return jax.device_get(found)

    def processor_states(self) -> Any:
        """The last of every row."""
        states = None if self.state.rows.past is None else self.state.rows.past.state
        if not self._processor_states:
            return states
        self._keep_processor_states(range(len(self.occupants)))
        leaves, tree = jax.tree.flatten(states)
        kept = jax.device_put(self._processor_states, self._request.model.device)

        def like(leaf: jax.Array, data: jax.Array) -> jax.Array:
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else data

        return jax.tree.unflatten(tree, map(like, leaves, kept))

    def _keep_processor_states(self, slots: Sequence[int]) -> None:
        for index, leaf in enumerate(jax.tree.leaves(self.state.rows.past and self.state.rows.past.state)):
            values = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)[list(slots)]
            if index == len(self._processor_states):
                self._processor_states.append(np.zeros((self._request.rows, *values.shape[1:]), values.dtype))
            self._processor_states[index][self.occupants[list(slots)]] = values

    def _stage(self, rows: Iterable[int]) -> None:
        distinct = (prompt for prompt, _ in itertools.groupby(row // self._request.samples for row in rows))
        prompts = list(itertools.islice(distinct, self._request.staged))
        spare = self._request.staged - len(prompts)
        ids = [self._prompts[prompt] for prompt in prompts] + [_NO_TOKENS] * spare
        padded = np.array(prompts + [0] * spare)
        self._staged = prompts, *self._read(padded, ids, self._new_cache(padded))

    def _read(self, prompts: np.ndarray, ids: Sequence[np.ndarray], cache: Cache) -> tuple[Reading, Cache]:
        self.prompt_tokens += sum(map(len, ids))
        request, width = self._request, self._pace.chunk(len(ids), max(map(len, ids)))
        return read(self._programs, request.model_for(prompts), ids, cache, width, request.rules.captures)

    def _new_cache(self, prompts: np.ndarray) -> Cache:
        request = self._request
        sizes = {"length": request.cache_length, "dtype": request.cache_dtype}
        return self._programs.run(new_cache, request.model.without_layers, request.needed[prompts], **sizes)

    def _inform_draft(self, *, at_least_once: bool) -> None:
        """A draft model reads long prompts here, in large pieces. The loop gives it whatever is left."""
        draft, width = self._request.draft, self._pace.chunk(len(self.occupants), self._request.cache_length)
        while draft is not None and draft.model is not None and self.state.guesser is not None:
            lag = np.asarray(self.state.cache.position) - np.asarray(self.state.guesser.read)
            if not at_least_once and lag[np.asarray(self.state.rows.lengths) == 1].max(initial=0) <= drafts.CATCH_UP:
                return
            self.state, at_least_once = self._programs.run(_catch_up, draft.model, self.state, width=width), False


def _catch_up(model: Any, state: State, *, width: int) -> State:
    assert state.guesser is not None
    unread = Last.unread(model, len(state.rows.token))
    guesser, _ = drafts.catch_up(model, state.guesser, state.cache, state.rows, state.cache.position, unread, width)
    return replace(state, guesser=guesser)


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
