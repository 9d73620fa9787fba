"""Rotary positions in config.json, which transformers has spelt in two ways."""

import math
from typing import Any

from realizar_jax.loading.families.family import Family, Settings
from realizar_jax.loading.fields import Fields
from realizar_jax.model.config import Config
from realizar_jax.model.rope import Linear, Llama3, LongRope, RopeScaling, Yarn

ORIGINAL = "original_max_position_embeddings"
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "su")
# For text, the three axes of multimodal RoPE all have the same position. transformers ignores the other keys.
_NO_EFFECT = ("mrope_section", "mrope_interleaved", "finetuned", "attn_factor", "extrapolation_factor")


def flattened(fields: Fields) -> Settings:
    """The older spelling: the base and the share that turns at the top level, and the rest in `rope_scaling`."""
    settings = dict(fields.values)
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    nested = fields.section("rope_parameters").own() if key == "rope_parameters" or _is_by_kind(settings) else {}
    if "sliding_attention" in nested or "full_attention" in nested:
        sliding = fields.section("rope_parameters").section("sliding_attention")
        sliding.allow_only("rope_type", "default")
        if base := sliding.get("rope_theta"):
            settings["rope_local_base_freq"] = base
        sliding.refuse_unseen()
        nested = fields.section("rope_parameters").section("full_attention").own()
    scaling = nested | fields.section("rope_scaling").own()
    for lifted in ("rope_theta", "partial_rotary_factor"):
        if (value := scaling.pop(lifted, None)) is not None:
            settings[lifted] = value
    if (original := scaling.pop(ORIGINAL, None)) is not None and settings.get(ORIGINAL) is None:
        settings[ORIGINAL] = original
    settings.pop("rope_parameters", None)
    return settings | ({"rope_scaling": scaling} if scaling else {})


def _is_by_kind(settings: Settings) -> bool:
    parameters = settings.get("rope_parameters")
    return isinstance(parameters, dict) and not parameters.keys().isdisjoint(("sliding_attention", "full_attention"))


def read_rope(fields: Fields, family: Family, head_size: int, context_length: int) -> dict[str, Any]:
    share = fields.number("partial_rotary_factor", 1) if "partial_rotary_factor" in family.defaults else 1
    size, base = int(head_size * share), fields.number("rope_theta")
    if base <= 1:
        raise fields.malformed("rope_theta", "above 1")
    rope = fields.section("rope_scaling")
    scaling = _scaling(rope, fields.size(ORIGINAL, context_length, least=2), context_length)
    for key in _NO_EFFECT:
        rope.get(key)
    rope.refuse_unseen()
    return {"rope_base": base, "rope_size": None if size == head_size else size, "rope_scaling": scaling}


def _scaling(rope: Fields, original: int, context_length: int) -> RopeScaling | None:
    old_kind = rope.get("type")
    rope.allow_only("rope_type" if rope.get("rope_type") else "type", *_KINDS)
    kind = rope.get("rope_type") or old_kind or "default"
    if kind == "default":
        return None
    if kind == "linear":
        return Linear(rope.number("factor"))
    if kind == "llama3":
        factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
        if high < low:
            raise rope.malformed("high_freq_factor", "at least low_freq_factor")
        return Llama3(factor, original, low, high)
    factor = rope.number("factor", context_length / original)
    if kind == "yarn" and rope.get("long_factor") is None:  # Early Phi-3 configs called LongRoPE "yarn".
        return _yarn(rope, factor, original)
    magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
    return LongRope(rope.numbers("short_factor"), rope.numbers("long_factor"), original, magnitude)


def _yarn(rope: Fields, factor: float, original: int) -> Yarn:
    def growth(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = [rope.number(key) for key in ("mscale", "mscale_all_dim") if rope.get(key)]
    magnitude = rope.number("attention_factor", growth(weights[0]) / growth(weights[1]) if weights[1:] else growth())
    slow, fast = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
    return Yarn(factor, original, magnitude, slow, fast, rope.flag("truncate", True))


def write_rope(config: Config, family: Family) -> Settings:
    scaling = config.rope_scaling
    settings: Settings = {
        "rope_theta": config.rope_base,
        "rope_scaling": scaling and _scaling_settings(config, scaling),
    }
    if "partial_rotary_factor" in family.defaults:
        settings["partial_rotary_factor"] = share_of(2 * config.rope_pairs, config.head_size)
    return settings | ({} if scaling is None or isinstance(scaling, Linear) else {ORIGINAL: scaling.original_length})


def share_of(size: int, head_size: int) -> float:
    """Readers round the product down, so the share must not fall short."""
    share = size / head_size
    return share if int(head_size * share) == size else math.nextafter(share, 2)


def _scaling_settings(config: Config, scaling: RopeScaling) -> Settings:
    match scaling:
        case Linear(factor):
            return {"rope_type": "linear", "factor": factor}
        case Llama3(factor, _, slow, fast):
            settings: Settings = {"rope_type": "llama3", "low_freq_factor": slow, "high_freq_factor": fast}
        case Yarn(factor, _, magnitude, slow, fast, whole):
            settings = {"rope_type": "yarn", "attention_factor": magnitude, "beta_slow": slow, "beta_fast": fast}
            settings["truncate"] = whole
        case LongRope(short, long, original, magnitude):
            settings = {"rope_type": "longrope", "short_factor": list(short), "long_factor": list(long)}
            settings["attention_factor"], factor = magnitude, config.context_length / original
    return settings | {"factor": factor, ORIGINAL: scaling.original_length}
