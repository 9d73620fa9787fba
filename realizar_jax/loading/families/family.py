"""What tells one family of checkpoints from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from realizar_jax.loading.families import usual
from realizar_jax.loading.fields import Fields
from realizar_jax.loading.layout import Layout
from realizar_jax.model.config import Config

type Settings = dict[str, Any]
"""Keys and values as config.json has them. The other formats are translated into these."""


class Rule(NamedTuple):
    """Fields of `Config` that are more than one key's value."""

    read: Callable[[Fields, Mapping[str, Any]], dict[str, Any]]
    """Is given the fields read so far, and gives more."""
    write: Callable[[Config], Settings]


@dataclass(frozen=True, kw_only=True, repr=False)
class Family:
    model_type: str
    """Its name in config.json, and in `Config.family`."""
    transformers_class: str
    architecture: str
    """Its name in GGUF."""

    keys: Mapping[str, str]
    """The key of config.json for each field of `Config` that is one key's value."""
    defaults: Mapping[str, Any]
    """What transformers takes for the keys that config.json omits."""
    rules: tuple[Rule, ...] = ()
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Config` that hold for the whole family, and that no file announces."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of keys."""
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Keys that change the maths, with the values that are supported."""

    safetensors: Layout = usual.SAFETENSORS
    buffers: str = r"rotary_emb\.inv_freq$"
    """Matches the stored tensors that transformers recomputes."""
    wrapper: str | None = None
    """The `model_type` of checkpoints that hold this model under `text_config`."""
    other_parts: str = "(?!)"
    """Matches the tensors of parts that the text model does not use, such as a vision tower."""

    gguf: Layout = usual.GGUF
    gguf_marked_by: Literal["experts", "window"] | None = None
    """For families that share an architecture: whether this is the one with "experts" or with a "window"."""
    gguf_assumes: Callable[[Settings], Settings] = lambda settings: {}
    """What llama.cpp takes for the settings that a GGUF does not store."""
    gguf_extras: Callable[[Config], dict[str, Any]] = lambda config: {}
    """Metadata that llama.cpp insists on and that changes nothing here."""

    def __repr__(self) -> str:
        return f"Family({self.model_type!r}, architecture={self.architecture!r})"
