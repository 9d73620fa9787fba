"""The work that each engine can be timed on. A work is a function of a `Call` and its own arguments.

Those of the Python engines run in a worker: they prepare, and give a function that measures tokens/s once. The others
run a program, and give its `Turn`.
"""

import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

OURS, TRANSFORMERS, LLAMACPP, COMMAND, LIMITS = "ours", "transformers", "llamacpp", "command", "limits"
"""Each is a module here."""
IN_A_WORKER = (OURS, TRANSFORMERS, LIMITS)

RANK, ALPHA, LEARNING_RATE = 16, 32, 1e-4
STUDY_PROMPT = 16

type Meter = Callable[[], float]


class Call(NamedTuple):
    path: str
    setting: str
    repeats: int
    warm_up: bool
    cores: list[int]


class Turn(NamedTuple):
    rates: list[float]
    peak_bytes: float
    """Resident, for the whole process."""
    first_seconds: float
    """From the start of the process to its first result."""


def on_the_clock(run: Callable[[], Any], tokens: int | None = None) -> Meter:
    """Unless their number is known beforehand, `run` says how many tokens it made."""

    def meter() -> float:
        start = time.perf_counter()
        made = run()
        return (tokens or made) / (time.perf_counter() - start)

    return meter


def random_ids(vocab_size: int, rows: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(1, vocab_size), k=length) for _ in range(rows)]


def requests(vocab_size: int, count: int, longest: int) -> tuple[list[list[int]], list[int]]:
    """Prompts of 8 to 64 tokens, and a limit for each."""
    rng = random.Random(0)
    prompts = [prompt[: rng.randint(8, 64)] for prompt in random_ids(vocab_size, count, 64)]
    return prompts, [rng.randint(max(1, longest // 16), longest) for _ in prompts]


def steering(width: int, count: int) -> tuple[list[float], list[float]]:
    """A direction, and strengths."""
    rng = random.Random(0)
    return [rng.gauss() for _ in range(width)], [8 * index / count - 4 for index in range(count)]
