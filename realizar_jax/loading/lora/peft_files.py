"""Adapters in PEFT's files, which name the modules of a transformers model and use its order of rows."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from realizar_jax.errors import FileError, InputError, NumericalError, UnsupportedError
from realizar_jax.formats.atomic import replace_files
from realizar_jax.formats.json_file import read_json
from realizar_jax.formats.safetensors import read_safetensors, write_safetensors
from realizar_jax.formats.tensor import PendingTensor, Tensor
from realizar_jax.loading import families
from realizar_jax.loading.families.arrangements import TRANSPOSED
from realizar_jax.loading.fields import Fields
from realizar_jax.loading.layout import Place, find_places
from realizar_jax.loading.lora.adapter import Adapter, adaptable, check_adapter
from realizar_jax.loading.saving.api import Destination, checked_path
from realizar_jax.loading.saving.tensors import FLOAT_TYPES
from realizar_jax.loading.source import resolve
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.values import is_traced
from realizar_jax.weights.host import HostWeight
from realizar_jax.weights.lora import Factors
from realizar_jax.weights.packed import take_rows
from realizar_jax.weights.split import on_every_host

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_OF_A_MATRIX, _OF_A_TABLE = (".lora_A.weight", ".lora_B.weight"), (".lora_embedding_A", ".lora_embedding_B")
# These change nothing once training is over, or the tensors say the same. Any other setting that is on is refused.
_HARMLESS = (
    "auto_mapping base_model_name_or_path eva_config exclude_modules fan_in_fan_out inference_mode layers_pattern "
    "layers_to_transform lora_dropout megatron_core peft_version qalora_group_size r rank_pattern revision "
    "runtime_config target_modules task_type"
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_ROWS_AT_ONCE = 4096
_MOST_ROUNDING = 0.75  # As a share of a row: more than the coarsest type changes one by.


def load(source: str | os.PathLike[str], model: Model) -> Adapter:
    """A PEFT adapter from a folder or the hub, for this model, whatever file the model came from."""
    check_model(model)
    found = resolve(source)
    if missing := [name for name in (SETTINGS, TENSORS) if name not in found.names]:
        pickled = missing == [TENSORS] and "adapter_model.bin" in found.names
        raise FileError(f"{found.label} has no {missing[0]}" + pickled * ", only a PyTorch pickle; save it again")
    path = found.fetch([SETTINGS]) / SETTINGS
    settings = _checked(Fields(read_json(path), str(path)))
    path, other_parts = found.fetch([TENSORS]) / TENSORS, families.get(model.config.family).other_parts
    # Models that also take images hold the text model under a longer name.
    named = {name.removeprefix(_PREFIX): tensor for name, tensor in read_safetensors(path).items()}
    named = {name: tensor for name, tensor in named.items() if not re.search(other_parts, name)}
    tensors = {name.replace("language_model.", ""): tensor for name, tensor in named.items()}

    factors: dict[str, Factors] = {}
    for module, place in _modules(model.config, {name.rpartition(".lora_")[0] for name in tensors}).items():
        names = [module + suffix for suffix in _suffixes(place)]
        if all(name in tensors for name in names):
            a, b = _swapped_if_table(place, *(_values(path, name, tensors.pop(name)) for name in names))
            _check_shapes(f"{path}: the factors of {module}", place, a, b)
            scale = _scale(settings, module, len(a))
            factors |= {name: Factors(a, _rows(place, name, b), scale) for name in place.weights}
    _check_the_rest(path, tensors, model)
    if not factors:
        raise FileError(f"{path} holds no factors for the text model")
    return jax.device_put(Adapter(factors, model.config), model.device)


def save(adapter: Adapter, path: Destination, *, base_model: str | None = None) -> Path:
    """Write a folder that PEFT loads, and give its path. `base_model` is the hub id to record as the base."""
    check_adapter(adapter)
    folder = checked_path(path)
    if folder.is_file() or folder.suffix.lower() in (".safetensors", ".gguf", ".apr"):
        raise InputError(f"an adapter is saved as a folder, and {folder} names a file")
    if is_traced(adapter):
        raise InputError("saving runs on the host, so not under jit, vmap or grad")
    if not isinstance(base_model, str | None) or not adapter.factors:
        raise InputError("save takes an adapter with factors in it, a path and, as `base_model=`, a string")
    factors = jax.tree.map(lambda factor: on_every_host(factor, np.float32), adapter.factors)
    if broken := [name for name, each in factors.items() if not np.isfinite(each.a).all() & np.isfinite(each.b).all()]:
        raise NumericalError(f"the adapter's factors for {broken[0]} are not finite, so nothing was saved")

    places = {module: place for module, place in _modules(adapter.config).items() if factors.keys() & place.weights}
    joined = {module: _joined(place, factors) for module, place in places.items()}
    tensors = [
        PendingTensor(_PREFIX + module + suffix, "F32", values.shape, values.copy)
        for module, place in places.items()
        for suffix, values in zip(
            _suffixes(place), _swapped_if_table(place, *jax.tree.leaves(joined[module])), strict=True
        )
    ]
    transposed = any(place.stored.coding for place in places.values())
    text = json.dumps(_settings(joined, base_model, transposed), indent=2) + "\n"
    replace_files(
        {
            folder / TENSORS: lambda file: write_safetensors(file, tensors),
            folder / SETTINGS: lambda file: file.write(text.encode()),
        }
    )
    return folder


def _places(config: Config, modules: Collection[str] = ()) -> list[Place]:
    """Where a family has several names for a weight, those of `modules` come first."""
    layout, config = families.get(config.family).safetensors, replace(config, tied_embeddings=False)
    return find_places(layout, config, prefer=lambda place: place.name().removesuffix(".weight") in modules)


def _modules(config: Config, preferred: Collection[str] = ()) -> dict[str, Place]:
    """The modules that may have factors, by their names in transformers."""
    shapes = adaptable(config)
    places = [place for place in _places(config, preferred) if place.weights.keys() <= shapes.keys()]
    if odd := [place for place in places if place.columns or place.stored.coding not in (None, TRANSPOSED)]:
        raise UnsupportedError(
            f"the {config.family} family recodes {odd[0].name()}, which PEFT's factors cannot follow"
        )
    return {place.name().removesuffix(".weight"): place for place in places}


def _suffixes(place: Place) -> tuple[str, str]:
    return _OF_A_TABLE if place.stored.weights[0].endswith("embedding") else _OF_A_MATRIX


def _swapped_if_table(place: Place, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (b.T, a.T) if _suffixes(place) == _OF_A_TABLE else (a, b)


def _rows(place: Place, name: str, b: np.ndarray) -> np.ndarray:
    return place.uncoded.take(name, HostWeight.from_values(b)).data


def _joined(place: Place, factors: Mapping[str, Factors]) -> Factors:
    """One pair for all the weights of a module. Its rank is the sum of theirs, unless they share `a`."""
    present = [factors[name] for name in place.weights if name in factors]
    first = present[0]
    shared = all(np.array_equal(each.a, first.a) for each in present)
    a = first.a if shared else np.concatenate([each.a for each in present])
    parts, start = [], 0
    for name, (outputs, _) in place.weights.items():
        parts.append(b := np.zeros((outputs, len(a)), np.float32))
        if each := factors.get(name):
            b[:, start : start + each.rank] = each.b * (each.scale / first.scale)
            start += 0 if shared else each.rank
    b = place.uncoded.join(list(map(HostWeight.from_values, parts))).data
    return Factors(a, b, first.scale)


def _settings(modules: Mapping[str, Factors], base_model: str | None, transposed: bool) -> dict[str, Any]:
    sizes = {module: (factors.rank, factors.rank * factors.scale) for module, factors in modules.items()}
    rank, alpha = Counter(sizes.values()).most_common(1)[0][0]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {module: own for module, (_, own) in sizes.items() if own != alpha},
        "fan_in_fan_out": transposed,
        "target_modules": list(modules),
    }


def _checked(settings: Fields) -> Fields:
    settings.choice("peft_type", {"LORA": None})
    settings.allow_only("bias", "none")
    settings.allow_only("init_lora_weights", *_INITS_THAT_KEEP_THE_BASE)
    for key, value in settings.values.items():
        if value and key not in (*_HARMLESS.split(), *settings.seen, "lora_alpha", "alpha_pattern", "use_rslora"):
            raise settings.unsupported(key)
    return settings


def _scale(settings: Fields, module: str, rank: int) -> float:
    patterns = settings.section("alpha_pattern")
    try:
        key = next((key for key in patterns.own() if re.match(rf"(.*\.)?({key})$", module)), None)
    except re.error as error:
        raise FileError(f"{settings.origin}: a key of alpha_pattern is no regular expression ({error})") from error
    alpha = settings.number("lora_alpha") if key is None else patterns.number(key)
    return alpha / (rank**0.5 if settings.flag("use_rslora") else rank)


def _host_weight(path: Path, name: str, tensor: Tensor) -> HostWeight:
    if tensor.type not in FLOAT_TYPES or not tensor.shape or not tensor.nbytes:
        raise UnsupportedError(f"{path}: {name!r} is {tensor.type} {tensor.shape}, and not an array of floats")
    return HostWeight.from_bytes(tensor.type, tensor.shape, tensor.raw)


def _values(path: Path, name: str, tensor: Tensor) -> np.ndarray:
    values = _host_weight(path, name, tensor).values().astype(np.float32)
    if not np.isfinite(values).all():
        raise FileError(f"{path}: {name!r} holds values that are not finite")
    return values


def _check_shapes(what: str, place: Place, a: np.ndarray, b: np.ndarray) -> None:
    outputs, inputs = shape = place.uncoded.shape
    if (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
        raise FileError(f"{what} have shapes {a.shape} and {b.shape}, and this model's matrix has {shape}")


def _check_the_rest(path: Path, tensors: Mapping[str, Tensor], model: Model) -> None:
    """PEFT saves a copy of an embedding or head that has factors. One that has been changed must not be dropped."""
    weights = model.weights_with_head
    places = {place.name(): place for place in _places(model.config) if place.layer is None}
    for name, tensor in tensors.items():
        if (place := places.get(name.replace(".base_layer.", "."))) is None:
            raise UnsupportedError(
                f"{path}: {name!r} is not one of a pair of factors for a matrix of this {model.config.family} model"
            )
        ours, theirs = weights[place.stored.weights[0]], _host_weight(path, name, tensor).data
        if theirs.shape != ours.shape or not _alike(ours, theirs):
            raise UnsupportedError(f"{path}: {name!r} is not this model's, so the adapter needs another base")


def _alike(ours: Any, theirs: np.ndarray) -> bool:
    """Row by row, and but for quantisation."""
    if theirs.ndim == 1:
        ours, theirs = ours[None], theirs[None]
    take = jax.jit(take_rows)
    for rows in np.array_split(np.arange(len(theirs), dtype=np.int32), -(-len(theirs) // _ROWS_AT_ONCE)):
        expected = theirs[rows].astype(np.float32)
        errors, sizes = (np.linalg.norm(x, axis=-1) for x in (np.asarray(take(ours, rows)) - expected, expected))
        if not (errors <= _MOST_ROUNDING * np.maximum(sizes, sizes.mean() / 10)).all():
            return False
    return True
