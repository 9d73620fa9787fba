"""What a row of the benchmark is made of."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Model:
    name: str
    weights: str
    file: Callable[[], Path] = field(compare=False)
    """Makes it, unless it is there already."""
    one_layer: "Model | None" = field(default=None, compare=False)
    """Of the same width. Flash attention changes only attention, so the setting that wins here wins in the whole."""


@dataclass(frozen=True)
class Side:
    name: str
    engine: str
    model: Model
    work: str
    """A function of the engine's module."""
    arguments: dict[str, Any]
    settings: tuple[str, ...] = ("",)
    """A peer is shown at its best."""
    trial: "Side | None" = None
    """Cheaper work to choose the setting by. Without it, every setting runs the work itself."""


class Measure(enum.Enum):
    """All but the first take a new process for each sample."""

    RATE = "rate"
    COLD_RATE = "cold rate"
    PEAK = "peak"
    START = "start"

    @property
    def unit(self) -> str:
        return {Measure.PEAK: "MB", Measure.START: "s"}.get(self, "tokens/s")

    @property
    def more_is_better(self) -> bool:
        return self in (Measure.RATE, Measure.COLD_RATE)


class Target(NamedTuple):
    """Holds if either part does."""

    ratio: float | None = None
    """Of our figure to the peer's: the least for a rate, and otherwise the most."""
    share: float | None = None
    """Of the memory's bandwidth."""


class Effort(NamedTuple):
    rounds: int
    """Turns for each side."""
    repeats: int = 1
    """Samples in a turn."""


class Table(enum.Enum):
    TARGETS = "Targets"
    TYPES = "Every weight type"
    UNSEEN = "Shapes and prompts that were not tuned on"
    OTHER = "Other measurements"


@dataclass(frozen=True)
class Row:
    group: str
    title: str
    ours: Side
    peers: list[Side]
    """The best of them counts."""
    target: Target
    effort: Effort
    measure: Measure = Measure.RATE
    table: Table = Table.TARGETS
