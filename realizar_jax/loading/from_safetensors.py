"""A checkpoint from SafeTensors files and the config beside them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from realizar_jax.errors import FileError
from realizar_jax.formats.json_file import read_json
from realizar_jax.formats.tensor import Tensor
from realizar_jax.loading import families
from realizar_jax.loading.checkpoint import Checkpoint, match_tensors, name_in
from realizar_jax.loading.families.family import Settings
from realizar_jax.loading.fields import Fields
from realizar_jax.loading.settings import Overrides, family_of, read_config
from realizar_jax.loading.source import Source
from realizar_jax.model.config import Config

CONFIG_FILES = CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


def safetensors_checkpoint(source: Source, overrides: Overrides) -> Checkpoint:
    if CONFIG not in source.names:
        raise FileError(f"{source.label} has no config.json beside {source.entry}, and SafeTensors files need one")
    # The config comes first, so that a model that we cannot run is refused before its weights are downloaded.
    config, generation = read_folder(source.fetch_present(CONFIG_FILES), overrides)
    contents, family = source.contents(), families.get(config.family)
    other_parts = tuple(name for name in contents.tensors if re.search(family.other_parts, name))
    skipped = {*other_parts, *(name for name in contents.tensors if re.search(family.buffers, name))}
    embedding, head = name_in(family.safetensors, "embedding"), name_in(family.safetensors, "head")
    used = _renamed({name: tensor for name, tensor in contents.tensors.items() if name not in skipped}, embedding, head)
    if config.tied_embeddings and head in used:
        # As in transformers: either name may hold the tied matrix, and two that differ are not tied after all.
        if embedding not in used or used[embedding].same_as(used[head]):
            used[embedding] = used.pop(head)
        else:
            config = replace(config, tied_embeddings=False)
    places = match_tensors(contents.paths[0].with_name(str(source.entry)), config, family.safetensors, used)
    return Checkpoint(config, contents, used, places, other_parts, generation)


def read_folder(folder: Path, overrides: Overrides = None) -> tuple[Config, Settings]:
    """The config, and the settings for generation."""
    path, generation_path = folder / CONFIG, folder / GENERATION_CONFIG
    outer = Fields(read_json(path), str(path))
    settings, family = dict(outer.values), family_of(outer.values, str(path), overrides)
    if family.wrapper and outer.get("text_config") is not None:
        inner = outer.section("text_config").own()
        kept = {key: settings[key] for key in ("quantization_config", "quantization") if key in settings}
        settings = inner | kept | {"model_type": family.model_type}
        if "tie_word_embeddings" in outer.values:
            settings["tie_word_embeddings"] = outer.flag("tie_word_embeddings") or inner.get("tie_word_embeddings")

    generation = read_json(generation_path) if generation_path.exists() else {}
    sources = (Fields(settings, str(path)), outer, Fields(generation, str(generation_path)))
    # The family's default is a last resort: in another vocabulary it is an ordinary token.
    if end_tokens := [token for fields in sources for token in fields.integers("eos_token_id")]:
        settings["eos_token_id"] = end_tokens
    ids = {key: settings[key] for key in ("bos_token_id", "pad_token_id") if key in settings}
    return read_config(settings, str(path), overrides), ids | generation


def _renamed(tensors: Mapping[str, Tensor], embedding: str, head: str) -> dict[str, Tensor]:
    """Wrappers put the text model under a longer prefix, and a model saved without its head has none."""
    usual, _, rest = embedding.partition(".")
    found = [name.removesuffix(rest) for name in tensors if name == rest or name.endswith(f".{rest}")]
    if embedding in tensors or len(found) != 1:
        return dict(tensors)

    def renamed(name: str) -> str:
        bare = name.removeprefix("language_model.")
        if bare.startswith(head.removesuffix("weight")):
            return bare
        return f"{usual}.{name.removeprefix(found[0])}" if name.startswith(found[0]) else name

    result = {renamed(name): tensor for name, tensor in tensors.items()}
    return result if len(result) == len(tensors) else dict(tensors)
