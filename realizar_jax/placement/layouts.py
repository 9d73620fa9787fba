"""The layout that a weight takes on each kind of device."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from realizar_jax.model.config import Config
from realizar_jax.model.splits import weight_splits
from realizar_jax.weights.formats import FORMATS, BlockFormat
from realizar_jax.weights.host import Form, HostWeight, stored_shape
from realizar_jax.weights.packed import COLUMN_MULTIPLE
from realizar_jax.weights.panels import PanelArray, pack_panels
from realizar_jax.weights.planes import PlaneArray, pack_planes
from realizar_jax.weights.rearranged import RearrangedArray
from realizar_jax.weights.split_array import SplitArray


def takes_panels(platform: str) -> bool:
    return platform == "cpu"


def layer_of(name: str) -> int | None:
    found = re.match(r"layers\.(\d+)\.", name)
    return int(found[1]) if found else None


def outline(config: Config, name: str, shape: tuple[int, ...], form: Form, platform: str, parts: int) -> Any:
    """The weight as the devices hold it, with a shape and type in place of its one array."""
    columns = None if form.can_move_to(None) else form.columns
    if len(shape) > 1 and (how := weight_splits(config, parts).get(re.sub(r"^layers\.\d+\.", "", name))):
        whole = SplitArray(None, form.type, shape, *how, columns)
        part = plain_outline(form.type, whole.part_shape, platform)
        stacked = jax.tree.map(lambda data: data.update(shape=(parts * data.shape[0], *data.shape[1:])), part)
        return replace(whole, data=stacked)
    if columns and len(shape) > 1:
        stored = stored_shape(shape, form.type)
        return RearrangedArray(plain_outline(form.type, stored, platform), form.type, shape, columns)
    return plain_outline(form.type, shape, platform)


def plain_outline(type_name: str, shape: tuple[int, ...], platform: str) -> Any:
    """Vectors become float32 and matrices, also stacked ones, keep their type."""
    format = FORMATS[type_name]
    if len(shape) == 1:
        return jax.ShapeDtypeStruct(shape, np.float32)
    if takes_panels(platform) and shape[-1] % COLUMN_MULTIPLE == 0:
        return PanelArray(PanelArray.storage(format, shape), type_name, shape)
    if isinstance(format, BlockFormat):
        return PlaneArray(PlaneArray.storage(format, shape), type_name, shape)
    return jax.ShapeDtypeStruct(shape, format.dtype)


def packed_as(outline: Any, weight: HostWeight, allocate_zeros: Callable[[int], np.ndarray]) -> np.ndarray:
    """The array of a plain outline. It shares no memory with `weight`."""
    format = FORMATS[weight.type]
    if isinstance(outline, PanelArray):
        return pack_panels(format, outline.shape, weight.raw, allocate_zeros)
    if isinstance(outline, PlaneArray) and isinstance(format, BlockFormat):
        return pack_planes(format, outline.shape, weight.raw)
    return weight.values().astype(outline.dtype, order="C")


def outline_bytes(tree: Any) -> int:
    """On each device. It also takes real weights."""

    def of(node: Any) -> int:
        if isinstance(node, SplitArray):
            return outline_bytes(node.data) // node.split.parts
        return node.size * node.dtype.itemsize

    return sum(map(of, jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, SplitArray))))


def layer_bytes(weights: Mapping[str, Any]) -> Counter[int | None]:
    """Of each layer's matrices, which are what is streamed."""
    sizes = Counter[int | None]()
    for name, weight in weights.items():
        sizes[layer_of(name) if len(weight.shape) > 1 else None] += outline_bytes(weight)
    return sizes


def held_bytes(sizes: Counter[int | None], platform: str, streamed: tuple[int, ...]) -> int:
    """Of `layer_bytes`, what is in a device's memory at once."""
    # An accelerator fills one buffer while it works on another. A CPU reads ahead into the system's own cache.
    return sizes.total() - sum(sorted(sizes[each] for each in streamed)[: -1 if platform == "cpu" else -2])
