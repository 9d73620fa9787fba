"""A config together with the tensors that it calls for, whatever the file format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from realizar_jax.errors import FileError, InputError
from realizar_jax.formats.tensor import Tensor
from realizar_jax.loading.families.family import Family, split_layer
from realizar_jax.model.config import Config


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    files: tuple[Path, ...]
    tensors: Mapping[str, Tensor]
    """All that the files hold, by their names there."""
    names: Mapping[str, str]
    """The tensor that holds each weight."""
    interleaved: tuple[str, ...] = ()

    def raw(self, weight: str) -> np.ndarray:
        """A weight's bytes, with its rows in Hugging Face's order."""
        tensor = self.tensors[self.names[weight]]
        if split_layer(weight)[0] not in self.interleaved:
            return tensor.raw
        # Within each head, row 2i + s goes back to row s * half + i. Whole rows move, so blocks stay packed.
        size = self.config.head_size
        return tensor.raw.reshape(tensor.shape[0] // size, size // 2, 2, -1).swapaxes(1, 2).reshape(-1)


def checked_config(origin: str, family: Family, end_tokens: Iterable[int], **values: Any) -> Config:
    """A `Config` from a file's values, whose faults are the file's and not the caller's."""
    possible = tuple(token for token in dict.fromkeys(end_tokens) if 0 <= token < values["vocab_size"])
    try:
        return Config(**{**values, **family.fixed}, family=family.model_type, eos_tokens=possible)
    except InputError as error:
        raise FileError(f"{origin}: {error}") from error


def match_tensors(
    origin: Path, config: Config, tensors: Mapping[str, Tensor], stored_name: Callable[[str], str]
) -> dict[str, str]:
    """The tensor for each of the config's weights. Refuses any that is missing, misshapen or unused."""
    if config.layers > len(tensors):
        raise FileError(f"{origin} has {len(tensors)} tensors, too few for the {config.layers:,} layers of its config")
    shapes = config.weight_shapes()
    names = {weight: stored_name(weight) for weight in shapes}
    if missing := [name for name in names.values() if name not in tensors]:
        raise FileError(f"{origin} lacks tensors that its config calls for: {_some(missing)}")
    for weight, name in names.items():
        if tensors[name].shape != shapes[weight]:
            raise FileError(f"{origin}: {name!r} has shape {tensors[name].shape}, but its config says {shapes[weight]}")
    if unused := sorted(tensors.keys() - names.values()):
        raise FileError(f"{origin} has tensors that its {config.family} config leaves unused: {_some(unused)}")
    return names


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
