"""Qwen3-Next: a hybrid with experts, whose DeltaNet projections are fused and grouped by key head."""

from dataclasses import replace

from realizar_jax.loading.families.arrangements import in_turns
from realizar_jax.loading.families.hybrid import DELTA, EXPERT_KEYS, HYBRID
from realizar_jax.loading.families.rules import DENSE_LAYERS
from realizar_jax.loading.families.usual import BLOCK
from realizar_jax.loading.layout import Stored
from realizar_jax.model.config import Config


def _key_heads(config: Config) -> int:
    return config.delta_key_heads


def _q_k_v_gate(config: Config) -> list[int]:
    return 2 * [config.delta_key_heads * config.delta_key_size] + 2 * [
        config.delta_value_heads * config.delta_value_size
    ]


_QKVZ = Stored(DELTA + "in_proj_qkvz.weight", ("delta.qkv", "delta.gate"), in_turns(_key_heads, _q_k_v_gate))
_BA = Stored(DELTA + "in_proj_ba.weight", ("delta.beta", "delta.alpha"), in_turns(_key_heads))

QWEN3_NEXT = replace(
    HYBRID,
    model_type="qwen3_next",
    transformers_class="Qwen3NextForCausalLM",
    architecture="qwen3next",
    keys={**HYBRID.keys, **EXPERT_KEYS, "normalized_routing": "norm_topk_prob"},
    defaults={**HYBRID.defaults, "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
    rules=(*HYBRID.rules, DENSE_LAYERS),
    safetensors=(_QKVZ, _BA, *HYBRID.safetensors),
    gguf=(replace(_BA, name=BLOCK + "ssm_ba.weight"), *HYBRID.gguf, replace(_QKVZ, name=BLOCK + "ssm_in.weight")),
)
