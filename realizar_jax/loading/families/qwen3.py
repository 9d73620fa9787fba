"""Qwen3, dense and with experts: a norm on each head of Q and K."""

from dataclasses import replace

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.qwen2 import QWEN2
from realizar_jax.loading.families.rules import DENSE_LAYERS, every_layer, layer_kinds

EXPERTS = {"experts": "num_experts", "active_experts": "num_experts_per_tok", "expert_width": "moe_intermediate_size"}

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    transformers_class="Qwen3ForCausalLM",
    architecture="qwen3",
    keys={**QWEN2.keys, **usual.ATTENTION_BIAS},
    defaults={**QWEN2.defaults, "head_dim": 128},
    fixed={"qk_norm": True},
)

QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    transformers_class="Qwen3MoeForCausalLM",
    architecture="qwen3moe",
    keys={**QWEN3.keys, **EXPERTS, "normalized_routing": "norm_topk_prob"},
    defaults={**QWEN2.defaults, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    rules=(layer_kinds("sliding_attention", every_layer, listed=False, switch="use_sliding_window"), DENSE_LAYERS),
    aliases={"num_local_experts": "num_experts"},
    gguf_assumes=lambda _: {"norm_topk_prob": True},
)
