"""Compiles ahead of each call, so that the time it takes can be kept out of the rates."""

import functools
import inspect
import os
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from realizar_jax.model.model import Model
from realizar_jax.model.values import signature

_UNSPLIT: Any = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_WHOLE_GRAPHS: Any = {
    # XLA leaves loops out of its CUDA graphs, and the host would then be asked after each round of a draw.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
    # This has the host work out the offsets of a scan's slices, which keeps the scan out of the graph.
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
}
_of_models = weakref.WeakKeyDictionary[Model, Hashable]()


class Programs:
    """Compiles for one device, and keeps a clock that stands still while it does."""

    def __init__(self, device: jax.Device) -> None:
        self._device = device
        self.compile_seconds, self.compilations = 0.0, 0

    def clock(self) -> float:
        return time.perf_counter() - self.compile_seconds

    def compile(
        self, function: Callable[..., Any], *args: Any, slight: bool = False, **static: Any
    ) -> jax.stages.Compiled:
        """`function` for arguments of these shapes. It takes over a `cache` or a `state`, to update it in place.

        If XLA's own part is `slight`, it is not split among threads, which would take longer to hand it over.
        """
        slot = _slot(function, self._device, jax.enable_x64.value, slight, *map(_signature, args), *static.items())
        if not slot:
            start = time.perf_counter()
            sharding = jax.sharding.make_single_device_sharding(self._device)
            shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
            donated = inspect.signature(function).parameters.keys() & {"cache", "state"}
            jitted = jax.jit(function, static_argnames=tuple(static), donate_argnames=tuple(donated))
            options = _graph_options() if self._device.platform == "gpu" else _UNSPLIT if slight else None
            slot.append(with_jit(jitted.lower, *shapes, **static).compile(options))
            self.compile_seconds += time.perf_counter() - start
            self.compilations += 1
        return slot[0]

    def run(self, function: Callable[..., Any], *args: Any, **static: Any) -> Any:
        """Waits for the result, so that the device is idle if the clock stops next, and Ctrl-C finds no queue."""
        return jax.block_until_ready(with_jit(self.compile(function, *args, **static), *args))


def _graph_options() -> Any:
    """What the user has set goes first."""
    return {name: value for name, value in _WHOLE_GRAPHS.items() if name not in os.environ.get("XLA_FLAGS", "")}


def with_jit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These programs exist only compiled, so `jax.disable_jit` must not reach them."""
    with jax.disable_jit(False):
        return function(*args, **kwargs)


def _signature(argument: Any) -> Hashable:
    """A model's is remembered, since it has hundreds of arrays."""
    if not isinstance(argument, Model):
        return signature(argument)
    return _of_models.get(argument) or _of_models.setdefault(argument, signature(argument))


@functools.lru_cache(maxsize=256)
def _slot(*key: Any) -> list[jax.stages.Compiled]:
    """Where the program with this signature is kept. It refers to no weights."""
    return []
