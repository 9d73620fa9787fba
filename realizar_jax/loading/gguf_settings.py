"""Between a GGUF's metadata and the keys of config.json. What a file omits is taken as llama.cpp takes it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from realizar_jax.errors import FileError
from realizar_jax.loading import families
from realizar_jax.loading.families.family import Family, Settings
from realizar_jax.loading.fields import Fields
from realizar_jax.loading.layout import Layout
from realizar_jax.loading.rope_settings import ORIGINAL, share_of
from realizar_jax.loading.settings import Overrides, family_of
from realizar_jax.model.config import Config
from realizar_jax.model.rope import Linear, Llama3, LongRope, Yarn

type Divisors = Mapping[str, np.ndarray]
"""The tensors that scale RoPE, by name."""
DIVISOR_TENSORS = FREQUENCIES, SHORT, LONG = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)

# By the field of `Config`.
_SIZES = {
    "vocab_size": "vocab_size",
    "width": "embedding_length",
    "layers": "block_count",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "ffn_width": "feed_forward_length",
    "context_length": "context_length",
    "experts": "expert_count",
    "active_experts": "expert_used_count",
    "expert_width": "expert_feed_forward_length",
    "shared_expert_width": "expert_shared_feed_forward_length",
    "delta_key_heads": "ssm.group_count",
    "delta_value_heads": "ssm.time_step_rank",
    "delta_key_size": "ssm.state_size",
    "delta_taps": "ssm.conv_kernel",
}
_NUMBERS = {
    "score_cap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
    "sliding_rope_base": "rope.freq_base_swa",
}
_WINDOW = "attention.sliding_window"
# One flag for each layer, true on those of this kind.
_KIND_FLAGS = {
    "sliding_attention": "attention.sliding_window_pattern",
    "linear_attention": "attention.recurrent_layers",
}
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
# GGUF has no keys for these switches. Each is on if the weight beside it is stored.
_SHOWN_BY = {"qkv_bias": "attention.k_bias", "attention_out_bias": "attention.k_bias", "mlp_bias": "mlp.down_bias"}
# Keys that change the maths, with the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    **{key: (0,) for name, key in _SIZES.items() if "expert" in name},
    "tensor_data_layout": ("Meta AI original pth",),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "attention.causal": (True,),
    "hidden_activation": ("silu", "swish"),
    "pooling_type": (0,),
}
# The converter writes yarn_attn_factor from a key that transformers obeys, and also from one that it ignores.
_INFORMATIVE = (
    "rope.scaling.yarn_attn_factor",
    "feed_forward_length",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "vocab_size_unpadded",
)


def gguf_family(metadata: Mapping[str, Any], origin: str, overrides: Overrides) -> Family:
    general = Fields(metadata, origin, prefix="general.")
    general.allow_only("type", "model")
    architecture = general.choice(
        "architecture", {each.architecture: each.architecture for each in families.registered()}
    )
    if overrides and "model_type" in overrides:
        return family_of({}, origin, overrides)
    fields = Fields(metadata, origin, prefix=f"{architecture}.")
    marks = {
        "experts": fields.get("expert_count"),
        "window": (overrides or {}).get("sliding_window") or fields.get(_WINDOW),
    }
    candidates = [family for family in families.registered() if family.architecture == architecture]
    marked = [family for mark in marks for family in candidates if marks[mark] and family.gguf_marked_by == mark]
    return (marked or candidates)[0]


def read_settings(
    fields: Fields, family: Family, vocab_size: int, names: Collection[str], divisors: Divisors
) -> Settings:
    """`names` are those of the file's tensors."""
    values = _read_sizes(fields, family, vocab_size)
    epsilon = fields.number(_epsilon_key(family))
    values |= {"norm_epsilon": _as_written(epsilon)} | read_switches(family.gguf, names)
    values |= {
        name: _as_written(fields.number(key))
        for name, key in _NUMBERS.items()
        if name in family.keys and fields.get(key)
    }
    settings = {key: values[name] for name, key in family.keys.items() if name in values}
    settings = {"model_type": family.model_type, "sliding_window": None, **family.gguf_assumes(settings), **settings}
    settings |= _read_layer_kinds(fields, values["layers"])
    if "rope_base" not in family.fixed:
        settings |= _read_rope(fields, family, values["head_size"], divisors)

    for name in ("kv_heads", "head_size"):
        if name not in family.keys:
            fields.allow_only(
                _SIZES[name], values["heads"] if name == "kv_heads" else values["width"] // values["heads"]
            )
    fields.allow_only("attention.value_length", values["head_size"])
    for key in _INFORMATIVE:
        fields.get(key)
    for key, neutral in _NEUTRAL.items():
        if fields.prefix + key not in fields.seen:
            fields.allow_only(key, *neutral)
    fields.refuse_unseen()
    return settings


