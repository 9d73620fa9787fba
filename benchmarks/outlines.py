"""The programs of `generate`, compiled for models that have shapes and no values."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import realizar_jax as rj
from realizar_jax.generation.choosing import begin
from realizar_jax.generation.loop import State, advance
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.reader import _read_piece
from realizar_jax.generation.request import make_request
from realizar_jax.generation.steps import Last
from realizar_jax.loading.synthetic import random_weights
from realizar_jax.loading.uploading import outlines
from realizar_jax.model.placement import Placement, Where, count_parts, first_device, mesh_at
from realizar_jax.ops import Options
from realizar_jax.ops.mesh import shardings
from realizar_jax.placement.pace import pace_of
from realizar_jax.weights.split_array import SplitArray


def outlined_model(config: rj.Config, weights: str, where: Where) -> rj.Model:
    mesh = mesh_at(where)

    def placed(weight: Any) -> Any:
        spec = jax.P("model") if isinstance(weight, SplitArray) else jax.P()
        sharding = jax.NamedSharding(mesh, spec) if mesh else jax.sharding.make_single_device_sharding(where)
        return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), weight)

    named = outlines(random_weights(config, weights), first_device(where).platform, count_parts(mesh))
    model = rj.Model.from_weights(config, {name: placed(weight) for name, weight in named.items()}, Options())
    return replace(model, placement=Placement(mesh))


def compiled_steps(
    model: rj.Model, rows: int, length: int, names: Iterable[str] = ("prefill", "decode"), sampler: Any = None
) -> dict[str, jax.stages.Compiled]:
    """For the largest piece of a prompt, and for the decode loop."""
    sharding = model.final_norm.sharding
    where = sharding if model.mesh else next(iter(sharding.device_set))
    pace, programs = pace_of(first_device(where).platform), Programs(where)
    shape, key = (rows, pace.chunk(rows, length)), sampler and jax.random.key(0)
    rules = make_request(model, np.ones(rows, int), max_new_tokens=9, sampler=sampler, key=key, widest=1).rules
    cache = jax.eval_shape(lambda model: rj.init_cache(model, rows, length), model)
    if model.mesh:
        cache = jax.tree.map(lambda leaf, own: leaf.update(sharding=own), cache, shardings(cache, model.mesh))
    piece = model, np.zeros(shape, np.int32), np.ones(shape, bool), cache, Last.unread(model, rows, xp=np), ()

    def decode() -> jax.stages.Compiled:
        begun, _ = jax.eval_shape(begin, model, jax.eval_shape(_read_piece, *piece)[0], rules)
        passes = None if pace.fixed else np.int32(1)
        return programs.compile(advance, model, None, State(cache, begun, None), rules, passes, width=pace.steps)

    return {name: decode() if name == "decode" else programs.compile(_read_piece, *piece) for name in names}
