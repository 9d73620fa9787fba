"""From weights on the host to a model on its devices."""

import contextlib
import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.loading.progress import progress
from realizar_jax.loading.weights import Weights
from realizar_jax.model.model import Model
from realizar_jax.model.placement import Placement, Where, count_parts, first_device, mesh_at
from realizar_jax.ops.options import Options
from realizar_jax.placement.devices import free_bytes, spans_hosts
from realizar_jax.placement.footprint import Footprint
from realizar_jax.placement.layouts import layer_of, outline, outline_bytes
from realizar_jax.placement.planning import SHARE_OF_FREE, as_budget, make_plan
from realizar_jax.placement.spill import Spill
from realizar_jax.placement.upload import Uploader
from realizar_jax.weights.converting import convert_weight
from realizar_jax.weights.host import Form, HostWeight
from realizar_jax.weights.packed import Weight
from realizar_jax.weights.split import taken
from realizar_jax.weights.split_array import OUTPUTS, SplitArray


def placed(weights: Weights, options: Options, where: Where, memory_budget: Any, room_for: Any, title: str) -> Model:
    """Refuses what cannot fit before it reads a weight."""
    config, platform = weights.config, first_device(where).platform
    mesh = mesh_at(where)
    if room_for is not None and not (isinstance(room_for, tuple | list) and len(room_for) == 2):
        raise InputError(f"room_for is a batch and a context, such as (4, 8192), not {room_for!r}")
    footprint = Footprint(config, platform, options.cache_dtype, mesh)
    budget = budget_on(where, memory_budget)
    held = outlines(weights, platform, count_parts(mesh))
    plan = make_plan(held, footprint, budget, *(room_for or ()), is_limit=memory_budget is not None)
    plan.require_fit()
    placement = Placement(mesh, plan.streamed_layers, None if memory_budget is None else budget)
    uploaded = _upload(weights, held, where, plan.streamed_layers, title)
    return replace(Model.from_weights(config, uploaded, options), placement=placement)


def with_uploaded(model: Model, weights: Weights, names: Iterable[str], title: str) -> Model:
    """With these weights replaced, and placed as the old ones were."""
    streamed = model.placement.streamed if isinstance(model.device, jax.Device) else ()
    wanted = outlines(weights, model.platform, count_parts(model.mesh), names)
    return model.with_weights(_upload(weights, wanted, model.device, streamed, title))


def budget_on(where: Where, memory_budget: Any) -> int:
    return int(SHARE_OF_FREE * free_bytes(where)) if memory_budget is None else as_budget(memory_budget)


def outlines(weights: Weights, platform: str, parts: int, names: Iterable[str] | None = None) -> dict[str, Any]:
    shapes = weights.config.weight_shapes()
    return {
        name: outline(weights.config, name, shapes[name], weights.form(name), platform, parts)
        for name in (shapes if names is None else names)
    }


def _upload(
    weights: Weights, wanted: dict[str, Any], where: Where, layers: tuple[int, ...], title: str
) -> dict[str, Weight]:
    """Fills these outlines, and streams the matrices of those `layers`."""
    platform, uploader, uploaded = first_device(where).platform, Uploader(where), {}
    sizes = {name: math.prod(each.shape) for name, each in wanted.items()}
    streamed = {
        name: outline_bytes(each) for name, each in wanted.items() if len(each.shape) > 1 and layer_of(name) in layers
    }
    with contextlib.ExitStack() as stack:
        spill, advance = None, stack.enter_context(progress(title, sum(sizes.values())))
        if streamed and platform == "cpu":
            spill = stack.enter_context(contextlib.closing(Spill(streamed)))
        # A weight is held twice while it is copied, so the largest go first, while memory is still empty.
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if isinstance(target := wanted[name], SplitArray):
                uploaded[name] = uploader.in_parts(target, _part_reader(weights, name, target, where))
            elif name in streamed:
                keep = functools.partial(spill.keep, name) if spill else None
                uploaded[name] = uploader.streamed(target, _in_order(weights.read(name)), keep)
            else:
                uploaded[name] = uploader.whole(target, _in_order(weights.read(name)))
            advance(sizes[name])
    return uploaded


def _in_order(weight: HostWeight) -> HostWeight:
    return convert_weight(weight, Form(weight.type)) if weight.form.can_move_to(None) else weight


def _part_reader(weights: Weights, name: str, target: SplitArray, where: Where) -> Any:
    whole = functools.cache(lambda: _in_order(weights.read(name)))

    def read(part: int) -> HostWeight:
        if not (target.axis == OUTPUTS and weights.read_some and spans_hosts(where)):
            return target.cut(whole(), part)
        items = target.split.items[part]
        some = _in_order(weights.read_some(name, items.clip(0)))
        return HostWeight(some.type, taken(some.data, np.where(items < 0, -1, np.arange(len(items))), 0))

    return read
