"""Phi-1.5 and Phi-2: one layer norm feeds both attention and the MLP, and only part of each head turns."""

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.family import Family

PHI = Family(
    model_type="phi",
    transformers_class="PhiForCausalLM",
    architecture="phi2",
    keys=usual.KEYS | usual.ACTIVATION | {"norm_epsilon": "layer_norm_eps"},
    defaults={
        "hidden_act": "gelu_new",
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
        "eos_token_id": 2,
    },
    fixed=dict.fromkeys(("layer_norm", "parallel", "qkv_bias", "attention_out_bias", "mlp_bias", "head_bias"), True)
    | {"gated_mlp": False},
    only={"qk_layernorm": (False,)},
    safetensors=(
        *usual.modules(usual.LAYER, {"self_attn.dense": "attention.out", "mlp.fc1": "mlp.up", "mlp.fc2": "mlp.down"}),
        *usual.module("model.final_layernorm", "final_norm"),
        *usual.SAFETENSORS,
    ),
)
