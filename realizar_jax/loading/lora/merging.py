"""Adding an adapter's updates into the matrices themselves."""

import functools
import warnings

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.loading.lora.adapter import Adapter, check_adapter, untied_for
from realizar_jax.loading.quantizing import retyped
from realizar_jax.loading.uploading import with_uploaded
from realizar_jax.loading.weights import Weights, weights_under_edits
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import is_traced
from realizar_jax.weights.host import Form, HostWeight
from realizar_jax.weights.split import on_every_host

_PACKED_TYPE = "Q8_0"  # Coarser types round most of a small update away.
_MOST_ROUNDING = 0.5  # As a share of the update.


def merge(model: Model, adapter: Adapter, *, weights: str | None = None) -> Model:
    """A model with the updates in its matrices, which is as fast as any other and can be saved.

    It works one matrix at a time, and warns if the rounding comes to more than half of the update.

    Args:
        weights: The type or recipe for the updated matrices. By default floats keep their type, and the rest take Q8_0.
    """
    check_model(model)
    check_adapter(adapter, model.config)
    if is_traced(model, adapter):
        raise InputError("merging runs on the host, so not under jit, vmap or grad: use lora.attach there")
    model, factors = untied_for(model, adapter.factors), adapter.factors
    base, squares = weights_under_edits(model), {"update": 0.0, "rounding": 0.0}

    @functools.lru_cache(maxsize=1)
    def exact(name: str) -> HostWeight:
        a, b = (on_every_host(factor, np.float32) for factor in jax.tree.leaves(factors[name]))
        values = np.float32(factors[name].scale) * b @ a
        squares["update"] += float(np.vdot(values, values))
        values += base.read(name).values()
        return HostWeight.from_values(values)

    def type_for(name: str, shape: tuple[int, ...]) -> str | None:
        own = base.form(name)
        return (weights or (own.type if own.is_float else _PACKED_TYPE)) if name in factors else None

    def read(name: str) -> HostWeight:
        weight = rounded.read(name)
        error = weight.values() - exact(name).data
        squares["rounding"] += float(np.vdot(error, error))
        return weight

    rounded = retyped(Weights(model.config, lambda _: Form("F32"), exact), type_for)
    merged = with_uploaded(model, Weights(model.config, rounded.form, read), factors, "Merging")
    if 0 < squares["update"] * _MOST_ROUNDING**2 < squares["rounding"]:
        warnings.warn(
            f"rounding the merged matrices changes them by {(squares['rounding'] / squares['update']) ** 0.5:.0%} of "
            "the adapter's update: pass a finer type, such as weights='F16' or 'F32', or keep the adapter attached",
            stacklevel=2,
        )
    return merged
