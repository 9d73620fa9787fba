"""`load`, `load_tokenizer` and `describe`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import jax

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.gguf import part_names, read_gguf
from realizar_jax.loading.checkpoint import Checkpoint
from realizar_jax.loading.from_gguf import gguf_checkpoint
from realizar_jax.loading.from_safetensors import safetensors_checkpoint
from realizar_jax.loading.progress import byte_progress
from realizar_jax.loading.source import resolve
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.ops.options import Kernels, Options, Precision
from realizar_jax.placement.devices import resolve_device
from realizar_jax.placement.upload import Uploader
from realizar_jax.text.from_folder import TOKENIZER_FILES, tokenizer_from_folder
from realizar_jax.text.from_gguf import tokenizer_from_gguf
from realizar_jax.text.tokenizer import Tokenizer
from realizar_jax.weights.formats import FORMATS


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Description:
    config: Config
    files: tuple[Path, ...]
    tensors: tuple[TensorInfo, ...] = field(repr=False)
    """As the files name and store them."""


def load(
    source: str | os.PathLike[str],
    *,
    precision: Precision = "fast",
    kernels: Kernels = "auto",
    device: "str | jax.Device | None" = None,
) -> Model:
    """Load a model, keeping its weights in the types that the file has.

    Args:
        source: A hub id ("owner/name" or "owner/name:Q4_K_M"), a folder, a .safetensors file or a .gguf file.
        precision: "fast" may round activations and the cache; "exact" keeps them in float32.
        kernels: "auto" for the best that the device has, or "reference" for plain `jax.numpy`.
        device: "cpu", "gpu" or a `jax.Device`. By default, JAX's own default.
    """
    options, uploader = Options(precision, kernels), Uploader(resolve_device(device))
    checkpoint = _open(source)
    _check_types(checkpoint)
    tensors = {weight: checkpoint.tensors[name] for weight, name in checkpoint.names.items()}
    weights = {}
    with byte_progress("Loading weights", sum(tensor.nbytes for tensor in tensors.values())) as advance:
        # A tensor is held twice while it is copied, so the largest go first, while memory is still empty.
        for weight, tensor in sorted(tensors.items(), key=lambda item: -item[1].nbytes):
            weights[weight] = uploader.put(tensor.type, tensor.shape, checkpoint.raw(weight))
            tensor.release()
            advance(tensor.nbytes)
    return Model.from_weights(checkpoint.config, weights, options)


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """Load the tokenizer and chat template of any source that `load` takes. SafeTensors weights are not fetched."""
    found = resolve(source)
    if found.gguf:
        return tokenizer_from_gguf(read_gguf(found.fetch(part_names(found.gguf)) / found.gguf).metadata)
    if "tokenizer.json" not in found.names:
        raise FileError(f"{found.label} has no tokenizer.json")
    return tokenizer_from_folder(found.fetch_present(TOKENIZER_FILES))


def describe(source: str | os.PathLike[str]) -> Description:
    """The config, files and tensors of a source, checked against each other, without loading the weights."""
    checkpoint = _open(source)
    tensors = (TensorInfo(name, each.type, each.shape, each.nbytes) for name, each in checkpoint.tensors.items())
    return Description(checkpoint.config, checkpoint.files, tuple(tensors))


def _open(source: str | os.PathLike[str]) -> Checkpoint:
    found = resolve(source)
    if found.gguf:
        return gguf_checkpoint(found.fetch(part_names(found.gguf)) / found.gguf)
    if found.entry:
        return safetensors_checkpoint(found, found.entry)
    raise found.no_weights()


def _check_types(checkpoint: Checkpoint) -> None:
    for name in checkpoint.names.values():
        if (kind := checkpoint.tensors[name].type) not in FORMATS:
            raise UnsupportedError(
                f"{checkpoint.files[0]}: the type {kind} of {name!r} is not supported (supported: {', '.join(FORMATS)})"
            )
