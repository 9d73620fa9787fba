"""`quantize` and `dequantize`: the same model with weights of other types."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from realizar_jax.errors import InputError
from realizar_jax.loading.recipes import Recipe, chosen_types, gguf_places, matching
from realizar_jax.loading.uploading import with_uploaded
from realizar_jax.loading.weights import Weights, weights_under_edits
from realizar_jax.model.model import Model, check_model
from realizar_jax.weights.host import Form
from realizar_jax.weights.packed import Weight, as_float32
from realizar_jax.weights.quantizers import QUANTIZED_TYPES
from realizar_jax.weights.recipes import CHOICES

_DENSE_DTYPES = tuple(map(jnp.dtype, ("float32", "float16", "bfloat16")))


def quantize(model: Model, recipe: Recipe) -> Model:
    """A model with its matrices in other types. Weights that keep their type are shared with `model`.

    Args:
        recipe: One of llama.cpp's recipes, such as "Q4_K_M". Or a rule for each matrix: a mapping from patterns of
            names to types, of which the first that matches counts, or a function of the name and the shape. Matrices
            that a rule leaves out keep their type. In a list of these, the first that speaks of a matrix counts.
    """
    before = weights_under_edits(model)
    after = retyped(before, recipe)
    changed = [name for name in model.weights if after.form(name) != before.form(name)]
    return with_uploaded(model, after, changed, "Quantising")


def dequantize(
    model: Model, select: str | Iterable[str] | Callable[[str], bool] = "*", *, dtype: DTypeLike = jnp.float32
) -> Model:
    """A model in which the chosen matrices are plain JAX arrays. Float32 holds every packed value exactly.

    Args:
        select: A pattern of names such as "layers.3.*", several of them, or a function of the name.
    """
    check_model(model)
    if not any(each == dtype for each in _DENSE_DTYPES):
        raise InputError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}")
    if isinstance(select, type) or not (callable(select) or isinstance(select, Iterable)):
        raise InputError(f"select must be patterns or a function of names, not {select!r}; a type goes in dtype=")
    matrices = {name: weight for name, weight in model.weights.items() if len(weight.shape) > 1}
    if callable(select):
        chosen = set(filter(select, matrices))
    else:
        patterns = [select] if isinstance(select, str) else select
        chosen = {name for pattern in patterns for name in matching(pattern, matrices)}
    return model.with_weights({name: _dense(matrices[name], jnp.dtype(dtype)) for name in chosen})


def retyped(weights: Weights, recipe: Recipe) -> Weights:
    """The same weights, quantised as they are read."""
    places, forms = gguf_places(weights.config), {}
    for name, kind in chosen_types(weights.config, recipe).items():
        if kind is None or kind == weights.form(name).type:
            continue
        if kind not in QUANTIZED_TYPES:
            raise InputError(f"cannot quantise to {kind}: choose from {', '.join(CHOICES)}")
        # Blocks are cut where a GGUF cuts them, so that saving them changes nothing.
        forms[name] = Form(kind, places[name].columns)
    return weights.converted(forms)


@functools.partial(jax.jit, static_argnames="dtype")
def _dense(weight: Weight, dtype: jnp.dtype) -> jax.Array:
    return as_float32(weight).astype(dtype)
