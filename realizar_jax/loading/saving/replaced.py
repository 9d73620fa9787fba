"""What a save would replace: what of it carries over, and what must not be lost.

This looks at the files themselves, since the old model may be one that runs only with overrides, or not at all.
"""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from realizar_jax.errors import FileError, RealizarError
from realizar_jax.formats.gguf import part_names
from realizar_jax.formats.json_file import read_json
from realizar_jax.formats.safetensors import read_index
from realizar_jax.loading import families
from realizar_jax.loading.checkpoint import name_in
from realizar_jax.loading.families import usual
from realizar_jax.loading.families.family import Settings
from realizar_jax.loading.from_gguf import gguf_notes
from realizar_jax.loading.from_safetensors import CONFIG, GENERATION_CONFIG, read_folder
from realizar_jax.loading.opening import has_tokenizer
from realizar_jax.loading.own_settings import OWN_KEY, read_own
from realizar_jax.loading.settings import family_of, unread_settings
from realizar_jax.loading.source import INDEX, Source, resolve
from realizar_jax.model.config import Config

WEIGHTS = "model.safetensors"


def replaced_file(path: Path, config: Config) -> tuple[Source | None, dict[str, Any]]:
    """The source of a tokenizer, and the notes, of a GGUF or APR file whose vocabulary has the same size."""
    if part_names(path.name)[1:]:
        raise FileError(f"{path} is named as one part of a split file, and we write whole ones: choose another name")
    try:
        old = resolve(path)
        contents = old.contents()
    except RealizarError:
        return None, {}
    metadata = contents.metadata
    if metadata.get(f"{metadata.get('general.architecture')}.nextn_predict_layers"):
        raise FileError(f"{path} holds more than the text model, such as layers that predict ahead: save elsewhere")
    embeddings = (contents.tensors.get(name_in(layout, "embedding")) for layout in (usual.GGUF, usual.SAFETENSORS))
    if not any(tensor and tensor.shape[:1] == (config.vocab_size,) for tensor in embeddings):
        return None, {}
    is_our_apr = old.format == "apr" and OWN_KEY in metadata
    notes = read_own(metadata[OWN_KEY], str(path))["notes"] if is_our_apr else gguf_notes(metadata)
    return old if has_tokenizer(old) else None, notes


@dataclass(frozen=True)
class ReplacedFolder:
    path: Path
    """The file that the weights go in."""
    shards: tuple[str, ...] = ()
    """The files of the old weights that must go."""
    settings: Settings = field(default_factory=dict)
    """The keys of config.json that stay."""
    describes_it: bool = False
    """Whether those are already the whole config of the new model."""
    generation: Settings = field(default_factory=dict)


def replaced_folder(path: Path, config: Config, *, brings_tokenizer: bool) -> ReplacedFolder:
    folder = path.parent
    shards = list(read_index(folder / INDEX)) if (folder / INDEX).exists() else []
    path = folder / WEIGHTS if path.name in shards else path
    stale = (INDEX, *(name for name in shards if name.endswith(".safetensors"))) if path.name == WEIGHTS else ()
    if not (folder / CONFIG).exists():
        return ReplacedFolder(path, stale)

    settings, generation, old = {}, {}, resolve(folder)
    with contextlib.suppress(FileError):
        settings = read_json(folder / CONFIG)
        generation = read_json(folder / GENERATION_CONFIG)
    if "text_config" not in settings and _config_in(folder) == config:
        _check_parts(old, families.get(config.family).other_parts)
        return ReplacedFolder(path, stale, settings, True, generation)

    # Another config goes only along with its own weights, and only if we know what they hold.
    family = None
    with contextlib.suppress(RealizarError):
        family = family_of(settings, str(folder / CONFIG))
    if family is None or (old.entry != path.name and (old.entry, path.name) != (INDEX, WEIGHTS)):
        owner = old.entry if family and old.entry else "something else than a model that we know"
        raise FileError(f"{folder / CONFIG} belongs to {owner}, and would be lost: save into another folder")
    _check_parts(old, family.other_parts)
    text_settings = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
    if {**family.defaults, **text_settings}.get("vocab_size") == config.vocab_size:
        kept = unread_settings(text_settings, family) if family.model_type == config.family else {}
        return ReplacedFolder(path, stale, kept, False, generation)
    if has_tokenizer(old) and not brings_tokenizer:
        raise FileError(f"{folder} has the tokenizer of another vocabulary: pass a tokenizer, or save elsewhere")
    return ReplacedFolder(path, stale)


def _config_in(folder: Path) -> Config | None:
    with contextlib.suppress(RealizarError):
        return read_folder(folder)[0]
    return None


def _check_parts(old: Source, other_parts: str) -> None:
    try:
        names = list(old.contents().tensors) if old.format == "safetensors" else []
    except FileError:
        return
    if others := [name for name in names if re.search(other_parts, name)]:
        raise FileError(f"{old.label} holds more than the text model, such as {others[0]!r}: save elsewhere")
