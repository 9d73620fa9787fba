"""`describe`: what a source holds, from its headers, whether or not it can be run."""

import contextlib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.json_file import read_json
from realizar_jax.loading.opening import open_checkpoint
from realizar_jax.loading.settings import Overrides
from realizar_jax.loading.source import resolve
from realizar_jax.model.config import Config

_MOST_ITEMS = 16
_MOST_KEYS = 256
_MOST_CHARACTERS = 200
_MOST_LEVELS = 4


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Description:
    config: Config | None
    """None if `load` would refuse the source."""
    reason: str | None
    """Why it would."""
    files: tuple[Path, ...]
    settings: dict[str, Any] = field(repr=False)
    """The metadata of a GGUF or APR file, or config.json. A long value gives way to its size, as in "<512 items>"."""
    tensors: tuple[TensorInfo, ...] = field(repr=False)
    """As the files name and store them."""

    @property
    def parameters(self) -> int:
        """The model's, or with no config, the elements of all the tensors."""
        shapes = self.config.weight_shapes().values() if self.config else (tensor.shape for tensor in self.tensors)
        return sum(map(math.prod, shapes))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def describe(source: str | os.PathLike[str], *, overrides: Overrides = None) -> Description:
    """The config, files and tensors of a source, without loading its weights or downloading them.

    Raises only if the files cannot be read. For a model that cannot be run, it gives the reason in place of a config.
    """
    found = resolve(source, headers_only=True)
    contents = found.contents()
    try:
        config, reason = open_checkpoint(found, overrides).weights().config, None
    except (FileError, UnsupportedError) as error:
        config, reason = None, str(error)

    settings = contents.metadata
    if found.format == "safetensors":
        with contextlib.suppress(FileError):  # the reason says that it is missing or damaged
            settings = read_json(found.fetch(["config.json"]) / "config.json")
    tensors = tuple(TensorInfo(name, each.type, each.shape, each.nbytes) for name, each in contents.tensors.items())
    return Description(config, reason, contents.paths, {key: _brief(value) for key, value in settings.items()}, tensors)


def _brief(value: Any, levels: int = _MOST_LEVELS) -> Any:
    """A value that is short, and that JSON can hold."""
    match value:
        case str() if len(value) > _MOST_CHARACTERS:
            return f"<{len(value):,} characters>"
        case float() if not math.isfinite(value):
            return str(value)
        case dict() if levels and len(value) <= _MOST_KEYS:
            return {key: _brief(item, levels - 1) for key, item in value.items()}
        case list() | np.ndarray() if levels and len(value) <= _MOST_ITEMS:
            return [_brief(item, levels - 1) for item in (value if isinstance(value, list) else value.tolist())]
        case dict() | list() | np.ndarray():
            return f"<{len(value):,} items>"
    return value
