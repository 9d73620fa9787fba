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
from realizar_jax.model.placement import Where, first_device, mesh_at
from realizar_jax.model.values import signature
from realizar_jax.ops.mesh import laid_out
from realizar_jax.weights.packed import is_on_the_host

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
    """Compiles for one device or mesh, and keeps a clock that stands still while it does."""

    def __init__(self, device: Where) -> None:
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
        mesh = mesh_at(self._device)
        kinds = (_signature(argument, mesh is not None) for argument in args)
        slot = _slot(function, self._device, jax.enable_x64.value, slight, *kinds, *static.items())
        if not slot:
            start, shapes = time.perf_counter(), jax.tree.map(self._outline, args)
            donated = inspect.signature(function).parameters.keys() & {"cache", "state"}
            if mesh:
                function = _with_results_laid_out(function, mesh)
            jitted = jax.jit(function, static_argnames=tuple(static), donate_argnames=tuple(donated))
            options = _graph_options() if first_device(self._device).platform == "gpu" else _UNSPLIT if slight else None
            slot.append(with_jit(jitted.lower, *shapes, **static).compile(options))
            self.compile_seconds += time.perf_counter() - start
            self.compilations += 1
        return slot[0]

    def run(self, function: Callable[..., Any], *args: Any, **static: Any) -> Any:
        """Waits for the result, so that the device is idle if the clock stops next, and Ctrl-C finds no queue."""
        return jax.block_until_ready(with_jit(self.compile(function, *args, **static), *args))

    def _outline(self, leaf: Any) -> Any:
        if is_on_the_host(leaf):  # JAX would trace its outline as if it were on the device.
            return leaf
        where = self._device
        whole = jax.sharding.make_single_device_sharding(where) if isinstance(where, jax.Device) else where
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=_split_of(leaf) or whole)


def _split_of(leaf: Any) -> jax.NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and not sharding.is_fully_replicated else None


def _with_results_laid_out(function: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    """So that each program takes what any other gives, and the host can read all but a cache."""
    return functools.wraps(function)(lambda *args, **static: laid_out(function(*args, **static), mesh))


def _graph_options() -> Any:
    """What the user has set goes first."""
    return {name: value for name, value in _WHOLE_GRAPHS.items() if name not in os.environ.get("XLA_FLAGS", "")}


def with_jit(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """These programs exist only compiled, so `jax.disable_jit` must not reach them."""
    with jax.disable_jit(False):
        return function(*args, **kwargs)


def _signature(argument: Any, on_a_mesh: bool) -> Hashable:
    """A model's is remembered, since it has hundreds of arrays."""
    if not isinstance(argument, Model):
        return signature(argument), on_a_mesh and tuple(map(_split_of, jax.tree.leaves(argument)))
    if argument not in _of_models:
        places = ((_split_of(leaf), is_on_the_host(leaf)) for leaf in jax.tree.leaves(argument))
        _of_models[argument] = signature(argument), *places
    return _of_models[argument]


@functools.lru_cache(maxsize=256)
def _slot(*key: Any) -> list[jax.stages.Compiled]:
    """Where the program with this signature is kept. It refers to no weights."""
    return []
