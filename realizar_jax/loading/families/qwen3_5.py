"""Qwen3.5, dense and with experts: hybrids whose GGUF files hold the value heads in another order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from realizar_jax.loading.families.arrangements import fused
from realizar_jax.loading.families.hybrid import EXPERT_KEYS, HYBRID
from realizar_jax.loading.families.usual import BLOCK
from realizar_jax.model.config import Config
from realizar_jax.weights.host import Columns


def _heads(config: Config) -> np.ndarray:
    """The first value head of every key head, then the second of every key head, and so on."""
    return np.arange(config.delta_value_heads).reshape(config.delta_key_heads, -1).T.ravel()


def _rows(config: Config, heights: Sequence[int]) -> np.ndarray:
    """The value heads take a row each, or the last rows, after any queries and keys."""
    values = min(heights[0], config.delta_value_heads * config.delta_value_size)
    before, heads = np.split(np.arange(heights[0]), [heights[0] - values])
    return np.concatenate([before, heads.reshape(config.delta_value_heads, -1)[_heads(config)].ravel()])


def _columns(config: Config) -> Columns | None:
    order = _heads(config).tolist()
    return None if order == sorted(order) else Columns(config.delta_value_size, tuple(order))


def _rope_sections(config: Config) -> dict[str, np.ndarray]:
    """Text has the same position on all three axes, which take the frequencies in turn."""
    return {"rope.dimension_sections": np.bincount(np.arange(config.rope_pairs) % 3, minlength=4).astype(np.int32)}


_USUAL = {stored.weights[0].removeprefix("delta."): stored for stored in HYBRID.gguf if "delta." in stored.weights[0]}
_MOVED = {
    name: replace(_USUAL[name], rows=_rows) for name in ("qkv", "gate", "alpha", "beta", "conv", "decay", "dt_bias")
}

QWEN3_5 = replace(
    HYBRID,
    model_type="qwen3_5_text",
    transformers_class="Qwen3_5ForCausalLM",
    architecture="qwen35",
    defaults={**HYBRID.defaults, "num_key_value_heads": 4},
    wrapper="qwen3_5",
    gguf=(
        *_MOVED.values(),
        fused(BLOCK + "attn_qkv_gate.weight", _MOVED["qkv"], _MOVED["gate"]),
        fused(BLOCK + "ssm_beta_alpha.weight", _MOVED["beta"], _MOVED["alpha"]),
        replace(_USUAL["out"], columns=_columns),
        *HYBRID.gguf,
    ),
    gguf_extras=_rope_sections,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    transformers_class="Qwen3_5MoeForCausalLM",
    architecture="qwen35moe",
    keys={name: key for name, key in HYBRID.keys.items() if name != "ffn_width"} | EXPERT_KEYS,
    defaults={**HYBRID.defaults, "num_experts": 256, "num_experts_per_tok": 8},
    fixed={**HYBRID.fixed, "normalized_routing": True},
    wrapper="qwen3_5_moe",
)
