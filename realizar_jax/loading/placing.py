"""`plan` and `place`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from realizar_jax.errors import InputError
from realizar_jax.loading.opening import open_checkpoint
from realizar_jax.loading.presets import PRESETS, is_preset
from realizar_jax.loading.settings import Overrides
from realizar_jax.loading.source import resolve
from realizar_jax.loading.synthetic import preset_config, random_weights
from realizar_jax.loading.uploading import budget_on, outlines, placed
from realizar_jax.loading.weights import weights_of
from realizar_jax.model.cache import Cache, as_cache_dtype
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.model.placement import Where, count_parts, first_device
from realizar_jax.model.values import refuse_tracing
from realizar_jax.ops.options import Options, Precision
from realizar_jax.placement.caches import move_cache
from realizar_jax.placement.devices import mesh_sizes, moved, parse_device, resolve_where
from realizar_jax.placement.footprint import Footprint
from realizar_jax.placement.planning import MemoryPlan, as_budget, make_plan
from realizar_jax.weights.lora import LoraArray


def plan(
    source: str | os.PathLike[str] | Config,
    *,
    batch: int = 1,
    context: int | None = None,
    weights: str | None = None,
    precision: Precision = "fast",
    cache_dtype: DTypeLike | None = None,
    device: "str | jax.Device | None" = None,
    mesh: Mesh | Mapping[str, int] | None = None,
    memory_budget: float | str | None = None,
    overrides: Overrides = None,
) -> MemoryPlan:
    """What generating with a model would take of each device. Only headers are read, and no weight is downloaded.

    Args:
        source: What `load` takes, or what `random_model` takes with its `weights`.
        context: The tokens in a row, prompt and answer together. By default, those that `load` leaves room for.
        memory_budget: In bytes, or as "24GB". With one, the `device` and the `mesh` need not be on this machine.

    The other arguments are those of `load` and `generate`.
    """
    is_shape = isinstance(source, Config) or is_preset(source)
    if not is_shape and weights is not None:
        raise InputError(f"weights= is only for the random models: {', '.join(PRESETS)}")
    if not is_shape:
        held = open_checkpoint(resolve(cast(str, source), headers_only=True), overrides).weights()
    elif overrides:
        raise InputError("overrides are for a model's files, and a random model has none")
    else:
        held = random_weights(preset_config(source), weights or "Q4_K_M")
    if memory_budget is None or isinstance(mesh, Mesh):
        where = resolve_where(device, mesh)
        platform, budget = first_device(where).platform, budget_on(where, memory_budget)
    else:
        named = parse_device(device)[0] if isinstance(device, str) else None
        platform, budget = named or first_device(resolve_where(device, None)).platform, as_budget(memory_budget)
    sizes = None if mesh is None else mesh_sizes(mesh)
    shape = None if sizes is None else AbstractMesh(tuple(sizes.values()), tuple(sizes))
    footprint = Footprint(held.config, platform, as_cache_dtype(cache_dtype, Options(precision)), shape)
    return make_plan(
        outlines(held, platform, count_parts(shape)),
        footprint,
        budget,
        batch,
        context,
        is_limit=memory_budget is not None,
    )


def place(value: Any, where: Any, *, memory_budget: float | str | None = None, room_for: Any = None) -> Any:
    """A copy of a model or a cache on a device or a mesh, in the layout that suits it there.

    Any other pytree, such as an adapter or some activations, goes whole to every device.

    Args:
        where: What `load` takes as `device` or as `mesh`.
        memory_budget, room_for: For a model, as in `load`.
    """
    refuse_tracing("place", "a model that has been placed", value)
    target = resolve_where(None, where) if isinstance(where, Mesh | Mapping) else resolve_where(where, None)
    if not isinstance(value, Model):
        if memory_budget is not None or room_for is not None:
            raise InputError(f"memory_budget and room_for are for a Model, not {type(value).__name__}")
        return _put(value, target)
    adapted = {name: weight for name, weight in value.weights.items() if isinstance(weight, LoraArray)}
    bare = replace(value.with_weights({name: weight.data for name, weight in adapted.items()}), edits=())
    copy = placed(weights_of(bare), value.options, target, memory_budget, room_for, "Moving weights")
    bases = copy.weights
    adapted = {name: replace(old, data=bases[name], factors=_put(old.factors, target)) for name, old in adapted.items()}
    return replace(copy.with_weights(adapted), edits=_put(value.edits, target), remat=value.remat)


def _put(tree: Any, where: Where) -> Any:
    def put(node: Any) -> Any:
        if isinstance(node, Model):
            return place(node, where)
        if isinstance(node, Cache):
            return move_cache(node, where)
        if isinstance(node, str | os.PathLike):
            raise InputError(f"place takes a model, a cache or arrays, and not {node!r}: `load` reads a source")
        return moved(node, where) if isinstance(node, jax.Array | np.ndarray) else node

    return jax.tree.map(put, tree, is_leaf=lambda node: isinstance(node, Model | Cache))
