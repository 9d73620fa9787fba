"""The host's side of generation: calls the compiled core some steps at a time, and refills free slots."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError, NumericalError
from realizar_jax.generation.choosing import Choices, Reading, Rules, begin
from realizar_jax.generation.drafts import MOST_GUESSES, Guesser
from realizar_jax.generation.loop import Progress, State, admit, advance
from realizar_jax.generation.pace import pace_of
from realizar_jax.generation.programs import Programs, with_jit
from realizar_jax.generation.reader import read
from realizar_jax.generation.request import Request, new_cache
from realizar_jax.generation.results import Finish, Stats
from realizar_jax.loading.progress import progress
from realizar_jax.model.cache import Cache
from realizar_jax.placement.devices import describe_device

_SECONDS_A_CALL = 0.1  # Ctrl-C, stop strings and free slots wait for about two calls.


@dataclass(frozen=True)
class Piece:
    """What one call added to one row."""

    row: int
    choices: Choices
    """With no axis of rows, and no padding."""
    finish: Finish


class Driver:
    """One generation, from its request to its last token.

    Args:
        allowed: Gives a grammar's bits for some rows. It is asked again after each of their tokens is delivered.
        checkpoint_at: For a single prompt, after how many of its tokens to keep the cache as `checkpoint`.
    """

    def __init__(
        self,
        request: Request,
        prompts: Sequence[np.ndarray],
        allowed: Callable[[np.ndarray], np.ndarray] | None = None,
        checkpoint_at: int | None = None,
    ) -> None:
        self._checkpoint_at = checkpoint_at
        self._request, self._prompts, self._allowed = request, prompts, allowed
        self._model, self._device = request.model, request.model.device
        if request.draft and request.draft.model and request.draft.model.device != self._device:
            raise InputError(f"the draft model is on {request.draft.model.device}, and the model on {self._device}")
        self._pace, self.programs = pace_of(self._device.platform), Programs(self._device)
        self._limits, self._lengths = request.rules.max_new_tokens.copy(), np.zeros(request.rows, np.int64)
        self._finish = np.full(request.rows, Finish.RUNNING, np.int32)
        self._slot_rules: Rules | None = None
        self._staged: tuple[list[int], Any, Any] = ([], None, None)
        self._steps = 1
        self._prompt_tokens = self._guessed = self._accepted = 0
        self._prefill_seconds = self._seconds = 0.0
        self.checkpoint: Cache | None = None
        self.cache: Cache | None = None
        """After the last piece, that of all rows, if they fitted in the slots."""
        self.processor_state: Any = None

    def pieces(self, *, streaming: bool = False) -> Generator[Piece, None, None]:
        """The tokens as they come. When `streaming`, calls are as short as the device allows."""
        request, self._streaming = self._request, streaming
        if not request.rows:
            return
        # The longest go first, so that the last rows end together.
        waiting = deque(request.rules.row if request.slots == request.rows else np.argsort(-self._limits, stable=True))
        self._occupants = np.array([waiting.popleft() for _ in range(request.slots)])
        self._started = self.programs.clock()
        with progress("Generating", request.rows, hidden=streaming or request.rows == 1) as self._advance_bar:
            yield from self._start()
            while waiting or self._running().any():
                yield from self._decode(until_a_slot_is_free=bool(waiting))
                self._keep_processor_state()
                yield from self._refill(waiting)
            self._keep_processor_state()
        self.cache = self._state.cache if request.slots == request.rows else None

    def stop(self, row: int) -> None:
        """Spend no more work on this row. Tokens that are on their way still come."""
        self._limits[row], self._slot_rules = 0, None

    def stats(self, new_tokens: int) -> Stats:
        request, window = self._request, None if self._request.cache is None else self._request.cache.window
        return Stats(
            rows=request.rows,
            prompt_tokens=self._prompt_tokens,
            new_tokens=new_tokens,
            prefill_seconds=self._prefill_seconds,
            decode_seconds=max(0.0, self._seconds - self._prefill_seconds),
            compilations=self.programs.compilations,
            compile_seconds=self.programs.compile_seconds,
            guessed_tokens=self._guessed,
            accepted_tokens=self._accepted,
            device=describe_device(self._device),
            precision=self._model.options.precision,
            kernels=self._model.kernels(rows=request.slots, cache_dtype=request.cache_dtype, window=window),
        )

    def _read(self, prompts: Sequence[np.ndarray], cache: Cache) -> tuple[Reading, Cache]:
        self._prompt_tokens += sum(map(len, prompts))
        return read(self.programs, self._model, prompts, cache, self._pace.chunk(len(prompts), max(map(len, prompts))))

    def _start(self) -> Iterator[Piece]:
        """Fill all the slots at once."""
        request, run = self._request, self.programs.run
        with self._prefilling():
            prompts = self._occupants // request.samples
            prompts, sources = np.unique(prompts, return_inverse=True) if request.samples > 1 else (prompts, prompts)
            reading, cache = self._read_first(prompts)
            if request.samples > 1:
                reading, cache = run(_take, (reading, cache), sources.astype(np.int32))
            rows, first = run(begin, self._model, reading, self._rules(self._occupants))
            self._state = State(
                cache, rows, None if request.draft is None else run(_start_guesser, request.draft, cache)
            )
            found = jax.device_get(Progress(first, rows.finish))
        yield from self._deliver(self._occupants, found)

    def _read_first(self, prompts: np.ndarray) -> tuple[Reading, Cache]:
        given, ids, cut = self._request.cache, [self._prompts[prompt] for prompt in prompts], self._checkpoint_at

        def own() -> Cache:
            return self._new_cache(prompts) if given is None else jax.device_put(given, self._device, may_alias=False)

        if cut:
            given, ids = self._read([ids[0][:cut]], own())[1], [ids[0][cut:]]
        self.checkpoint = None if cut is None else given
        return self._read(ids, own())

    def _refill(self, waiting: deque[int]) -> Iterator[Piece]:
        """A row that ends at its first token frees its slot again."""
        samples = self._request.samples
        while waiting and (free := np.flatnonzero(~self._running())).size:
            with self._prefilling():
                if waiting[0] // samples not in self._staged[0]:
                    self._stage(waiting)
                prompts, reading, cache = self._staged
                row, slot = waiting.popleft(), free[0]
                self._occupants[slot], self._slot_rules = row, None
                arguments = (
                    reading,
                    self._rules(np.array([row])),
                    np.int32(prompts.index(row // samples)),
                    np.int32(slot),
                )
                self._state, found = self.programs.run(admit, self._model, self._state, cache, *arguments)
            yield from self._deliver(np.array([row]), jax.device_get(found))
            if self._finish[row] != Finish.RUNNING:
                self._keep_processor_state()

    def _stage(self, waiting: deque[int]) -> None:
        """Read the next few prompts into a cache of their own, from which all their samples are copied."""
        prompts: list[int] = []
        for row in waiting:
            if (prompt := row // self._request.samples) not in prompts:
                prompts.append(prompt)
            if len(prompts) == self._pace.staged:
                break
        spare = self._pace.staged - len(prompts)
        ids = [self._prompts[prompt] for prompt in prompts] + [np.zeros(0, np.int32)] * spare
        self._staged = prompts, *self._read(ids, self._new_cache(np.array(prompts + [0] * spare)))

    def _decode(self, *, until_a_slot_is_free: bool) -> Iterator[Piece]:
        """Keeps one call queued behind the running one, so the device never waits for the host or for the reader."""
        model, draft, pace, occupants = self._model, self._request.draft, self._pace, self._occupants
        fixed = pace.fixed and draft is None and self._allowed is None
        queued: deque[tuple[int, Progress]] = deque()

        def wanted() -> int:
            """Passes beyond those that are queued."""
            running = self._running()
            if not running.any() or (until_a_slot_is_free and not running.all()):
                return 0
            left = (self._limits - self._lengths)[occupants[running]].clip(1)
            return int(left.min() if until_a_slot_is_free else left.max()) - sum(count for count, _ in queued)

        program = None
        try:
            while wanted() > 0 or queued:
                while wanted() > 0 and len(queued) < (2 if self._allowed is None else 1):
                    count = pace.steps if fixed else min(self._steps, wanted())
                    if self._slot_rules is None or self._allowed:
                        self._slot_rules = jax.device_put(self._rules(occupants), self._device)
                    arguments = (model, draft, self._state, self._slot_rules, None if fixed else np.int32(count))
                    width = pace.steps * (1 if draft is None else 1 + MOST_GUESSES)
                    program = program or self.programs.compile(advance, *arguments, width=width)
                    self._state, found = with_jit(program, *arguments)
                    queued.append((count, found))
                count, found = queued.popleft()
                before = self._seconds
                yield from self._deliver(occupants, jax.device_get(found))
                if not self._streaming and self._allowed is None:
                    fitting = int(_SECONDS_A_CALL * count / max(self._seconds - before, 1e-9))
                    self._steps = max(1, min(fitting, 2 * self._steps, pace.steps))
        finally:
            jax.block_until_ready([found for _, found in queued])  # Leave nothing running, on Ctrl-C too.

    def _deliver(self, rows: np.ndarray, found: Progress) -> Iterator[Piece]:
        self._seconds = self.programs.clock() - self._started
        if (failed := rows[found.finish == Finish.NOT_FINITE]).size:
            raise NumericalError(
                f"row {failed[0]} has no token to choose: a weight holds NaN, an activation overflowed, "
                "or the sampler rules out every token"
            )
        counts = (found.choices.tokens >= 0).sum(-1)
        self._advance_bar(int((self._finish[rows] != found.finish).sum()))
        self._lengths[rows] += counts
        self._finish[rows] = found.finish
        self._guessed, self._accepted = self._guessed + int(found.guessed), self._accepted + int(found.accepted)
        for slot in np.flatnonzero(counts):
            choices = Choices(*(part[slot, : counts[slot]] for part in found.choices))
            yield Piece(int(rows[slot]), choices, Finish(found.finish[slot]))

    def _running(self) -> np.ndarray:
        return self._finish[self._occupants] == Finish.RUNNING

    def _rules(self, rows: np.ndarray) -> Rules:
        allowed = None if self._allowed is None else self._allowed(rows)
        return replace(self._request.rules.of_rows(rows), max_new_tokens=self._limits[rows], allowed=allowed)

    def _new_cache(self, prompts: np.ndarray) -> Cache:
        request = self._request
        sizes = {"length": request.cache_length, "dtype": request.cache_dtype}
        return self.programs.run(new_cache, self._model, request.needed[prompts], **sizes)

    def _keep_processor_state(self) -> None:
        def keep(new: jax.Array, kept: jax.Array | None = None) -> jax.Array:
            kept = jnp.broadcast_to(new[0], (self._request.rows, *new.shape[1:])) if kept is None else kept
            return kept.at[self._occupants.copy()].set(new)

        if past := self._state.rows.past:
            earlier = () if self.processor_state is None else (self.processor_state,)
            self.processor_state = jax.tree.map(keep, past.state, *earlier)

    @contextlib.contextmanager
    def _prefilling(self) -> Iterator[None]:
        start = self.programs.clock()
        yield
        self._prefill_seconds += self.programs.clock() - start


def _take(tree: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)


def _start_guesser(draft: Any, beside: Cache) -> Guesser:
    return Guesser.start(draft, beside)
