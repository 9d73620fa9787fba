"""Between a `Config` and the keys of config.json, which are read as transformers reads them."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.loading import families
from realizar_jax.loading.families.family import Family, Settings
from realizar_jax.loading.fields import Fields
from realizar_jax.loading.rope_settings import ORIGINAL, flattened, read_rope, write_rope
from realizar_jax.model.config import Config

MAX_LAYERS = 4096
type Overrides = Mapping[str, Any] | None

_TYPES = {field.name: field.type for field in dataclasses.fields(Config)}
# The first name of each is the one that is written.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
_PATTERN_KEYS = ("use_sliding_window", "max_window_layers", "sliding_window_pattern", "full_attention_interval")
# Keys that change the maths, with the values at which they do not. They are checked where a family does not read them.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "quantization": (),
    "compression_config": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "rope_local_base_freq": (),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}


def family_of(settings: Mapping[str, Any], origin: str, overrides: Overrides = None) -> Family:
    named = {name: family for family in families.registered() for name in (family.wrapper, family.model_type) if name}
    return Fields({**settings, **checked_overrides(overrides)}, origin).choice("model_type", named)


def checked_overrides(overrides: Overrides) -> Mapping[str, Any]:
    if overrides is not None and not (isinstance(overrides, Mapping) and all(isinstance(k, str) for k in overrides)):
        raise InputError("overrides must map keys of config.json to their values")
    if "text_config" in (overrides or {}):
        raise InputError("overrides are keys of the text model itself: take them out of 'text_config'")
    return jax.tree.map(lambda x: x.tolist() if isinstance(x, np.generic | np.ndarray) else x, dict(overrides or {}))


def read_config(settings: Mapping[str, Any], origin: str, overrides: Overrides = None) -> Config:
    family, overrides = family_of(settings, origin, overrides), checked_overrides(overrides)
    origin += " with its overrides" if overrides else ""
    changes = flattened(Fields(_respelt(family, overrides), origin))
    given = flattened(Fields({**family.defaults, **_respelt(family, settings)}, origin))
    if _changes_the_pattern(changes, given.get("layer_types")):
        given.pop("layer_types", None)
    fields = Fields(given | changes, origin)

    values = _read_values(fields, family)
    for key, supported in family.only.items():
        fields.allow_only(key, *supported)
    _refuse_idle(changes, given, fields, family)
    for key in sorted(_NEUTRAL.keys() - fields.seen):
        fields.allow_only(key, *_NEUTRAL[key])
    try:
        config = Config(**values)
    except InputError as error:
        raise FileError(f"{origin}: {error}") from error
    _refuse_unread_windows(fields, config)
    if config.window is None and (changes.get("sliding_window") or changes.get("use_sliding_window")):
        raise InputError("the overrides give no layer a window: set max_window_layers or layer_types too")
    return config


def settings_of(config: Config) -> Settings:
    """What config.json says of such a model. Refuses a config that its family cannot express."""
    family = families.get(config.family)
    settings: Settings = {"model_type": family.model_type}
    for name, key in family.keys.items():
        value = getattr(config, name)
        if name == "activation":
            value = next(spelt for spelt, ours in _ACTIVATIONS.items() if ours == value)
        elif name == "query_scalar":
            value = value or config.head_size
        if value != 0 or isinstance(value, bool):
            settings[key] = value
    for rule in family.rules:
        settings |= rule.write(config)
    if config.rope_base is not None:
        settings |= write_rope(config, family)
    settings["eos_token_id"] = list(config.eos_tokens)

    read_back = read_config(settings, f"a {config.family} config")
    for name in _TYPES:
        if getattr(read_back, name) != getattr(config, name):
            raise UnsupportedError(f"a {config.family} file cannot say that {name} is {getattr(config, name)!r}")
    return settings


def unread_settings(settings: Settings, family: Family) -> Settings:
    """The keys that say nothing of the maths, and so can stay beside those of another config."""
    read = {*family.keys.values(), *family.defaults, *family.aliases, *family.only, *_NEUTRAL, *_PATTERN_KEYS}
    read |= {"rope_parameters", "rope_scaling", ORIGINAL, "layer_types", "sliding_window", "decoder_sparse_step"}
    return {key: value for key, value in settings.items() if key not in read}


def _respelt(family: Family, settings: Mapping[str, Any]) -> Settings:
    return {family.aliases.get(key, key): value for key, value in settings.items()}


def _read_values(fields: Fields, family: Family) -> dict[str, Any]:
    values = {name: _read_field(fields, name, key) for name, key in family.keys.items()}
    if values["layers"] > MAX_LAYERS:
        raise FileError(f"{fields.origin}: {values['layers']:,} layers are over the limit of {MAX_LAYERS:,}")
    values["kv_heads"] = values.get("kv_heads") or values["heads"]
    values["head_size"] = values.get("head_size") or values["width"] // values["heads"]
    for rule in family.rules:
        values |= rule.read(fields, values)
    if "rope_base" not in family.fixed:
        values |= read_rope(fields, family, values["head_size"], values["context_length"])

    if values.get("experts") and not values.get("dense_layers"):
        values["ffn_width"] = 0
    elif not values.get("ffn_width"):
        raise fields.malformed(family.keys["ffn_width"], "a size")
    if values.get("query_scalar") == values["head_size"]:
        values["query_scalar"] = None
    ends = tuple(token for token in dict.fromkeys(fields.integers("eos_token_id")) if 0 <= token < values["vocab_size"])
    return {**values, **family.fixed, "family": family.model_type, "eos_tokens": ends}


def _read_field(fields: Fields, name: str, key: str) -> Any:
    kind = _TYPES[name]
    if name == "activation":
        return fields.choice(key, _ACTIVATIONS)
    if kind is bool:
        return fields.flag(key)
    if fields.get(key) is None and (name in ("kv_heads", "head_size", "ffn_width") or kind not in (int, float)):
        return None
    # transformers insists that a query scalar stay an integer.
    return fields.size(key) if kind in (int, int | None) or name == "query_scalar" else fields.number(key)


def _changes_the_pattern(changes: Settings, listed: Any) -> bool:
    """Whether overrides outdate the kinds of layer that the file lists."""
    if "sliding_window" in changes:
        had_window = isinstance(listed, list) and "sliding_attention" in listed
        if had_window != bool(changes["sliding_window"]):
            return True
    return not changes.keys().isdisjoint(_PATTERN_KEYS)


def _refuse_idle(changes: Settings, given: Settings, fields: Fields, family: Family) -> None:
    """An override that nothing read would leave the user believing in another model than the one that runs."""
    for key, value in changes.items():
        removes_one = value is None and (key in given or key in _NEUTRAL)
        if key != "model_type" and key not in fields.seen and not removes_one:
            known = sorted(name for name in fields.seen if "." not in name)
            near = [family.keys[key]] if key in family.keys else difflib.get_close_matches(key, known, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"it reads {', '.join(known)}"
            raise InputError(f"the override {key!r} has no effect on this {family.model_type} model; {hint}")


def _refuse_unread_windows(fields: Fields, config: Config) -> None:
    if "layer_types" not in fields.seen:
        fields.allow_only("layer_types", list(map(config.kind, range(config.layers))))
    unread = fields.seen.isdisjoint(("sliding_window", "use_sliding_window")) and fields.flag(
        "use_sliding_window", True
    )
    if unread and 0 < fields.size("sliding_window", 0, least=0) < config.context_length:
        raise fields.unsupported("sliding_window")
