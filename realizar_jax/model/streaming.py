"""Bringing each streamed layer in while the one before it runs."""

from dataclasses import replace

import jax

from realizar_jax.model.layers import Layer
from realizar_jax.model.model import Model
from realizar_jax.ops.pages import turn_pages
from realizar_jax.weights.packed import fetched, is_on_the_host


class LayersInTurn:
    """For one pass, which must reach the layers in order. Every move waits for `x`, or XLA would make all at once."""

    def __init__(self, model: Model) -> None:
        self._config, self._layers, self._streamed = model.config, model.layers, model.placement.streamed
        self._on_the_host = bool(self._streamed) and any(map(is_on_the_host, jax.tree.leaves(model.layers)))
        self._arriving: dict[int, Layer] = {}

    def reach(self, index: int, x: jax.Array) -> tuple[jax.Array, Layer]:
        layers, streamed = self._layers, self._streamed
        if self._on_the_host:
            later = [each for each in streamed if each > index]
            starting = list(streamed[:1]) if index == 0 else []
            if index in streamed:
                starting += later[:1]
            for each in starting:
                x, self._arriving[each] = fetched(jax.lax.optimization_barrier((x, layers[each])))
        elif index in streamed:
            turn = streamed.index(index)
            coming = layers[streamed[(turn + 1) % len(streamed)]]
            if 2 * x.shape[0] * x.shape[1] * self._config.active_experts < self._config.experts:
                coming = replace(coming, experts=None)  # Most would be read for nothing.
            x = turn_pages(x, done=layers[streamed[turn - 1]], coming=coming)
        return x, self._arriving.pop(index, layers[index])
