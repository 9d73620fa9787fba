"""Places in a block that are known only as a loop runs, for the expressions of a format."""

from dataclasses import dataclass, replace
from typing import Self

from realizar_jax.ops.cpu.emit import I32, Value
from realizar_jax.weights.codes import Place


@dataclass(frozen=True)
class Stepping:
    """A place that moves on by `step` at each turn of a loop. Whatever of it is the same at all turns is a number."""

    turn: Value
    step: int
    first: int = 0

    @property
    def value(self) -> Value:
        return self.turn * self.step + self.first

    def __add__(self, other: int) -> Self:
        return replace(self, first=self.first + other)

    def __mul__(self, factor: int) -> Self:
        return replace(self, step=self.step * factor, first=self.first * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Place:
        if self.step % divisor:
            return self.value.to(I32) // divisor
        return replace(self, step=self.step // divisor, first=self.first // divisor)

    def __mod__(self, divisor: int) -> Place:
        return self.value.to(I32) % divisor if self.step % divisor else self.first % divisor


def number_of(place: Place) -> Value | int:
    return place.value if isinstance(place, Stepping) else place if isinstance(place, Value) else int(place)
