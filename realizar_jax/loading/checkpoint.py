"""A config together with the tensors that it calls for, whatever the file format."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.tensor import Contents, Tensor
from realizar_jax.loading.layout import Layout, Place, Shape, find_places
from realizar_jax.loading.weights import Weights
from realizar_jax.model.config import Config
from realizar_jax.weights.apr import apr_form, from_apr
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.host import Form, HostWeight


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    contents: Contents
    used: Mapping[str, Tensor]
    """The tensors that hold weights, by the names that `places` gives them."""
    places: Mapping[str, Place]
    """By the weight."""
    other_parts: tuple[str, ...] = ()
    """Tensors of what the file holds beside the text model."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What a conversion carries over: GGUF's `general.` keys, and the keys of generation_config.json."""

    def weights(self) -> Weights:
        """Reading one gives back the pages of the one before, so that a file never counts as resident whole."""
        for name, tensor in self.used.items():
            if tensor.type not in (*FORMATS, "APR_Q4"):
                raise UnsupportedError(
                    f"{self.contents.paths[0]}: the type {tensor.type} of {name!r} is not supported "
                    f"(supported: {', '.join(FORMATS)})"
                )
        last: list[Tensor] = []

        def read(weight: str, some: np.ndarray | None = None) -> HostWeight:
            while last:
                last.pop().release()
            place, held = self.places[weight], self.tensors_of(weight)
            if place.by_expert and some is not None and len({each.type for each in held}) == 1:
                held, some = [held[expert] for expert in some], None
            last.extend(held)
            tensors = [_decode(tensor, place) for tensor in last]
            return place.take(weight, _stacked(tensors) if place.by_expert else tensors[0], some)

        return Weights(self.config, self._form, read, read)

    def tensors_of(self, weight: str) -> list[Tensor]:
        return [self.used[name] for name in self.places[weight].names()]

    def _form(self, weight: str) -> Form:
        place = self.places[weight]
        first, *others = {apr_form(each.type, place.shape, each.nbytes) for each in self.tensors_of(weight)}
        coding = place.stored.coding
        if others or (coding and (coding.in_float32 or not first.is_float)):
            first = Form("F32")
        return Form(first.type, place.columns or first.columns)


def _decode(tensor: Tensor, place: Place) -> HostWeight:
    return from_apr(tensor.type, place.shape, tensor.raw)


def _stacked(experts: list[HostWeight]) -> HostWeight:
    if len({expert.form for expert in experts}) > 1:
        return HostWeight.from_values(np.stack([expert.values().astype(np.float32) for expert in experts]))
    return replace(experts[0], data=np.stack([expert.data for expert in experts]))


def match_tensors(origin: Path, config: Config, layout: Layout, tensors: Mapping[str, Tensor]) -> dict[str, Place]:
    """The place of each of the config's weights. Refuses any tensor that is missing, misshapen or unused."""
    if config.layers > len(tensors):
        raise FileError(f"{origin} has {len(tensors)} tensors, too few for the {config.layers:,} layers of its config")
    places = find_places(layout, config, prefer=lambda place: place.name() in tensors)
    if missing := [place.name() for place in places if place.name() not in tensors]:
        raise FileError(f"{origin} lacks tensors that its config calls for: {_some(missing)}")
    unused = dict(tensors)
    for place in places:
        shape = place.shape
        for name in place.names():
            if name not in tensors:
                raise FileError(f"{origin} lacks tensors that its config calls for: {name!r}")
            if _significant(tensors[name].shape) != _significant(shape):
                raise FileError(f"{origin}: {name!r} has shape {tensors[name].shape}, but its config says {shape}")
            unused.pop(name, None)
    if unused:
        raise FileError(f"{origin} has tensors that its {config.family} config leaves unused: {_some(sorted(unused))}")
    return {weight: place for place in places for weight in place.weights}


def _significant(shape: Shape) -> Shape:
    """GGUF writers keep or drop leading axes of one as they please."""
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


def name_in(layout: Layout, weight: str) -> str:
    """The preferred name of a weight outside the layers."""
    return next(stored.name for stored in layout if stored.weights == (weight,))


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
