"""Mistral, a Llama with a window, and Mixtral, which adds experts. GGUF calls both `llama`."""

from dataclasses import replace

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.llama import LLAMA
from realizar_jax.loading.families.rules import WINDOW_IN_EVERY_LAYER

_DEFAULTS = {**LLAMA.defaults, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
_EXPERTS = {
    "experts": "num_local_experts",
    "active_experts": "num_experts_per_tok",
    "expert_width": "intermediate_size",
}

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    transformers_class="MistralForCausalLM",
    keys=usual.KEYS | usual.ACTIVATION,
    defaults=_DEFAULTS | {"sliding_window": 4096},
    rules=(WINDOW_IN_EVERY_LAYER,),
    gguf_marked_by="window",
)

MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    transformers_class="MixtralForCausalLM",
    keys={name: key for name, key in MISTRAL.keys.items() if name != "ffn_width"} | _EXPERTS,
    defaults=_DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    fixed={"normalized_routing": True},
    aliases={"num_experts": "num_local_experts"},
    safetensors=(
        *usual.module(usual.LAYER + "block_sparse_moe.gate", "experts.router"),
        *usual.each_expert("block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
        *usual.SAFETENSORS,
    ),
    gguf_marked_by="experts",
)
