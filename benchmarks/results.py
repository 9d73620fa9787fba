"""What was measured, as JSON holds it, and whether a target holds."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from benchmarks.costs import Cost
from benchmarks.row import Measure, Table, Target

type Rounds = list[list[float]]


@dataclass(frozen=True, kw_only=True)
class Result:
    table: Table
    group: str
    title: str
    model: str
    weights: str
    arguments: dict[str, Any]
    measure: Measure
    target: Target
    cost: Cost | None = None
    limits: dict[str, float] = field(default_factory=dict)
    """The machine's, while the first row ran or one whose target names a share."""
    ours: Rounds = field(default_factory=list)
    peers: dict[str, Rounds] = field(default_factory=dict)
    seconds: float = 0.0
    """That the row took, with all its preparation."""
    share_of_other_work: float = 0.0
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"table": self.table.value, "measure": self.measure.value}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        typed = {"table": Table(fields["table"]), "measure": Measure(fields["measure"])}
        typed |= {"target": Target(*fields["target"]), "cost": fields["cost"] and Cost(*fields["cost"])}
        return cls(**{**fields, **typed})

    @property
    def figure(self) -> float:
        return median(self.ours)

    @property
    def peer(self) -> str:
        return (max if self.measure.more_is_better else min)(self.peers, key=lambda name: median(self.peers[name]))

    @property
    def peer_figure(self) -> float:
        return median(self.peers[self.peer])

    @property
    def ratio(self) -> float:
        return self.figure / self.peer_figure

    @property
    def uncertainty(self) -> float | None:
        """The standard error of the rounds' own ratios, as a share."""
        pairs = zip(self.ours, self.peers[self.peer], strict=True)
        logs = [math.log(statistics.median(ours) / statistics.median(theirs)) for ours, theirs in pairs]
        return statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else None

    @property
    def share(self) -> float:
        return self.figure * self.cost.bytes / self.limits["bandwidth"]

    @property
    def holds(self) -> bool | None:
        """None if there is no target."""
        ratio, share = self.target
        if ratio is None and share is None:
            return None
        if self.error:
            return False
        by_ratio = ratio is not None and (self.ratio >= ratio if self.measure.more_is_better else self.ratio <= ratio)
        return by_ratio or (share is not None and self.share >= share)


def median(rounds: Rounds) -> float:
    return statistics.median(sample for samples in rounds for sample in samples)


@dataclass(kw_only=True)
class Report:
    machine: str
    versions: dict[str, str]
    seed: int
    results: list[Result] = field(default_factory=list)
    mean_kl: dict[str, dict[str, float]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"results": [result.to_json() for result in self.results]}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "results": list(map(Result.from_json, fields["results"]))})

    @property
    def limits(self) -> list[dict[str, float]]:
        return [result.limits for result in self.results if result.limits]

    def limit(self, name: str) -> float:
        return statistics.median(limits[name] for limits in self.limits)
