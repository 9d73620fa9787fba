"""A folder that transformers loads: SafeTensors weights, with the config and tokenizer beside them."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from realizar_jax.formats.atomic import Writer
from realizar_jax.formats.safetensors import write_safetensors
from realizar_jax.loading import families
from realizar_jax.loading.from_safetensors import CONFIG, GENERATION_CONFIG
from realizar_jax.loading.saving.replaced import WEIGHTS, ReplacedFolder
from realizar_jax.loading.saving.tensors import FLOAT_TYPES, pending_tensors
from realizar_jax.loading.settings import settings_of
from realizar_jax.loading.weights import Weights

_DTYPES = dict(zip(FLOAT_TYPES, ("float32", "float16", "bfloat16"), strict=True))


def safetensors_writers(
    old: ReplacedFolder,
    weights: Weights,
    tokenizer_files: Mapping[str, bytes | None],
    notes: Mapping[str, Any],
    advance: Callable[[int], None],
) -> dict[Path, Writer | None]:
    config, family = weights.config, families.get(weights.config.family)
    tensors = pending_tensors(weights, family.safetensors, FLOAT_TYPES, advance, float32_vectors=False)
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.type] += math.prod(tensor.shape)

    generation = old.generation | {key: value for key, value in notes.items() if not key.startswith("general.")}
    generation["eos_token_id"] = list(config.eos_tokens) or None
    ids = {key: generation.get(key, old.settings.get(key)) for key in ("bos_token_id", "pad_token_id", "eos_token_id")}
    settings = {"architectures": [family.transformers_class], **settings_of(config), **ids}
    settings = old.settings | ({} if old.describes_it else settings) | {"dtype": _DTYPES[sizes.most_common(1)[0][0]]}
    settings.pop("torch_dtype", None)

    # A second file of weights leaves the settings of the first alone.
    is_second = old.describes_it and old.path.name != WEIGHTS
    files = {} if is_second else {CONFIG: _as_json(settings), GENERATION_CONFIG: _as_json(generation)}
    contents = dict.fromkeys(old.shards) | dict(tokenizer_files) | files
    writers = {old.path.parent / name: None if data is None else _writer(data) for name, data in contents.items()}
    return writers | {old.path: lambda file: write_safetensors(file, tensors)}


def _as_json(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def _writer(content: bytes) -> Writer:
    def write(file: BinaryIO) -> None:
        file.write(content)

    return write
