"""`load` and `load_tokenizer`."""

import os

import jax

from realizar_jax.loading.opening import open_checkpoint, open_tokenizer
from realizar_jax.loading.settings import Overrides
from realizar_jax.loading.source import resolve
from realizar_jax.loading.weights import upload
from realizar_jax.model.model import Model
from realizar_jax.ops.options import Kernels, Options, Precision
from realizar_jax.placement.devices import resolve_device
from realizar_jax.text.tokenizer import Tokenizer


def load(
    source: str | os.PathLike[str],
    *,
    precision: Precision = "fast",
    kernels: Kernels = "auto",
    device: "str | jax.Device | None" = None,
    overrides: Overrides = None,
) -> Model:
    """Load a model, keeping its weights in the types that the file has.

    Args:
        source: A hub id ("owner/name" or "owner/name:Q4_K_M"), a folder, or a .safetensors, .gguf or .apr file.
        precision: "fast" may round activations and the cache; "exact" keeps them in float32.
        kernels: "auto" for the best there are, "xla" for a GPU without our own, or "reference" for plain `jax.numpy`.
        device: "cpu", "gpu" or a `jax.Device`. By default, JAX's own default.
        overrides: Keys of config.json that replace or complete what the file says, such as {"sliding_window": 4096}.
    """
    options, device = Options(precision, kernels), resolve_device(device)
    checkpoint = open_checkpoint(resolve(source), overrides)
    weights = upload(checkpoint.weights(), checkpoint.places, device, "Loading weights")
    return Model.from_weights(checkpoint.config, weights, options)


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """Load the tokenizer and chat template of any source that `load` takes. SafeTensors weights are not fetched."""
    return open_tokenizer(resolve(source))
