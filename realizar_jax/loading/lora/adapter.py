"""An adapter, and the model that has it attached."""

import functools
import math
import numbers
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from realizar_jax.errors import InputError
from realizar_jax.loading.recipes import matching
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import as_count, is_traced
from realizar_jax.weights.lora import Factors, LoraArray
from realizar_jax.weights.packed import format_of, static


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """A pytree whose only leaves are the factors, so an optimiser takes it as it is."""

    factors: dict[str, Factors]
    """By the name of the weight that they update."""
    config: Config = static()
    """Of the model that it was made or loaded for."""

    def __repr__(self) -> str:
        ranks = "/".join(map(str, sorted({factors.rank for factors in self.factors.values()})))
        count = sum(leaf.size for leaf in jax.tree.leaves(self))
        return f"Adapter({len(self.factors)} matrices, rank {ranks}, {count:,} parameters)"


def init(
    model: Model,
    key: jax.Array,
    *,
    rank: int = 8,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
) -> Adapter:
    """A new adapter, drawn as PEFT draws one. It changes nothing until it is trained.

    Args:
        alpha: Each update is `alpha / rank * b @ a`. By default it is the rank.
        targets: Patterns of weight names, such as "*.attention.q". By default, the layers' matrices but the routers.
    """
    check_model(model)
    rank, shapes = as_count("rank", rank), adaptable(model.config)
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, numbers.Real) or not 0 < float(alpha) < math.inf:
        raise InputError(f"alpha must be a positive number, not {alpha!r}")
    if not isinstance(key, jax.Array):
        raise InputError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}")
    if targets is None:
        chosen = {name for name in shapes if name.startswith("layers.") and not name.endswith("router")}
    else:
        patterns = targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
        chosen = {name for pattern in patterns for name in matching(pattern, shapes, "that an adapter can update")}
    if not chosen:
        raise InputError("targets must name at least one matrix")
    factors = {
        name: _drawn(key, index, shape, rank, float(alpha) / rank, name.endswith("embedding"))
        for index, (name, shape) in enumerate(shapes.items())
        if name in chosen
    }
    return Adapter(factors if is_traced(model) else jax.device_put(factors, model.device), model.config)


def attach(model: Model, adapter: Adapter) -> Model:
    """The model with each update beside its matrix. It copies nothing, and works under jit, vmap and grad."""
    check_model(model)
    check_adapter(adapter, model.config)
    model = untied_for(model, adapter.factors)
    weights = model.weights
    return model.with_weights(
        {
            name: LoraArray(weights[name], format_of(weights[name]).name, weights[name].shape, factors=factors)
            for name, factors in adapter.factors.items()
        }
    )


def adaptable(config: Config) -> dict[str, tuple[int, ...]]:
    """The shapes of the matrices that may have an update. Stacks of experts may not."""
    shapes = replace(config, tied_embeddings=False).weight_shapes()
    return {name: shape for name, shape in shapes.items() if len(shape) == 2 and not name.endswith("conv")}


def untied_for(model: Model, names: Collection[str]) -> Model:
    """As in PEFT, an update to a tied embedding or head belongs to that one use of the matrix."""
    if model.head is not None or not ("embedding" in names or "head" in names):
        return model
    return replace(model, head=model.embedding, config=replace(model.config, tied_embeddings=False))


def check_adapter(adapter: Adapter, config: Config | None = None) -> None:
    """That it fits a model of that config, or by default its own."""
    if not isinstance(adapter, Adapter):
        raise InputError(f"an Adapter is needed, as lora.init and lora.load give, not {type(adapter).__name__}")
    shapes = adaptable(config or adapter.config)
    for name, factors in adapter.factors.items():
        if name not in shapes:
            raise InputError(f"the adapter updates {name!r}, and the model has no such matrix")
        (outputs, inputs), found = shapes[name], (factors.a.shape, factors.b.shape)
        if factors.a.ndim != 2 or found != ((factors.rank, inputs), (outputs, factors.rank)):
            raise InputError(f"{name} has shape {shapes[name]}, which factors of shapes {found} do not fit")


@functools.partial(jax.jit, static_argnames=("shape", "rank", "scale", "is_table"))
def _drawn(key: jax.Array, index: int, shape: tuple[int, int], rank: int, scale: float, is_table: bool) -> Factors:
    key, (outputs, inputs) = jax.random.fold_in(key, index), shape
    if is_table:
        a = jax.random.normal(key, (rank, inputs), jnp.float32)
    else:
        a = jax.random.uniform(key, (rank, inputs), jnp.float32, -(inputs**-0.5), inputs**-0.5)
    return Factors(a, jnp.zeros((outputs, rank), jnp.float32), scale)
