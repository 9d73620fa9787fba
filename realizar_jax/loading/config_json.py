"""A `Config` from config.json and generation_config.json, read as transformers reads them."""

import math
from pathlib import Path
from typing import Any

from realizar_jax.errors import FileError
from realizar_jax.formats.json_file import read_json
from realizar_jax.loading.checkpoint import checked_config
from realizar_jax.loading.families import FAMILIES
from realizar_jax.loading.families.family import Family
from realizar_jax.loading.fields import Fields
from realizar_jax.model.config import Config
from realizar_jax.model.rope import LongRope

CONFIG_FILES = ("config.json", "generation_config.json")
MAX_HEAD_SIZE = 1 << 16

# Keys that change the maths, with the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "quantization": (),
    "compression_config": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}


def read_config(folder: Path) -> tuple[Family, Config]:
    path, generation_path = (folder / name for name in CONFIG_FILES)
    given = Fields(read_json(path), str(path))
    family: Family = given.choice("model_type", {family.model_type: family for family in FAMILIES})
    fields, keys = Fields({**family.defaults, **given.values}, str(path)), family.keys
    for key, neutral in _NEUTRAL.items():
        fields.allow_only(key, *neutral)

    names = ("vocab_size", "width", "layers", "heads", "ffn_width", "context_length")
    sizes = {name: fields.size(keys[name]) for name in names}
    head_size = fields.size(keys["head_size"], sizes["width"] // sizes["heads"])
    if head_size > MAX_HEAD_SIZE:  # the RoPE divisors are built before any tensor can contradict it
        raise FileError(f"{path}: a head size of {head_size:,} is over the limit of {MAX_HEAD_SIZE:,}")
    _refuse_windows(fields, sizes["layers"], sizes["context_length"])
    rope_base, rope_divisors = _rope(fields, head_size, sizes["context_length"])

    generation = Fields(read_json(generation_path) if generation_path.exists() else {}, str(generation_path))
    # The family's default is a last resort: in another vocabulary it is an ordinary token.
    end_tokens = _end_tokens(given) + _end_tokens(generation) or _end_tokens(fields)

    return family, checked_config(
        str(path),
        family,
        end_tokens,
        **sizes,
        **{name: fields.flag(key) for name, key in family.flags.items()},
        kv_heads=fields.size(keys["kv_heads"], sizes["heads"]),
        head_size=head_size,
        norm_epsilon=fields.number(keys["norm_epsilon"]),
        rope_base=rope_base,
        rope_scaling=rope_divisors and LongRope(rope_divisors, rope_divisors, 1, 1.0),
    )


def _end_tokens(fields: Fields) -> list[int]:
    value = fields.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise fields.malformed("eos_token_id", "a token id or a list of them")
    return tokens


def _refuse_windows(fields: Fields, layers: int, context_length: int) -> None:
    """Most Qwen configs name a window that no layer uses."""
    if (kinds := fields.get("layer_types")) is not None:
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            raise fields.unsupported("layer_types", "full_attention")
    elif (
        fields.flag("use_sliding_window", True)
        and fields.size("max_window_layers", 0, least=0) < layers
        and fields.size("sliding_window", context_length) < context_length
    ):
        raise fields.unsupported("sliding_window")


def _rope(fields: Fields, head_size: int, context_length: int) -> tuple[float, tuple[float, ...] | None]:
    """The base and the divisors. Before transformers 5, the base sat at the top level beside `rope_scaling`."""
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    parameters = fields.get(key, {})
    if not isinstance(parameters, dict):
        raise fields.malformed(key, "an object")
    rope = Fields({f"{key}.{name}": value for name, value in parameters.items()}, fields.origin, prefix=f"{key}.")

    old_kind = rope.get("type")
    rope.allow_only("rope_type" if rope.get("rope_type") else "type", "default", "llama3")
    rope.allow_only("partial_rotary_factor", 1)
    base = (rope if rope.get("rope_theta") is not None else fields).number("rope_theta")
    divisors = None
    if (rope.get("rope_type") or old_kind) == "llama3":
        length_key = "original_max_position_embeddings"
        original_length = fields.size(length_key, rope.size(length_key, context_length))
        divisors = _llama3_divisors(rope, base, head_size, original_length)
    rope.refuse_unseen()
    return base, divisors


def _llama3_divisors(rope: Fields, base: float, head_size: int, original_length: int) -> tuple[float, ...]:
    """Frequencies that turn often within the original context stay, slow ones shrink by `factor`, the rest blend."""
    factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
    if high < low:
        raise rope.malformed("high_freq_factor", "at least low_freq_factor")

    def divisor(pair: int) -> float:
        turns = original_length * base ** (-2 * pair / head_size) / math.tau
        if turns >= high:
            return 1.0
        if turns <= low:
            return factor
        kept = (turns - low) / (high - low)
        return 1 / (kept + (1 - kept) / factor)

    return tuple(map(divisor, range(head_size // 2)))
