"""The host's side of generation: calls the compiled core some steps at a time, and refills free slots."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from realizar_jax.errors import InputError, NumericalError
from realizar_jax.generation.choosing import Choices, Rules
from realizar_jax.generation.drafts import MOST_GUESSES
from realizar_jax.generation.loop import Progress, advance
from realizar_jax.generation.programs import Programs, with_jit
from realizar_jax.generation.request import Request
from realizar_jax.generation.results import Finish, Stats
from realizar_jax.generation.slots import Slots
from realizar_jax.loading.progress import progress
from realizar_jax.model.cache import Cache
from realizar_jax.model.values import select_rows
from realizar_jax.placement.devices import describe_device, spans_hosts
from realizar_jax.placement.pace import pace_of

_SECONDS_A_CALL = 0.1  # Ctrl-C, stop strings and free slots wait for about two calls.
_SECONDS_A_STREAMING_CALL = 0.05  # Text still seems to flow, and a fast model spends little on being called.
_FEW_ROWS = 8
_STEPS_ON_HOSTS = 8


@dataclass(frozen=True)
class Piece:
    """Some tokens of one row, and how it stands after them."""

    row: int
    choices: Choices
    """With no axis of rows, and no padding."""
    finish: Finish


class Driver:
    """One generation, from its request to its last token.

    Args:
        allowed: Gives a grammar's bits for some rows. It is asked again after each of their tokens is delivered.
        checkpoint_at: For a single prompt, after how many of its tokens to keep the cache as `slots.checkpoint`.
    """

    def __init__(
        self,
        request: Request,
        prompts: Sequence[np.ndarray],
        allowed: Callable[[np.ndarray], np.ndarray] | None = None,
        checkpoint_at: int | None = None,
    ) -> None:
        self._request, self._allowed, self._checkpoint_at = request, allowed, checkpoint_at
        self._model, self._device = request.model, request.model.device
        if request.draft and request.draft.model and request.draft.model.device != self._device:
            where = request.draft.model.device
            raise InputError(f"the draft model is on {where}, and the model on {self._device}: see `place`")
        self._pace, self.programs = pace_of(self._model.platform), Programs(self._device)
        self.slots = Slots(request, prompts, self.programs, self._pace)
        self._limits, self._lengths = request.rules.max_new_tokens.copy(), np.zeros(request.rows, np.int64)
        self._finish = np.full(request.rows, Finish.RUNNING, np.int32)
        self._slot_rules: Rules | None = None
        self._steps = 1
        self._guessed = self._accepted = 0
        self._prefill_seconds = self._seconds = 0.0
        self.cache: Cache | None = None
        """After the last piece, that of the rows in the slots."""
        self.processor_states: Any = None

    def pieces(self, *, streaming: bool = False) -> Generator[Piece, None, None]:
        """The tokens as they come. When `streaming`, calls are shorter, and the rows take turns with one token each."""
        request, self._streaming = self._request, streaming
        if not request.rows:
            return
        # The longest go first, so that the last rows end together.
        order = request.rules.row if request.slots == request.rows else np.argsort(-self._limits, stable=True)
        self._started, waiting = self.programs.clock(), deque(order[request.slots :])
        with progress("Generating", request.rows, hidden=streaming or request.rows == 1) as self._advance_bar:
            yield from self._start(order[: request.slots].copy())
            while waiting or self._running().any():
                yield from self._decode(until_a_slot_is_free=bool(waiting))
                while waiting and (free := np.flatnonzero(~self._running())).size:
                    yield from self._put(waiting.popleft(), int(free[0]), waiting)
        self.cache = self.slots.state.cache
        self.processor_states = self.slots.processor_states()

    def stop(self, row: int) -> None:
        """Spend no more work on this row. Tokens that are on their way still come."""
        self._limits[row], self._slot_rules = 0, None

    def stats(self, new_tokens: int) -> Stats:
        request = self._request
        return Stats(
            rows=request.rows,
            prompt_tokens=self.slots.prompt_tokens,
            new_tokens=new_tokens,
            prefill_seconds=self._prefill_seconds,
            decode_seconds=max(0.0, self._seconds - self._prefill_seconds),
            compilations=self.programs.compilations,
            compile_seconds=self.programs.compile_seconds,
            guessed_tokens=self._guessed,
            accepted_tokens=self._accepted,
            device=describe_device(self._device),
            precision=self._model.options.precision,
            kernels=self._model.kernels(rows=request.slots, cache_dtype=request.cache_dtype),
        )

    def _start(self, rows: np.ndarray) -> Iterator[Piece]:
        with self._prefilling():
            found, late = self.slots.fill(rows, self._rules(rows), self._checkpoint_at)
        yield from self._deliver(rows[~late], Progress(select_rows(found.choices, ~late), found.finish[~late]))
        for slot in np.flatnonzero(late).tolist():
            yield from self._put(rows[slot], slot, rows[slot + 1 :][late[slot + 1 :]])

    def _put(self, row: int, slot: int, following: Iterable[int]) -> Iterator[Piece]:
        with self._prefilling():
            found, self._slot_rules = self.slots.put(row, slot, self._rules(np.array([row])), following), None
        yield from self._deliver(np.array([row]), found)

    def _decode(self, *, until_a_slot_is_free: bool) -> Iterator[Piece]:
        """Keeps one call queued behind the running one, so the device never waits for the host or for the reader."""
        model, draft, pace, occupants = self.slots.model, self._request.draft, self._pace, self.slots.occupants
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
                    arguments = (model, draft, self.slots.state, self._slot_rules, None if fixed else np.int32(count))
                    width = pace.steps * (1 if draft is None else 1 + MOST_GUESSES)
                    program = program or self.programs.compile(
                        advance, *arguments, slight=self._is_slight(), width=width
                    )
                    self.slots.state, found = with_jit(program, *arguments)
                    queued.append((count, found))
                count, found = queued.popleft()
                before = self._seconds
                yield from self._deliver(occupants, jax.device_get(found))
                if self._allowed is None:
                    seconds = _SECONDS_A_STREAMING_CALL if self._streaming else _SECONDS_A_CALL
                    fitting = int(seconds * count / max(self._seconds - before, 1e-9))
                    # Hosts must make the same calls, and their clocks differ.
                    fitting = _STEPS_ON_HOSTS if spans_hosts(self._device) else fitting
                    self._steps = max(1, min(fitting, 4 * self._steps, pace.steps))
        finally:
            jax.block_until_ready([found for _, found in queued])  # Leave nothing running, on Ctrl-C too.

    def _deliver(self, rows: np.ndarray, found: Progress) -> Iterator[Piece]:
        self._seconds = self.programs.clock() - self._started
        counts = (found.choices.tokens >= 0).sum(-1)
        self._advance_bar(int((self._finish[rows] != found.finish).sum()))
        self._lengths[rows] += counts
        self._finish[rows] = found.finish
        self._guessed, self._accepted = self._guessed + int(found.guessed), self._accepted + int(found.accepted)
        most = max(1, counts.max(initial=0))
        size = 1 if self._streaming else most
        for start in range(0, most, size):
            for slot in np.flatnonzero(counts > start):
                stop = min(start + size, counts[slot])
                finish = Finish(found.finish[slot]) if stop == counts[slot] else Finish.RUNNING
                yield Piece(int(rows[slot]), select_rows(found.choices, (slot, slice(start, stop))), finish)
        # Only now is it known whether a stop string came first.
        if (failed := rows[(found.finish == Finish.NOT_FINITE) & (self._limits[rows] > 0)]).size:
            raise NumericalError(
                f"row {failed[0]} has no token to choose: a weight holds NaN, an activation overflowed, "
                "or the sampler rules out every token"
            )

    def _is_slight(self) -> bool:
        """Whether CPU kernels leave XLA next to nothing of a step."""
        draft = self._request.draft
        models = [self._model] if draft is None or draft.model is None else [self._model, draft.model]
        few = self._model.platform == "cpu" and self._request.slots <= _FEW_ROWS
        return few and not any("reference" in names for model in models for names in model.kernels().values())

    def _running(self) -> np.ndarray:
        return self._finish[self.slots.occupants] == Finish.RUNNING

    def _rules(self, rows: np.ndarray) -> Rules:
        allowed = None if self._allowed is None else self._allowed(rows)
        return replace(self._request.rules.of_rows(rows), max_new_tokens=self._limits[rows], allowed=allowed)

    @contextlib.contextmanager
    def _prefilling(self) -> Iterator[None]:
        start = self.programs.clock()
        yield
        self._prefill_seconds += self.programs.clock() - start
