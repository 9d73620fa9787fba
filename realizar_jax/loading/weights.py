"""A model's weights as they pass through the host, one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import is_traced
from realizar_jax.weights.converting import convert_weight
from realizar_jax.weights.formats import FORMATS, FloatFormat
from realizar_jax.weights.host import Form, HostWeight, stored_shape
from realizar_jax.weights.lora import LoraArray
from realizar_jax.weights.packed import PackedArray, Weight, format_of
from realizar_jax.weights.rearranged import RearrangedArray
from realizar_jax.weights.split import on_every_host
from realizar_jax.weights.split_array import SplitArray


@dataclass(frozen=True)
class Weights:
    config: Config
    form: Callable[[str], Form]
    """What `read` will give for a name. A file's header is written before any weight is read."""
    read: Callable[[str], HostWeight]
    read_some: Callable[[str, np.ndarray], HostWeight] | None = None
    """Some rows of a matrix or experts of a stack, for a source that can then leave the others unread."""

    def converted(self, forms: Mapping[str, Form]) -> "Weights":
        """The same weights, of which some take another form as they are read."""

        def read(name: str) -> HostWeight:
            weight = self.read(name)
            try:
                return convert_weight(weight, forms.get(name, weight.form))
            except InputError as error:
                raise InputError(f"{name}: {error}") from error

        return Weights(self.config, lambda name: forms.get(name) or self.form(name), read)


def weights_of(model: Model) -> Weights:
    check_model(model)
    if model.edits:
        raise InputError("the model has edits, which no file can hold: save the model that they were added to")
    named = model.weights
    if any(isinstance(weight, LoraArray) for weight in named.values()):
        raise InputError(
            "the model has an adapter attached: use lora.merge on the model without it, or lora.save for the adapter"
        )
    if is_traced(model):
        raise InputError("quantising and saving run on the host, so not under jit, vmap or grad")
    return Weights(model.config, lambda name: _form(named[name]), lambda name: download(named[name]))


def weights_under_edits(model: Model) -> Weights:
    """For a change of weights that keeps the edits."""
    check_model(model)
    return weights_of(replace(model, edits=()))


def _form(weight: Weight) -> Form:
    if isinstance(weight, RearrangedArray | SplitArray):
        return Form(_form(weight.data).type, weight.columns)
    if isinstance(weight, PackedArray) and isinstance(weight.format, FloatFormat):
        weight = weight.data  # A user may have cast it.
    return Form(format_of(weight).name)


def download(weight: Weight) -> HostWeight:
    form = _form(weight)
    if isinstance(weight, PackedArray) and weight.type == form.type:
        return replace(
            HostWeight.from_bytes(weight.type, stored_shape(weight.shape, weight.type), weight.file_bytes()),
            columns=form.columns,
        )
    return HostWeight.from_values(on_every_host(weight, cast(FloatFormat, FORMATS[form.type]).dtype))
