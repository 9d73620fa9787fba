"""The host's side of generation: calls the compiled core some steps at a time, and times it."""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np

from realizar_jax.errors import NumericalError
from realizar_jax.generation.loop import Rows, advance, begin
from realizar_jax.generation.programs import Programs, with_jit
from realizar_jax.generation.prompts import pad
from realizar_jax.generation.request import Request
from realizar_jax.generation.results import Finish, Stats
from realizar_jax.generation.steps import read_chunk
from realizar_jax.model.cache import Cache, init_cache
from realizar_jax.placement.devices import describe_device

_SECONDS_A_CALL = 0.1  # Ctrl-C and stop strings wait for about two calls.


@dataclass(frozen=True)
class Pace:
    """How work is cut into calls on one kind of device."""

    chunks: tuple[int, ...]
    """The lengths that a piece of a prompt is padded to."""
    steps: int
    """The most decode steps in a call."""
    fixed: bool
    """Whether every call runs that many, whatever happens to the rows."""


_PACES = {
    "cpu": Pace(chunks=(32, 128, 512), steps=32, fixed=False),
    "accelerator": Pace(chunks=(32, 128, 512, 1024, 2048), steps=8, fixed=True),
}


def pace_of(platform: str) -> Pace:
    return _PACES.get(platform, _PACES["accelerator"])


@dataclass(frozen=True)
class Piece:
    """What one call added: `[batch, steps]` with -1 and 0 after a row's end, and how the rows stand after it."""

    tokens: np.ndarray
    logprobs: np.ndarray
    finish: np.ndarray

    def __post_init__(self) -> None:
        if (self.finish == Finish.NOT_FINITE).any():
            raise NumericalError("the logits are not finite: a weight holds NaN, or an activation overflowed")

    @property
    def is_last(self) -> bool:
        return not (self.finish == Finish.RUNNING).any()


class Driver:
    """One generation, from its request to its last token."""

    cache: Cache

    def __init__(self, request: Request) -> None:
        self._request, self._model, self._device = request, request.model, request.model.device
        self._rules = jax.device_put(request.rules, self._device)
        self._pace = pace_of(self._device.platform)
        self._programs = Programs(self._device)
        self._prompts = [
            ids[real] for ids, real in zip(np.asarray(request.tokens), np.asarray(request.mask), strict=True)
        ]

    def pieces(self, *, streaming: bool = False) -> Generator[Piece, None, None]:
        """The tokens as they come. When `streaming`, calls are as short as the device allows."""
        self._started = self._programs.clock()
        rows = self._prefill()
        fetched = jax.device_get(rows)
        self._prefilled = self._decoded = self._programs.clock()
        first = Piece(fetched.token[:, None], fetched.logprob[:, None], fetched.finish)
        yield first
        if not first.is_last:
            yield from self._decode(rows, streaming)

    def stop(self, row: int) -> None:
        """Spend no more work on this row. Tokens that are on their way still come."""
        limits = np.array(self._rules.max_new_tokens)
        limits[row] = 0
        self._rules = replace(self._rules, max_new_tokens=jax.device_put(limits, self._device))

    def stats(self, new_tokens: int) -> Stats:
        return Stats(
            rows=len(self._prompts),
            prompt_tokens=sum(map(len, self._prompts)),
            new_tokens=new_tokens,
            prefill_seconds=self._prefilled - self._started,
            decode_seconds=self._decoded - self._prefilled,
            compile_seconds=self._programs.compile_seconds,
            device=describe_device(self._device),
            precision=self._model.options.precision,
            kernels=self._model.kernels(),
        )

    def _prefill(self) -> Rows:
        model, run, chunks, batch = self._model, self._programs.run, self._pace.chunks, len(self._prompts)
        if self._request.cache is None:
            self.cache = run(init_cache, model, batch=batch, length=self._request.cache_length)
        else:
            self.cache = jax.device_put(self._request.cache, self._device, may_alias=False)
        logits = np.zeros((batch, model.config.vocab_size), np.float32)
        longest = max(map(len, self._prompts))
        for start in range(0, longest, chunks[-1]):
            width = next((width for width in chunks if width >= longest - start), chunks[-1])
            tokens, mask = pad([prompt[start : start + width] for prompt in self._prompts], width)
            logits, self.cache = run(read_chunk, model, tokens.astype(np.int32), mask, self.cache, logits)
        return run(begin, logits, self.cache.position, self._rules)

    def _decode(self, rows: Rows, streaming: bool) -> Iterator[Piece]:
        """Keeps one call queued behind the running one, so the device never waits for the host or for the reader."""
        model, pace, clock = self._model, self._pace, self._programs.clock

        def limit(steps: int) -> np.int32 | None:
            return None if pace.fixed else np.int32(steps)

        program = self._programs.compile(advance, model, self.cache, rows, self._rules, limit(1), width=pace.steps)
        left = self._request.max_new_tokens - 1
        steps = pace.steps if pace.fixed else 1
        queued: deque[tuple[int, tuple[jax.Array, ...]]] = deque()
        try:
            while left or queued:
                while left and len(queued) < 2:
                    count = min(steps, left)
                    arguments = (model, self.cache, rows, self._rules, limit(count))
                    self.cache, rows, tokens, logprobs = with_jit(program, *arguments)
                    queued.append((count, (tokens, logprobs, rows.finish)))
                    left -= count
                count, arrays = queued.popleft()
                tokens, logprobs, finish = jax.device_get(arrays)
                piece = Piece(tokens[:, :count], logprobs[:, :count], finish)
                previous, self._decoded = self._decoded, clock()
                yield piece
                if piece.is_last:
                    return
                if not (pace.fixed or streaming):
                    fitting = int(_SECONDS_A_CALL * count / (self._decoded - previous))
                    steps = max(1, min(fitting, 2 * steps, pace.steps))
        finally:
            jax.block_until_ready(rows)  # Leave nothing running, on Ctrl-C too.
