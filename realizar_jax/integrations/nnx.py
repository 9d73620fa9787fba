"""A model as a Flax NNX module, whose only parameters are an adapter's factors."""

from typing import Any

import jax

from realizar_jax.display import import_extra
from realizar_jax.loading import lora
from realizar_jax.model.forward import Output, forward, score
from realizar_jax.model.model import Model, check_model

nnx: Any = import_extra("flax.nnx", "train")


class Frozen(nnx.Variable):
    """The base model, which is state but no parameter."""


class Module(nnx.Module):
    """Compile with `nnx.jit(graph_updates=False)`: by default NNX gives every array back, which copies the model."""

    def __init__(self, model: Model, adapter: lora.Adapter | None = None) -> None:
        check_model(model)
        if adapter is not None:
            lora.attach(model, adapter)  # An adapter that does not fit is refused here, and not at the first call.
        leaves, self._structure = jax.tree.flatten(adapter)
        self.base = Frozen(model)
        self.factors = nnx.List(map(nnx.LoRAParam, leaves))

    @property
    def adapter(self) -> lora.Adapter | None:
        """With the factors as they are now."""
        return jax.tree.unflatten(self._structure, [factor.get_value() for factor in self.factors])

    @property
    def model(self) -> Model:
        """With the adapter attached, for `generate` and every other function."""
        base, adapter = self.base.get_value(), self.adapter
        return base if adapter is None else lora.attach(base, adapter)

    def __call__(self, *arguments: Any, **options: Any) -> Output:
        """`forward`."""
        return forward(self.model, *arguments, **options)

    def score(self, tokens: Any, **options: Any) -> jax.Array:
        return score(self.model, tokens, **options)
