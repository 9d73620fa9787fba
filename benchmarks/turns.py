"""The sides of a row take turns on the same cores, so that a machine whose speed drifts treats them alike."""

import importlib
from collections.abc import Sequence
from typing import NamedTuple, Self

from benchmarks import machine, results
from benchmarks.engines import COMMAND, IN_A_WORKER, LIMITS, Call, Turn
from benchmarks.row import Effort, Measure, Model, Row, Side
from benchmarks.worker import Worker

_TRIAL = Effort(3, 2)
_HOPELESS, _LEAST_ROUNDS = 0.8, 3
"""A peer's setting drops out when its best sample is below this share of another's median, after that many rounds."""
_LIMITS = [
    *(("bandwidth", "bandwidth", {"streams": count, "ahead": ahead}) for count in (1, 2, 16) for ahead in (0, 1024)),
    *((kind, "arithmetic", {"kind": kind}) for kind in ("int8", "float32")),
]
"""The name of each limit, and the work of each way to reach it."""


class Entry(NamedTuple):
    """A side at one setting, and its samples in each round."""

    side: Side
    setting: str
    rounds: list[list[float]]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.side.name, self.setting)))

    @property
    def samples(self) -> list[float]:
        return [sample for samples in self.rounds for sample in samples]

    @property
    def median(self) -> float:
        return results.median(self.rounds)


class Engines:
    """Keeps one worker for each Python engine and setting, until another model is asked of it."""

    def __init__(self, cores: list[int]) -> None:
        self._cores = cores
        self._workers: dict[tuple[str, str], tuple[Model, Worker]] = {}
        self._settled: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1][1].close()

    def others_seconds(self) -> float:
        return machine.others_seconds(self._cores, [worker.process.pid for _, worker in self._workers.values()])

    def measure(self, row: Row, *, with_limits: bool = False) -> tuple[Entry, list[Entry], dict[str, float]]:
        """Ours, each peer at each setting that stayed in to the end, and the machine's limits.

        Those move by half within seconds on a shared machine, so they take their turns too, each just after ours.
        """
        ours = Entry(row.ours, "", [])
        peers = [Entry(side, setting, []) for side in row.peers for setting in self._settings(side)]
        ways = [Entry(Side(name, LIMITS, row.ours.model, *work), "", []) for name, *work in _LIMITS if with_limits]
        for entry in (ours, *peers):
            self._warm_up(entry, row.measure)
        for index in range(row.effort.rounds):
            # llama.cpp may take long to fill a cache, so it goes first, and its samples lie next to ours.
            for entry in (ours, *peers) if index % 2 else (*peers, ours):
                entry.rounds.append(self._samples(entry, row.measure, row.effort))
                for way in ways if entry is ours else ():
                    way.rounds.append(self._samples(way, Measure.RATE, row.effort))
            if row.measure.more_is_better and index + 1 >= _LEAST_ROUNDS:
                peers = contenders(peers)
        return ours, peers, {way.name: way.median for way in sorted(ways, key=lambda way: way.median)}

    def _settings(self, side: Side) -> Sequence[str]:
        if side.trial is None or len(side.settings) == 1:
            return side.settings
        key = repr((side.engine, side.trial.model.name, side.trial.work, side.trial.arguments))
        if key not in self._settled:
            entries = [Entry(side.trial, setting, []) for setting in side.settings]
            for _ in range(_TRIAL.rounds):
                for entry in entries:
                    entry.rounds.append(self._samples(entry, Measure.RATE, _TRIAL))
            self._settled[key] = max(entries, key=lambda entry: entry.median).setting
        return [self._settled[key]]

    def _warm_up(self, entry: Entry, measure: Measure) -> None:
        """llama.cpp does so in each of its turns. A command's first run fills its caches on disk."""
        entry.side.model.file()
        if entry.side.engine == COMMAND:
            self.turn(entry.side, entry.setting)
        elif entry.side.engine in IN_A_WORKER and measure is Measure.RATE:
            self.turn(entry.side, entry.setting, repeats=0, warm_up=True)

    def _samples(self, entry: Entry, measure: Measure, effort: Effort) -> list[float]:
        if afresh := measure is not Measure.RATE:
            self.close()
        turn = self.turn(entry.side, entry.setting, effort.repeats, warm_up=not afresh)
        samples = {Measure.PEAK: [turn.peak_bytes / 1e6], Measure.START: [turn.first_seconds]}.get(measure, turn.rates)
        if not samples:
            raise RuntimeError(f"{entry.name} printed no figure")
        return samples

    def turn(self, side: Side, setting: str = "", repeats: int = 1, *, warm_up: bool = False) -> Turn:
        call = Call(str(side.model.file()), setting, repeats, warm_up, self._cores)
        if side.engine not in IN_A_WORKER:
            return getattr(importlib.import_module(f"benchmarks.engines.{side.engine}"), side.work)(
                call, **side.arguments
            )
        key = side.engine, setting
        if key in self._workers and self._workers[key][0] != side.model:
            self._workers.pop(key)[1].close()
        if key not in self._workers:
            self._workers[key] = side.model, Worker(side.engine, self._cores)
        return self._workers[key][1].turn(side.work, call, side.arguments)


def contenders(entries: Sequence[Entry]) -> list[Entry]:
    best = max(entry.median for entry in entries)
    return [entry for entry in entries if max(entry.samples) >= _HOPELESS * best]
