"""A model's weights as they pass through the host, one at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.loading.progress import progress
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import is_traced
from realizar_jax.placement.upload import Uploader
from realizar_jax.weights.converting import convert_weight
from realizar_jax.weights.formats import FORMATS, FloatFormat
from realizar_jax.weights.host import Form, HostWeight
from realizar_jax.weights.lora import LoraArray
from realizar_jax.weights.packed import PackedArray, Weight, format_of
from realizar_jax.weights.rearranged import RearrangedArray


@dataclass(frozen=True)
class Weights:
    config: Config
    form: Callable[[str], Form]
    """What `read` will give for a name. A file's header is written before any weight is read."""
    read: Callable[[str], HostWeight]

    def converted(self, forms: Mapping[str, Form]) -> "Weights":
        """The same weights, of which some take another form as they are read."""

        def read(name: str) -> HostWeight:
            weight = self.read(name)
            try:
                return convert_weight(weight, forms.get(name, weight.form))
            except InputError as error:
                raise InputError(f"{name}: {error}") from error

        return Weights(self.config, lambda name: forms.get(name) or self.form(name), read)


def upload(weights: Weights, names: Iterable[str], device: jax.Device, title: str) -> dict[str, Weight]:
    shapes, uploader, uploaded = weights.config.weight_shapes(), Uploader(device), {}
    sizes = {name: math.prod(shapes[name]) for name in names}
    with progress(title, sum(sizes.values())) as advance:
        # A weight is held twice while it is copied, so the largest go first, while memory is still empty.
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            weight = weights.read(name)
            if weight.form.can_move_to(None):
                weight = convert_weight(weight, Form(weight.type))
            stored = uploader.put(weight.type, weight.stored_shape, weight.raw)
            uploaded[name] = (
                RearrangedArray(stored, weight.type, weight.shape, weight.columns) if weight.columns else stored
            )
            advance(sizes[name])
    return uploaded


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
    return Weights(model.config, lambda name: _form(named[name]), lambda name: _download(named[name]))


def weights_under_edits(model: Model) -> Weights:
    """For a change of weights that keeps the edits."""
    check_model(model)
    return weights_of(replace(model, edits=()))


def _form(weight: Weight) -> Form:
    if isinstance(weight, RearrangedArray):
        return Form(weight.type, weight.columns)
    if isinstance(weight, PackedArray) and isinstance(weight.format, FloatFormat):
        weight = weight.data  # A user may have cast it.
    return Form(format_of(weight).name)


def _download(weight: Weight) -> HostWeight:
    form = _form(weight)
    if isinstance(weight, RearrangedArray):
        return HostWeight(weight.type, _download(weight.data).data, weight.columns)
    if isinstance(weight, PackedArray) and weight.type == form.type:
        return HostWeight.from_bytes(weight.type, weight.shape, weight.file_bytes())
    return HostWeight.from_values(np.asarray(weight, cast(FloatFormat, FORMATS[form.type]).dtype))
