"""`plan` and `place`, and the placing of new weights that `load` shares with them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, overload

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from realizar_jax.errors import InputError
from realizar_jax.loading.opening import open_checkpoint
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
from realizar_jax.placement.devices import mesh_sizes, parse_device, resolve_where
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
    memory_budget: float | None = None,
    overrides: Overrides = None,
) -> MemoryPlan:
    """What generating with a model would take of each device. Only headers are read, and no weight is downloaded.

    Args:
        source: What `load` takes. With `weights`, what `random_model` takes.
        context: The tokens in a row, prompt and answer together. By default, those that `load` leaves room for.
        memory_budget: In bytes. With one, the `device` and the `mesh` need not be on this machine.

    The other arguments are those of `load` and `generate`.
    """
    if weights is None and not isinstance(source, Config):
        held = open_checkpoint(resolve(source, headers_only=True), overrides).weights()
    elif overrides:
        raise InputError("overrides are for a model's files, and a shape with weights= has none")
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
    return make_plan(outlines(held, platform, count_parts(shape)), footprint, budget, batch, context)


@overload
def place(value: Model, where: Any, *, memory_budget: float | None = None, room_for: Any = None) -> Model: ...
@overload
def place(value: Cache, where: Any) -> Cache: ...
def place(value: Any, where: Any, *, memory_budget: float | None = None, room_for: Any = None) -> Any:
    """A copy of a model or a cache on a device or a mesh, in the layout that suits it there.

    Args:
        where: What `load` takes as `device` or as `mesh`, or another model's `.device`.
        memory_budget, room_for: For a model, as in `load`.
    """
    if not isinstance(value, Model | Cache):
        raise InputError(f"place takes a Model or a Cache, not {type(value).__name__}")
    refuse_tracing("place", "a model that has been placed", value)
    where = where.mesh if isinstance(where, jax.NamedSharding) else where
    target = resolve_where(None, where) if isinstance(where, Mesh | Mapping) else resolve_where(where, None)
    if isinstance(value, Cache):
        if memory_budget is not None or room_for is not None:
            raise InputError("memory_budget and room_for are for a model, and a cache is moved whole")
        return move_cache(value, target)
    adapted = {name: weight for name, weight in value.weights.items() if isinstance(weight, LoraArray)}
    bare = replace(value.with_weights({name: weight.data for name, weight in adapted.items()}), edits=())
    moved = placed(weights_of(bare), value.options, target, memory_budget, room_for, "Moving weights")
    bases = moved.weights
    adapted = {name: replace(old, data=bases[name], factors=_put(old.factors, target)) for name, old in adapted.items()}
    return replace(moved.with_weights(adapted), edits=_put(value.edits, target), remat=value.remat)


def _put[Tree](tree: Tree, where: Where) -> Tree:
    return jax.tree.map(lambda leaf: jax.device_put(leaf, where) if isinstance(leaf, jax.Array) else leaf, tree)
