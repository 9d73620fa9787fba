"""How a file's tensors hold a model's weights. One description serves both reading and writing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from realizar_jax.errors import UnsupportedError
from realizar_jax.model.config import Config
from realizar_jax.weights.host import Columns, HostWeight

type Shape = tuple[int, ...]
type RowOrder = Callable[[Config, Sequence[int]], np.ndarray]
"""From the heights of a tensor's weights: which row each stored row is, counting through the weights in turn."""


@dataclass(frozen=True)
class Coding:
    """A change to a tensor's floats between the model and the file."""

    read: Callable[[np.ndarray], np.ndarray]
    write: Callable[[np.ndarray], np.ndarray]
    stored_shape: Callable[[Shape], Shape] = tuple
    in_float32: bool = True

    def apply(self, change: Callable[[np.ndarray], np.ndarray], weight: HostWeight) -> HostWeight:
        values = weight.values()
        with np.errstate(all="ignore"):
            return HostWeight.from_values(change(values.astype(np.float32) if self.in_float32 else values))


@dataclass(frozen=True)
class Stored:
    """A tensor that holds the rows of one or more weights.

    Its name may have `{layer}` in it, and `{expert}` if each expert has a tensor of its own. The weights of a layer
    are named within it, as in `attention.q`.
    """

    name: str
    weights: tuple[str, ...]
    rows: RowOrder | None = None
    columns: Callable[[Config], Columns | None] | None = None
    coding: Coding | None = None


type Layout = tuple[Stored, ...]
"""All the ways in which a format may hold a family's weights. Earlier ones are preferred."""


@dataclass(frozen=True)
class Place:
    """A `Stored` in one layer of one model."""

    stored: Stored
    config: Config
    layer: int | None
    weights: Mapping[str, Shape]

    def name(self, expert: int = 0) -> str:
        return self.stored.name.format(layer=self.layer, expert=expert)

    @property
    def by_expert(self) -> bool:
        return "{expert}" in self.stored.name

    def names(self) -> Iterator[str]:
        return map(self.name, range(self.config.experts if self.by_expert else 1))

    @property
    def shape(self) -> Shape:
        """Of each of its tensors."""
        shape = list(next(iter(self.weights.values())))
        shape[self._axis] = sum(self._heights)
        held = tuple(shape[self.by_expert :])
        return self.stored.coding.stored_shape(held) if self.stored.coding else held

    @property
    def columns(self) -> Columns | None:
        return self.stored.columns(self.config) if self.stored.columns else None

    @property
    def uncoded(self) -> "Place":
        """For arrays that only share the order of its rows, such as an adapter's factors."""
        return replace(self, stored=replace(self.stored, coding=None))

    def take(self, name: str, tensor: HostWeight, some: np.ndarray | None = None) -> HostWeight:
        """One weight out of the tensor, or `some` of its rows or experts. Whole rows move, so blocks stay packed."""
        if coding := self.stored.coding:
            tensor = coding.apply(coding.read, tensor)
        index, heights = list(self.weights).index(name), self._heights
        rows: slice | np.ndarray = slice(sum(heights[:index]), sum(heights[: index + 1]))
        if self.stored.rows:
            rows = np.argsort(self.stored.rows(self.config, heights))[rows]
        data = tensor.data
        if some is not None:
            data, rows = (data[some], rows) if self._axis else (data, np.arange(len(data))[rows][some])
        data = data[(slice(None),) * self._axis + (rows,)]
        return HostWeight(tensor.type, data, self.columns or tensor.columns)

    def join(self, weights: Sequence[HostWeight]) -> HostWeight:
        """The tensor for these weights, which must share a type and have this place's columns."""
        data = np.concatenate([weight.data for weight in weights], self._axis) if weights[1:] else weights[0].data
        if self.stored.rows:
            data = data.take(self.stored.rows(self.config, self._heights), self._axis)
        tensor, coding = replace(weights[0], data=data, columns=None), self.stored.coding
        return coding.apply(coding.write, tensor) if coding else tensor

    @property
    def _axis(self) -> int:
        return max(len(next(iter(self.weights.values()))) - 2, 0)

    @property
    def _heights(self) -> list[int]:
        return [shape[self._axis] for shape in self.weights.values()]


def find_places(layout: Layout, config: Config, prefer: Callable[[Place], bool] = lambda _: True) -> list[Place]:
    """One place for each weight: the first that is preferred, or failing that the first that could hold it."""
    shapes = config.weight_shapes()
    candidates = []
    for stored in layout:
        for layer in range(config.layers) if "{layer}" in stored.name else (None,):
            names = [name if layer is None else f"layers.{layer}.{name}" for name in stored.weights]
            if all(name in shapes for name in names):
                candidates.append(Place(stored, config, layer, {name: shapes[name] for name in names}))
    chosen: dict[str, Place] = {}
    for place in sorted(candidates, key=lambda place: not prefer(place)):
        if chosen.keys().isdisjoint(place.weights):
            chosen |= dict.fromkeys(place.weights, place)
    if homeless := [name for name in shapes if name not in chosen]:
        raise UnsupportedError(f"the {config.family} family has no tensor for the weight {homeless[0]}")
    return list({id(chosen[name]): chosen[name] for name in shapes}.values())
