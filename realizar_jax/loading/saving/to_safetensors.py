"""A folder that transformers loads: SafeTensors weights, with the config and tokenizer beside them."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from realizar_jax.errors import FileError, RealizarError
from realizar_jax.formats.atomic import Writer
from realizar_jax.formats.json_file import read_json
from realizar_jax.formats.safetensors import read_index, write_safetensors
from realizar_jax.loading import families
from realizar_jax.loading.from_safetensors import CONFIG, GENERATION_CONFIG, read_folder
from realizar_jax.loading.saving.tensors import FLOAT_TYPES, pending_tensors
from realizar_jax.loading.settings import settings_of
from realizar_jax.loading.source import INDEX, resolve
from realizar_jax.loading.weights import Weights
from realizar_jax.model.config import Config
from realizar_jax.text.to_folder import folder_files
from realizar_jax.text.tokenizer import Tokenizer

WEIGHTS = "model.safetensors"
_DTYPES = dict(zip(FLOAT_TYPES, ("float32", "float16", "bfloat16"), strict=True))


def safetensors_writers(
    path: Path, weights: Weights, tokenizer: Tokenizer | None, notes: Mapping[str, Any], advance: Callable[[int], None]
) -> dict[Path, Writer | None]:
    """`path` is the file of weights. The shards of a model that it replaces are removed."""
    config, folder, family = weights.config, path.parent, families.get(weights.config.family)
    shards = list(read_index(folder / INDEX)) if (folder / INDEX).exists() else []
    path = folder / WEIGHTS if path.name in shards else path
    replaced = [INDEX, *shards] if shards and path.name == WEIGHTS else []

    tensors = pending_tensors(weights, family.safetensors, FLOAT_TYPES, advance, float32_vectors=False)
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type] += math.prod(tensor.shape)
    generation = {key: value for key, value in notes.items() if not key.startswith("general.")}
    generation["eos_token_id"] = list(config.eos_tokens) or None
    ids = {key: generation.get(key) for key in ("bos_token_id", "pad_token_id", "eos_token_id")}
    settings = _kept_settings(path, config) or {
        "architectures": [family.transformers_class],
        **settings_of(config),
        **ids,
    }
    settings.pop("torch_dtype", None)
    settings["dtype"] = _DTYPES[sizes.most_common(1)[0][0]]

    files = {CONFIG: _as_json(settings), GENERATION_CONFIG: _as_json(generation)}
    others: dict[str, bytes | None] = dict.fromkeys(replaced) | (folder_files(tokenizer) if tokenizer else {}) | files
    writers = {folder / name: None if content is None else _writer(content) for name, content in others.items()}
    return {path: lambda file: write_safetensors(file, tensors)} | {
        name: writers[name] for name in writers if name != path
    }


def _kept_settings(path: Path, config: Config) -> dict[str, Any] | None:
    """The folder's config.json if it is true of this model. Another is replaced only along with its weights."""
    folder = path.parent
    if not (folder / CONFIG).exists():
        return None
    with contextlib.suppress(RealizarError):
        settings = read_json(folder / CONFIG)
        if read_folder(folder)[0] == config and "text_config" not in settings:
            return settings
    entry = resolve(folder).entry
    if entry != path.name and (entry, path.name) != (INDEX, WEIGHTS):
        raise FileError(f"{folder / CONFIG} belongs to something else, and would be lost: save into another folder")
    return None


def _as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def _writer(content: bytes) -> Writer:
    def write(file: Any) -> None:
        file.write(content)

    return write
