"""A model's weights as the tensors of a file, each made only when it is written."""

import functools
import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from realizar_jax.formats.tensor import PendingTensor
from realizar_jax.loading.layout import Layout, Place, find_places
from realizar_jax.loading.weights import Weights
from realizar_jax.weights.converting import convert_weight
from realizar_jax.weights.host import Form, HostWeight

FLOAT_TYPES = ("F32", "F16", "BF16")


def pending_tensors(
    weights: Weights, layout: Layout, types: Collection[str], advance: Callable[[int], None], *, float32_vectors: bool
) -> list[PendingTensor]:
    """Values never change: what cannot keep its type, because the file has only `types` or fuses it, takes float32."""
    form = functools.cache(weights.form)

    def own_type(place: Place) -> str | None:
        forms = [form(name) for name in place.weights]
        alike = len({each.type for each in forms}) == 1 and all(each.can_move_to(place.columns) for each in forms)
        return forms[0].type if alike and forms[0].type in types else None

    # Packed weights of different types stay apart where the format lets them.
    holds_packed = not set(types) <= set(FLOAT_TYPES)
    places = find_places(layout, weights.config, lambda place: not holds_packed or own_type(place) is not None)
    read_stack = functools.lru_cache(maxsize=1)(weights.read)

    def read(place: Place, kind: str, expert: int) -> np.ndarray:
        parts = [
            _one_expert(read_stack(name), expert) if place.by_expert else weights.read(name) for name in place.weights
        ]
        tensor = place.join([convert_weight(part, Form(kind, place.columns)) for part in parts])
        advance(math.prod(place.shape))
        return tensor.raw

    tensors = []
    widened: list[str] = []
    for place in places:
        kind, coding = own_type(place), place.stored.coding
        if (float32_vectors and len(place.shape) == 1) or (coding and coding.in_float32):
            kind = "F32"
        if kind is None and holds_packed:
            widened += place.weights
        for expert, name in enumerate(place.names()):
            tensors.append(
                PendingTensor(name, kind or "F32", place.shape, functools.partial(read, place, kind or "F32", expert))
            )
    if widened:
        warnings.warn(
            f"{len(widened)} weights, from {widened[0]} on, are saved in float32, since the format cannot hold them "
            "as they are packed or fuses them with one of another type; quantise them again for a smaller file",
            stacklevel=1,
        )
    return tensors


def _one_expert(stack: HostWeight, expert: int) -> HostWeight:
    return replace(stack, data=stack.data[expert : expert + 1])
