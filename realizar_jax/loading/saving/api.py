"""`save` and `convert`."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from realizar_jax.errors import InputError, RealizarError
from realizar_jax.formats.atomic import replace_files
from realizar_jax.loading.from_safetensors import CONFIG
from realizar_jax.loading.opening import has_tokenizer, open_checkpoint, open_tokenizer
from realizar_jax.loading.progress import progress
from realizar_jax.loading.quantizing import retyped
from realizar_jax.loading.recipes import Recipe
from realizar_jax.loading.saving.replaced import WEIGHTS, replaced_file, replaced_folder
from realizar_jax.loading.saving.to_apr import apr_writer
from realizar_jax.loading.saving.to_gguf import gguf_writer
from realizar_jax.loading.saving.to_safetensors import safetensors_writers
from realizar_jax.loading.settings import Overrides
from realizar_jax.loading.source import Source, expand, resolve
from realizar_jax.loading.weights import Weights, weights_of
from realizar_jax.model.model import Model
from realizar_jax.text.from_folder import TOKENIZER_FILES, tokenizer_files, tokenizer_from_folder
from realizar_jax.text.to_folder import STALE_FILES, folder_files
from realizar_jax.text.tokenizer import Tokenizer

type Destination = str | os.PathLike[str]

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
    tokenizer: bool | Tokenizer | str | os.PathLike[str] = True,
    overrides: Overrides = None,
) -> Path:
    """`load`, `quantize` with the recipe `weights`, and `save`, one tensor at a time.

    `tokenizer` is True for the source's own, False for none, or another one or its source.
    """
    is_safetensors = checked_path(destination).suffix.lower() not in _ONE_FILE
    found = resolve(source)
    checkpoint = open_checkpoint(found, overrides)
    before = checkpoint.weights()
    after = before if weights is None else retyped(before, weights)
    if weights is not None and is_safetensors:
        forms = [form for name in checkpoint.places if (form := after.form(name)) != before.form(name)]
        if packed := next((form.type for form in forms if not form.is_float), None):
            raise InputError(f"{destination} would be SafeTensors, which cannot hold {packed}: name a .gguf or .apr")
    if isinstance(tokenizer, bool):
        chosen: Tokenizer | Source | None = found if tokenizer and has_tokenizer(found) else None
    else:
        chosen = tokenizer if isinstance(tokenizer, Tokenizer) else resolve(tokenizer)
    return write(after, destination, chosen, checkpoint.notes)


def write(
    weights: Weights,
    destination: Destination,
    tokenizer: Tokenizer | Source | None = None,
    notes: Mapping[str, Any] | None = None,
) -> Path:
    """`tokenizer` may be the source that holds one."""
    path, config = checked_path(destination), weights.config
    with progress("Saving", sum(map(math.prod, config.weight_shapes().values()))) as advance:
        if one_file := _ONE_FILE.get(path.suffix.lower()):
            old_tokenizer, old_notes = replaced_file(path, config)
            tokenizer = tokenizer or old_tokenizer
            opened = open_tokenizer(tokenizer) if isinstance(tokenizer, Source) else tokenizer
            replace_files({path: one_file(weights, opened, old_notes if notes is None else notes, advance)})
        else:
            file = path if path.suffix.lower() == ".safetensors" else path / WEIGHTS
            old = replaced_folder(file, config, brings_tokenizer=tokenizer is not None)
            files = _tokenizer_files(tokenizer, file.parent) if tokenizer else {}
            replace_files(safetensors_writers(old, weights, files, notes or {}, advance))
    return path


def _tokenizer_files(tokenizer: Tokenizer | Source, folder: Path) -> Mapping[str, bytes | None]:
    """A publisher's files hold more than a `Tokenizer` does, so they are copied, or left where they are the same."""
    if isinstance(tokenizer, Source) and tokenizer.format == "safetensors" and has_tokenizer(tokenizer):
        names = {*tokenizer_files(tokenizer.names), *(name for name in TOKENIZER_FILES if name in tokenizer.names)}
        source = tokenizer.fetch(names)
        return STALE_FILES | {name: (source / name).read_bytes() for name in sorted(names - {CONFIG})}
    files = folder_files(open_tokenizer(tokenizer) if isinstance(tokenizer, Source) else tokenizer)
    with contextlib.suppress(RealizarError):
        if folder_files(tokenizer_from_folder(folder)) == files:
            return {}
    return files


def checked_path(destination: Destination) -> Path:
    text = os.fspath(destination) if isinstance(destination, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InputError(f"a destination is a path, not {destination!r}")
    path = expand(text)
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS or (suffix not in (*_ONE_FILE, ".safetensors") and os.path.isfile(path)):  # noqa: PTH113
        raise InputError(f"cannot tell a format from {path}: name a .gguf, .apr or .safetensors file, or a folder")
    return path
