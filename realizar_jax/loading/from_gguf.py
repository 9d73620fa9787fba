"""A checkpoint from a GGUF file."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from realizar_jax.errors import FileError
from realizar_jax.formats.tensor import Contents, Tensor
from realizar_jax.loading import families
from realizar_jax.loading.checkpoint import Checkpoint, match_tensors, name_in
from realizar_jax.loading.fields import Fields
from realizar_jax.loading.gguf_settings import DIVISOR_TENSORS, Divisors, gguf_family, read_settings
from realizar_jax.loading.own_settings import OWN_KEY, read_own
from realizar_jax.loading.settings import Overrides, read_config
from realizar_jax.model.config import Config
from realizar_jax.text.from_gguf import end_tokens

# These describe one file, and would be untrue of another made from it.
_NOT_NOTES = {f"general.{key}" for key in ("architecture", "alignment", "file_type", "quantization_version")}
_MOST_DIVISORS = 1 << 16


def gguf_checkpoint(contents: Contents, overrides: Overrides) -> Checkpoint:
    origin, metadata, tensors = str(contents.paths[0]), contents.metadata, contents.tensors
    embedding = tensors.get(name := name_in(gguf_family(metadata, origin, overrides).gguf, "embedding"))
    if embedding is None or len(embedding.shape) != 2:
        raise FileError(f"{origin} lacks the matrix {name!r}")
    config = gguf_config(metadata, origin, embedding.shape[0], tensors, read_divisors(origin, tensors), overrides)

    # Layers that predict further tokens follow the model's own.
    predicts = metadata.get(f"{metadata['general.architecture']}.nextn_predict_layers")
    other_parts = tuple(name for name in tensors if predicts and _layer_of(name) >= config.layers)
    used = {name: tensors[name] for name in tensors.keys() - {*other_parts, *DIVISOR_TENSORS}}
    places = match_tensors(contents.paths[0], config, families.get(config.family).gguf, used)
    return Checkpoint(config, contents, used, places, other_parts, gguf_notes(metadata))


def gguf_notes(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key.startswith("general.") and key not in _NOT_NOTES}


def gguf_config(
    metadata: Mapping[str, Any],
    origin: str,
    vocab_size: int,
    names: Collection[str],
    divisors: Divisors,
    overrides: Overrides = None,
) -> Config:
    # An override of None removes a GGUF key, which is the way past one that we do not know.
    removed = {key for key, value in (overrides or {}).items() if value is None and key in metadata and "." in key}
    metadata = {key: value for key, value in metadata.items() if key not in removed}
    overrides = {key: value for key, value in (overrides or {}).items() if key not in removed}
    own = read_own(_parsed(metadata, origin), origin)["settings"] if OWN_KEY in metadata else {}
    chosen = {key: own[key] for key in ("model_type",) if key in own} | overrides
    family = gguf_family(metadata, origin, chosen)
    fields = Fields(metadata, origin, prefix=f"{metadata['general.architecture']}.")
    settings = read_settings(fields, family, vocab_size, names, divisors) | {"eos_token_id": end_tokens(metadata)}
    return read_config(settings | own | {"model_type": family.model_type}, origin, overrides)


def read_divisors(origin: str, tensors: Mapping[str, Tensor]) -> Divisors:
    divisors = {}
    for name in DIVISOR_TENSORS:
        if (tensor := tensors.get(name)) is None:
            continue
        if tensor.type != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_DIVISORS:
            raise FileError(f"{origin}: {name!r} is {tensor.type} {tensor.shape}, not a short F32 vector")
        divisors[name] = tensor.raw.view("<f4")
        if not np.all(np.isfinite(divisors[name]) & (divisors[name] > 0)):
            raise FileError(f"{origin}: {name!r} has values that are not positive and finite")
    return divisors


def _parsed(metadata: Mapping[str, Any], origin: str) -> Any:
    try:
        return json.loads(metadata[OWN_KEY])
    except (TypeError, ValueError, RecursionError) as error:
        raise FileError(f"{origin}: {OWN_KEY} is not valid JSON") from error


def _layer_of(name: str) -> int:
    found = re.match(r"blk\.([0-9]{1,9})\.", name)
    return int(found[1]) if found else -1
