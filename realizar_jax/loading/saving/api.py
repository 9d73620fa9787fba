"""`save` and `convert`."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from realizar_jax.errors import FileError, InputError, RealizarError
from realizar_jax.formats.atomic import replace_files
from realizar_jax.loading.checkpoint import Checkpoint
from realizar_jax.loading.opening import has_tokenizer, open_checkpoint, open_tokenizer
from realizar_jax.loading.progress import progress
from realizar_jax.loading.quantizing import retyped
from realizar_jax.loading.recipes import Recipe
from realizar_jax.loading.saving.to_apr import apr_writer
from realizar_jax.loading.saving.to_gguf import gguf_writer
from realizar_jax.loading.saving.to_safetensors import WEIGHTS, safetensors_writers
from realizar_jax.loading.settings import Overrides
from realizar_jax.loading.source import resolve
from realizar_jax.loading.weights import Weights, weights_of
from realizar_jax.model.model import Model
from realizar_jax.text.tokenizer import Tokenizer

Destination = str | os.PathLike[str]

_ONE_FILE = {".gguf": gguf_writer, ".apr": apr_writer}
_OTHER_FORMATS = (".bin", ".ckpt", ".ggml", ".json", ".npz", ".onnx", ".pt", ".pth")


def save(model: Model, path: Destination, *, tokenizer: Tokenizer | None = None) -> Path:
    """Write a .gguf file, an .apr file, or else a SafeTensors folder, and give its path.

    No value changes: SafeTensors has no packed types, so there they become float32. What was at `path` stays whole
    until the new files are, and lends them its tokenizer if none is given and the vocabulary fits.
    """
    if not isinstance(model, Model) or not isinstance(tokenizer, Tokenizer | None):
        raise InputError("save takes a Model, a path and, as `tokenizer=`, a Tokenizer")
    return write(weights_of(model), path, tokenizer)


def convert(
    source: str | os.PathLike[str],
    destination: Destination,
    *,
    weights: Recipe | None = None,
    overrides: Overrides = None,
) -> Path:
    """`load`, `quantize` with the recipe `weights`, and `save` with the source's tokenizer, one tensor at a time."""
    _checked_path(destination)
    found = resolve(source)
    checkpoint = open_checkpoint(found, overrides)
    stored = checkpoint.weights() if weights is None else retyped(checkpoint.weights(), weights)
    return write(stored, destination, open_tokenizer(found) if has_tokenizer(found) else None, checkpoint.notes)


def write(
    weights: Weights,
    destination: Destination,
    tokenizer: Tokenizer | None = None,
    notes: Mapping[str, Any] | None = None,
) -> Path:
    path, config = _checked_path(destination), weights.config
    one_file = _ONE_FILE.get(path.suffix.lower())
    if old := _model_at(path, "safetensors" if one_file is None else path.suffix.lower()[1:]):
        if old.other_parts:
            raise FileError(f"{path} holds more than the text model, such as {old.other_parts[0]!r}: save elsewhere")
        if (old.config.family, old.config.vocab_size) == (config.family, config.vocab_size):
            notes = old.notes if notes is None else notes
            if one_file and tokenizer is None and has_tokenizer(found := resolve(path)):
                tokenizer = open_tokenizer(found)

    with progress("Saving", sum(map(math.prod, config.weight_shapes().values()))) as advance:
        if one_file:
            replace_files({path: one_file(weights, tokenizer, notes or {}, advance)})
        else:
            file = path if path.suffix.lower() == ".safetensors" else path / WEIGHTS
            replace_files(safetensors_writers(file, weights, tokenizer, notes or {}, advance))
    return path


def _checked_path(destination: Destination) -> Path:
    text = os.fspath(destination) if isinstance(destination, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"a destination is a path, not {destination!r}")
    path = Path(os.path.expanduser(text))  # noqa: PTH111  (Path.expanduser raises on a file named "~draft")
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS or (suffix not in (*_ONE_FILE, ".safetensors") and os.path.isfile(path)):  # noqa: PTH113
        raise InputError(f"cannot tell a format from {path}: name a .gguf, .apr or .safetensors file, or a folder")
    return path


def _model_at(path: Path, format: str) -> Checkpoint | None:
    """The model that saving would replace."""
    with contextlib.suppress(RealizarError):
        found = resolve(path)
        return open_checkpoint(found) if found.format == format else None
    return None
