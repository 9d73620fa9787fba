"""Phi-3, Phi-3.5 and Phi-4: fused tensors, and LongRoPE."""

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.family import Family
from realizar_jax.loading.families.rules import WINDOW_IN_EVERY_LAYER
from realizar_jax.loading.families.usual import BLOCK, LAYER, module

_QKV, _GATE_UP = ("attention.q", "attention.k", "attention.v"), ("mlp.gate", "mlp.up")

PHI3 = Family(
    model_type="phi3",
    transformers_class="Phi3ForCausalLM",
    architecture="phi3",
    keys=usual.KEYS | usual.ACTIVATION,
    defaults=usual.DEFAULTS
    | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "partial_rotary_factor": 1.0}
    | {"rms_norm_eps": 1e-5, "eos_token_id": 32_000},
    rules=(WINDOW_IN_EVERY_LAYER,),
    safetensors=(
        *module(LAYER + "self_attn.qkv_proj", *_QKV),
        *module(LAYER + "mlp.gate_up_proj", *_GATE_UP),
        *(stored for stored in usual.SAFETENSORS if stored.weights[0] not in _QKV + _GATE_UP),
    ),
    gguf=(
        *module(BLOCK + "attn_qkv", *_QKV),
        *module(BLOCK + "ffn_up", *_GATE_UP),
        *(stored for stored in usual.GGUF if stored.weights[0] not in _GATE_UP),
    ),
)
