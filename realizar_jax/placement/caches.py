"""Moving a cache."""

import functools
from dataclasses import replace
from typing import Any

import jax

from realizar_jax.model.cache import Cache
from realizar_jax.model.cache_layers import LayerCache, Recurrent
from realizar_jax.model.placement import Where, count_parts, mesh_at
from realizar_jax.model.splits import Heads
from realizar_jax.ops.mesh import shardings
from realizar_jax.placement.devices import moved
from realizar_jax.weights.split import on_every_host


def move_cache(cache: Cache, where: Where) -> Cache:
    """A copy. Among another number of devices, its heads are dealt out again on the host."""
    mesh = mesh_at(where)
    before = cache.layout.heads or _heads_in(cache)
    if (after := before._replace(parts=count_parts(mesh))) != before:
        cache = jax.tree.map(on_every_host, cache)
        layers = tuple(map(functools.partial(_dealt_again, before, after), cache.layers))
        cache = replace(cache, layers=layers, layout=replace(cache.layout, heads=after if after.parts > 1 else None))
    return jax.tree.map(moved, cache, shardings(cache, mesh) if mesh else jax.tree.map(lambda _: where, cache))


def _dealt_again(before: Heads, after: Heads, layer: LayerCache) -> LayerCache:
    def again(array: Any, name: str = "keys", axis: int = 1) -> Any:
        return getattr(after, name).spread(getattr(before, name).joined(array, axis), axis)

    if isinstance(layer, Recurrent):
        return Recurrent(again(layer.recent, "channels", 2), again(layer.state, "states"))
    return jax.tree.map(again, layer)


def _heads_in(cache: Cache) -> Heads:
    """Of one that is whole."""
    heads = Heads(1, 0, 0, 0, 0, 0)
    for layer in cache.layers:
        if isinstance(layer, Recurrent):
            values, key_size, value_size = layer.state.shape[1:]
            keys = (layer.recent.shape[2] - values * value_size) // (2 * key_size)
            heads = Heads(1, heads.kv_heads, keys, values, key_size, value_size)
        else:
            heads = heads._replace(kv_heads=layer.keys.shape[1])
    return heads
