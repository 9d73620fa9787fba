"""The names of the activations that can be read and edited. They are the same for every family."""

import difflib
import fnmatch
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from realizar_jax.errors import InputError
from realizar_jax.model.config import Config

type Patterns = str | Iterable[str]


class Site(NamedTuple):
    layer: int | None
    part: str
    """Its name within the layer."""
    shape: tuple[int | None, ...]
    """After batch and tokens. None counts the keys."""

    @property
    def has_heads(self) -> bool:
        return self.part.startswith("attention.") and len(self.shape) == 2

    @property
    def dtype(self) -> str:
        return "int32" if self.part == "mlp.choice" else "float32"


class _HasConfig(Protocol):
    @property
    def config(self) -> Config: ...


def sites(model: _HasConfig, pattern: Patterns = "*") -> list[str]:
    """The names that match a glob, or any of several, in the order that the model computes them."""
    if not isinstance(config := getattr(model, "config", None), Config):
        raise InputError(f"a Model is needed, as `load` gives, not {type(model).__name__}")
    return list(matching(config, as_patterns(pattern)))


def as_patterns(given: Patterns) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if wrong := [each for each in patterns if not isinstance(each, str)]:
        raise InputError(f"a site is named by a string such as 'layers.*.output', not by {type(wrong[0]).__name__}")
    return patterns


@functools.lru_cache(maxsize=256)
def matching(config: Config, patterns: tuple[str, ...]) -> Mapping[str, Site]:
    known, found = all_sites(config), set[str]()
    for pattern in patterns:
        if not (names := [pattern] if pattern in known else [n for n in known if fnmatch.fnmatchcase(n, pattern)]):
            raise InputError(f"{pattern!r} matches no site of this model, {_hint(config, pattern)}")
        found.update(names)
    return {name: site for name, site in known.items() if name in found}


@functools.lru_cache(maxsize=16)
def all_sites(config: Config) -> Mapping[str, Site]:
    stream = (config.width,)
    found = {"embedding": Site(None, "embedding", stream)}
    for layer in range(config.layers):
        parts = {"input": stream, **_first_half(config, layer), "middle": stream, **_second_half(config, layer)}
        for part, shape in (parts | {"output": stream}).items():
            found[f"layers.{layer}.{part}"] = Site(layer, part, shape)
    return found | {
        "final_norm": Site(None, "final_norm", stream),
        "logits": Site(None, "logits", (config.vocab_size,)),
    }


def _first_half(config: Config, layer: int) -> dict[str, tuple[int | None, ...]]:
    inner: dict[str, tuple[int | None, ...]]
    if config.kind(layer) == "linear_attention":
        inner = {"qkv": (config.delta_channels,), "heads": (config.delta_value_heads, config.delta_value_size)}
    else:
        q, k = (config.heads, config.head_size), (config.kv_heads, config.head_size)
        inner = {"q": q, "k": k, "v": k}
        inner |= {"q_norm": q, "k_norm": k} if config.qk_norm else {}
        inner |= {} if config.rope_base is None else {"q_rope": q, "k_rope": k}
        inner |= {"weights": (config.heads, None), "heads": q}
    parts = {"norm": (config.width,), **inner, "out": (config.width,)}
    return {f"attention.{name}": shape for name, shape in parts.items()}


def _second_half(config: Config, layer: int) -> dict[str, tuple[int | None, ...]]:
    parts: dict[str, tuple[int | None, ...]] = {} if config.parallel else {"norm": (config.width,)}
    if config.has_experts(layer):
        active = config.active_experts
        parts |= {"router": (config.experts,), "choice": (active,), "shares": (active,)}
        parts |= {"hidden": (active, config.expert_width)}
        parts |= {"shared_hidden": (config.shared_expert_width,)} if config.shared_expert_width else {}
    else:
        parts |= dict.fromkeys(("gate", "up", "hidden") if config.gated_mlp else ("up", "hidden"), (config.ffn_width,))
    return {f"mlp.{name}": shape for name, shape in (parts | {"out": (config.width,)}).items()}


def _hint(config: Config, pattern: str) -> str:
    known = all_sites(config)
    names = [*known, *{f"layers.*.{site.part}" for site in known.values() if site.layer is not None}]
    near = difflib.get_close_matches(pattern, names, 3, cutoff=0.5)
    advice = f"did you mean {' or '.join(map(repr, near))}?" if near else "`sites(model)` lists them"
    return f"whose layers are 0 to {config.layers - 1}; {advice}"
