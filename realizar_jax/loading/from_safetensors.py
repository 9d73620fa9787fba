"""A checkpoint from SafeTensors files and the config beside them."""

from dataclasses import replace

import numpy as np

from realizar_jax.errors import FileError
from realizar_jax.formats.safetensors import read_index, read_safetensors, read_shards
from realizar_jax.formats.tensor import Tensor
from realizar_jax.loading.checkpoint import Checkpoint, match_tensors
from realizar_jax.loading.config_json import CONFIG_FILES, read_config
from realizar_jax.loading.source import INDEX, Source


def safetensors_checkpoint(source: Source, entry: str) -> Checkpoint:
    """`entry` names the one file of weights, or the index of shards."""
    if "config.json" not in source.names:
        raise FileError(f"{source.label} has no config.json beside {entry}, and SafeTensors files need one")
    # The config comes first, so that a model that we cannot run is refused before its weights are downloaded.
    family, config = read_config(source.fetch_present(CONFIG_FILES))
    folder = source.fetch([entry])
    if entry == INDEX:
        shards = read_index(folder / entry)
        tensors = read_shards(source.fetch(shards), shards)
        files = tuple(folder / shard for shard in shards)
    else:
        tensors, files = read_safetensors(folder / entry), (folder / entry,)

    # Old checkpoints store their rotary frequencies, which transformers recomputes too.
    used = {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    stored_as = {}
    embedding, head = family.stored("embedding").safetensors, family.stored("head").safetensors
    if config.tied_embeddings and head in used:
        # As in transformers: either name may hold the tied matrix, and two that differ are not tied after all.
        if embedding not in used:
            stored_as["embedding"] = "head"
        elif _same(used[embedding], used[head]):
            del used[head]
        else:
            config = replace(config, tied_embeddings=False)

    def stored_name(weight: str) -> str:
        return family.stored(stored_as.get(weight, weight)).safetensors

    return Checkpoint(config, files, tensors, match_tensors(folder / entry, config, used, stored_name))


def _same(first: Tensor, second: Tensor) -> bool:
    step = 1 << 24
    same = (first.type, first.shape) == (second.type, second.shape) and all(
        np.array_equal(first.raw[start : start + step], second.raw[start : start + step])
        for start in range(0, first.nbytes, step)
    )
    first.release()
    second.release()
    return same
