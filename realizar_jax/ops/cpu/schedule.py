"""The order in which a projection takes its tokens: the real ones only, grouped by the matrix that they chose.

Each token gets a *place*. An expert's places follow one another, cut into *tiles* that are multiplied at once, and
into *runs* of many tiles that meet a panel in one task. A call with no choice has a single expert.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from realizar_jax.ops.cpu.emit import I8, I32, I64, Value, Variable, ceil_div
from realizar_jax.ops.cpu.pool import thread_limit

_TILE_FIELDS, _RUN_FIELDS = 2, 3
_TASKS_A_THREAD = 4  # With fewer, some threads finish long before others.
_SHORTEST_RUN = 48  # Each run unpacks the weights again.


@dataclass(frozen=True)
class Tiling:
    sizes: tuple[int, ...]
    """Ascending. All of an expert's tiles are full but the last, which takes the first size that holds it."""
    longest_run: int = 528
    threads: int = field(default_factory=thread_limit)

    @property
    def full(self) -> int:
        return self.sizes[-1]

    @property
    def run(self) -> int:
        return self.longest_run // self.full * self.full

    def run_for(self, tokens: Value, tasks: Value) -> Value:
        """Shorter than `run` if the `tasks` that each run makes would leave threads idle."""
        wanted = ceil_div(tokens, ceil_div(_TASKS_A_THREAD * self.threads, tasks.maximum(1))).maximum(_SHORTEST_RUN)
        return (ceil_div(wanted, self.full) * self.full).minimum(self.run)

    def size(self, tokens: Value) -> Value:
        chosen = tokens.code.value(self.full)
        for size in reversed(self.sizes[:-1]):
            chosen = (tokens > size).select(chosen, size)
        return chosen

    def most_places(self, tokens: int, experts: int) -> int:
        spare = max(size - smaller - 1 for smaller, size in zip((0, *self.sizes), self.sizes, strict=False))
        return tokens + spare * min(tokens, experts)


class Tokens(NamedTuple):
    total: Value
    real: Value
    choice: Value | None
    experts: Value

    @contextmanager
    def each_real(self) -> Iterator[tuple[Value, Value | int]]:
        """A loop over the real tokens and their experts."""
        code = self.total.code
        with code.loop(self.total) as token, code.when((self.real + token).load(I8) > 0):
            yield token, 0 if self.choice is None else _get(self.choice, token).maximum(0).minimum(self.experts - 1)


class Schedule(NamedTuple):
    """Tables of int32. They share one buffer, and so for a single token one cache line."""

    order: Value
    tiles: Value
    runs: Value
    sizes: Value
    """How many tokens each expert has."""
    next_places: Value

    @staticmethod
    def length(places: int, experts: int) -> int:
        return (1 + _TILE_FIELDS + _RUN_FIELDS) * places + 2 * experts

    @classmethod
    def within(cls, buffer: Value, places: Value, experts: Value) -> Self:
        tables = [buffer]
        for length in (places, _TILE_FIELDS * places, _RUN_FIELDS * places, experts):
            tables.append(tables[-1] + 4 * length)
        return cls(*tables)

    def token(self, place: Value) -> Value:
        return _get(self.order, place)

    def tile(self, index: Value) -> list[Value]:
        """Its first place, and how many tokens it has."""
        return [_get(self.tiles, _TILE_FIELDS * index + entry) for entry in range(_TILE_FIELDS)]

    def run(self, index: Value) -> list[Value]:
        """Its first place, how many tokens it has, and its expert."""
        return [_get(self.runs, _RUN_FIELDS * index + entry) for entry in range(_RUN_FIELDS)]

    def fill(self, tokens: Tokens, tiling: Tiling, tasks: Value) -> tuple[Value, Value]:
        """Gives the numbers of tiles and of runs. Each run makes that many `tasks`."""
        unplaced = Variable(tokens.total.code.value(0))
        self.sizes.clear(4 * tokens.experts)
        with tokens.each_real() as (_, expert):
            _count_up(self.sizes, expert)
            unplaced.value += 1
        counts = self._lay_out(unplaced, tokens.experts, tiling, tiling.run_for(unplaced.value, tasks))
        with tokens.each_real() as (token, expert):
            _put(self.order, _count_up(self.next_places, expert), token)
        return counts

    def _lay_out(self, unplaced: Variable, experts: Value, tiling: Tiling, run: Value) -> tuple[Value, Value]:
        """Busier experts come later, where threads claim fewer tasks at a time, so that all finish together."""
        code = experts.code
        tiles, runs, place, least = (Variable(code.value(start)) for start in (0, 0, 0, 1))
        with code.repeat(lambda: unplaced.value > 0):
            with code.loop(experts) as expert:
                size = _get(self.sizes, expert)
                with code.when((size >= least.value) & (size < 2 * least.value)):
                    _put(self.next_places, expert, place.value)
                    with code.loop(size, step=run) as first:
                        _append(self.runs, runs, place.value + first, (size - first).minimum(run), expert)
                    with code.loop(size, step=tiling.full) as first:
                        _append(self.tiles, tiles, place.value, (size - first).minimum(tiling.full))
                        place.value += tiling.size(size - first)
                    unplaced.value -= size
            least.value *= 2
        return tiles.value, runs.value


def _get(table: Value, index: Value | int) -> Value:
    return (table + 4 * index).load(I32).to(I64)


def _put(table: Value, index: Value | int, value: Value) -> None:
    (table + 4 * index).store(value.to(I32))


def _count_up(table: Value, index: Value | int) -> Value:
    """Gives the entry as it was."""
    before = _get(table, index)
    _put(table, index, before + 1)
    return before


def _append(table: Value, rows: Variable, *fields: Value) -> None:
    for offset, entry in enumerate(fields):
        _put(table, len(fields) * rows.value + offset, entry)
    rows.value += 1
