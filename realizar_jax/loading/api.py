"""`load` and `load_tokenizer`."""

import os
from collections.abc import Mapping

import jax
from jax.sharding import Mesh

from realizar_jax.loading.opening import open_checkpoint, open_tokenizer
from realizar_jax.loading.settings import Overrides
from realizar_jax.loading.source import resolve
from realizar_jax.loading.uploading import placed
from realizar_jax.model.model import Model
from realizar_jax.ops.options import Kernels, Options, Precision
from realizar_jax.placement.devices import resolve_where
from realizar_jax.text.tokenizer import Tokenizer


def load(
    source: str | os.PathLike[str],
    *,
    precision: Precision = "fast",
    kernels: Kernels = "auto",
    device: "str | jax.Device | None" = None,
    mesh: Mesh | Mapping[str, int] | None = None,
    memory_budget: float | str | None = None,
    room_for: tuple[int, int] | None = None,
    overrides: Overrides = None,
) -> Model:
    """Load a model, keeping its weights in the types that the file has.

    Args:
        source: A hub id ("owner/name" or "owner/name:Q4_K_M"), a folder, or a .safetensors, .gguf or .apr file.
        precision: "fast" may round activations and the cache; "exact" keeps them in float32.
        kernels: "auto" for the best there are, "xla" for a GPU without our own, or "reference" for plain `jax.numpy`.
        device: "cpu", "gpu" or a `jax.Device`. By default, JAX's own default.
        mesh: A JAX mesh with the axes "data" and "model", or either, or their sizes as in {"model": 4}.
        memory_budget: The bytes of each device to stay within, by streaming layers. By default, 90% of what is free.
        room_for: The batch and the context whose cache must fit beside the weights.
        overrides: Keys of config.json that replace or complete what the file says, such as {"sliding_window": 4096}.
    """
    options, where = Options(precision, kernels), resolve_where(device, mesh)
    weights = open_checkpoint(resolve(source), overrides).weights()
    return placed(weights, options, where, memory_budget, room_for, "Loading weights")


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """Load the tokenizer and chat template of any source that `load` takes. SafeTensors weights are not fetched."""
    return open_tokenizer(resolve(source))