def read_switches(layout: Layout, names: Collection[str]) -> dict[str, bool]:
    def is_stored(weight: str) -> bool:
        return any(stored.name.format(layer=0, expert=0) in names for stored in layout if weight in stored.weights)

    return {"tied_embeddings": not is_stored("head")} | {flag: is_stored(weight) for flag, weight in _SHOWN_BY.items()}


def _read_sizes(fields: Fields, family: Family, vocab_size: int) -> dict[str, Any]:
    width, heads = fields.size(_SIZES["width"]), fields.size(_SIZES["heads"])
    fallbacks = {"vocab_size": vocab_size, "kv_heads": heads, "head_size": width // heads}
    fallbacks["expert_width"] = fields.get(_SIZES["ffn_width"])
    wanted = {*family.keys, "kv_heads", "head_size"} - ({"ffn_width"} if "experts" in family.keys else set())
    values = {name: fields.size(key, fallbacks.get(name)) for name, key in _SIZES.items() if name in wanted}
    values["layers"] -= fields.size("nextn_predict_layers", 0, least=0)
    if "delta_value_size" in family.keys:
        values["delta_value_size"] = fields.size("ssm.inner_size") // values["delta_value_heads"]
    return values


def _read_layer_kinds(fields: Fields, layers: int) -> Settings:
    settings: Settings = {}
    if fields.get(_WINDOW) is not None:
        settings["sliding_window"] = fields.size(_WINDOW, least=0) or None
    if fields.get("full_attention_interval") is not None:
        settings["full_attention_interval"] = fields.size("full_attention_interval")
    for kind, key in _KIND_FLAGS.items():
        if isinstance(flags := fields.get(key), list):
            settings["layer_types"] = [kind if flag else "full_attention" for flag in flags[:layers]]
        elif flags is not None and kind == "sliding_attention":
            settings["sliding_window_pattern"] = fields.size(key)
        elif flags is not None:
            raise fields.malformed(key, "a flag for each layer")
    return settings


def _read_rope(fields: Fields, family: Family, head_size: int, divisors: Divisors) -> Settings:
    settings: Settings = {"rope_theta": _as_written(fields.number("rope.freq_base", 10_000.0))}
    if "partial_rotary_factor" in family.defaults:
        settings["partial_rotary_factor"] = share_of(fields.size("rope.dimension_count", head_size), head_size)
    else:
        fields.allow_only("rope.dimension_count", head_size)
    settings[ORIGINAL] = fields.size("rope.scaling.original_context_length", 0, least=0) or None

    def number(key: str, default: float | None = None) -> float:
        return _as_written(fields.number(f"rope.{key}", default))

    fields.allow_only("rope.scaling.type", "none", "linear", "yarn", "longrope")
    kind = fields.get("rope.scaling.type", "linear")
    factors = [number(key) for key in ("scaling.factor", "scale_linear") if fields.get(f"rope.{key}")]
    factor = factors[0] if factors and kind != "none" else 1
    if divisors or kind == "longrope":
        if factor != 1:
            raise fields.unsupported("rope.scaling.factor", 1)
        scaling = divisor_scaling(fields.origin, divisors) | {"attention_factor": number("scaling.attn_factor", 1)}
        return settings | {"rope_scaling": scaling}
    if kind == "yarn":
        scaling = {name: number(f"scaling.{key}") for name, key in _YARN.items() if fields.get(f"rope.scaling.{key}")}
        scaling |= {"factor": factor, "truncate": fields.flag("rope.scaling.yarn_truncate", True)}
        return settings | {"rope_scaling": {"rope_type": "yarn", **scaling}}
    return settings | {"rope_scaling": None if factor == 1 else {"rope_type": "linear", "factor": factor}}


def divisor_scaling(origin: str, divisors: Divisors) -> Settings:
    """Llama 3's scaling arrives as bare divisors, which is LongRoPE with one set."""
    if sorted(divisors) not in ([FREQUENCIES], [LONG, SHORT]):
        raise FileError(f"{origin} must hold either {FREQUENCIES}, or both {SHORT} and {LONG}")
    short, long = (divisors[name if name in divisors else FREQUENCIES] for name in (SHORT, LONG))
    factors = {"short_factor": list(map(_as_written, short)), "long_factor": list(map(_as_written, long))}
    return {"rope_type": "longrope", **factors, **({"attention_factor": 1.0} if FREQUENCIES in divisors else {})}


def write_settings(config: Config) -> tuple[dict[str, Any], Divisors]:
    """The metadata and the RoPE tensors that llama.cpp reads, which may say less than the config does."""
    family = families.get(config.family)
    keys = {key: getattr(config, name) for name, key in (_SIZES | _NUMBERS).items() if getattr(config, name)}
    keys[_SIZES["ffn_width"]] = config.ffn_width or config.expert_width
    keys |= {"attention.value_length": config.head_size, _epsilon_key(family): config.norm_epsilon}
    if config.delta_value_heads:
        keys["ssm.inner_size"] = config.delta_value_heads * config.delta_value_size
        kinds = [config.kind(layer) == "linear_attention" for layer in range(config.layers)]
        keys[_KIND_FLAGS["linear_attention"]] = np.array(kinds)
    if config.window:
        keys[_WINDOW] = config.window
        if config.post_norms:  # llama.cpp has patterns of windows for Gemma alone.
            kinds = [config.kind(layer) == "sliding_attention" for layer in range(config.layers)]
            keys[_KIND_FLAGS["sliding_attention"]] = np.array(kinds)
    rope, divisors = _write_rope(config, family) if config.rope_base else ({}, {})
    keys |= {f"rope.{key}": value for key, value in rope.items()} | family.gguf_extras(config)
    prefixed = {f"{family.architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": family.architecture, **prefixed}, divisors


def _write_rope(config: Config, family: Family) -> tuple[dict[str, Any], Divisors]:
    base, scaling = float(config.rope_base or 0), config.rope_scaling
    keys: dict[str, Any] = {"freq_base": base, "dimension_count": 2 * config.rope_pairs}
    if isinstance(scaling, Linear | Yarn):
        keys |= {"scaling.type": type(scaling).__name__.lower(), "scaling.factor": float(scaling.factor)}
    if isinstance(scaling, Yarn):
        keys["scaling.original_context_length"] = scaling.original_length
    # llama.cpp refuses these tensors in the architectures that do not use them.
    if isinstance(scaling, Llama3 | LongRope) and family.architecture in ("llama", "phi3"):
        short = scaling.divisors(base, config.rope_pairs)
        long = np.array(scaling.long) if isinstance(scaling, LongRope) else short
        if family.architecture == "llama" and np.array_equal(short, long) and scaling.magnitude == 1:
            return keys, {FREQUENCIES: short.astype(np.float32)}
        keys |= {"scaling.type": "longrope", "scaling.attn_factor": float(scaling.magnitude)}
        keys["scaling.original_context_length"] = scaling.original_length
        return keys, {SHORT: short.astype(np.float32), LONG: long.astype(np.float32)}
    return keys, {}


def _epsilon_key(family: Family) -> str:
    return "attention.layer_norm_epsilon" if family.fixed.get("layer_norm") else "attention.layer_norm_rms_epsilon"


def _as_written(number: float) -> float:
    """The shortest decimal with the same float32, so that 1e-5 equals the 1e-5 of config.json."""
    return float(str(np.float32(number)))
