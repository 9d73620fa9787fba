"""What Qwen3-Next and Qwen3.5 share: Gated DeltaNet in most layers, and gated attention in the rest."""

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.arrangements import DEPTHWISE, NEGATED_LOG, in_turns
from realizar_jax.loading.families.family import Family
from realizar_jax.loading.families.qwen3 import EXPERTS
from realizar_jax.loading.families.rules import all_but_every, layer_kinds
from realizar_jax.loading.families.usual import BLOCK, LAYER, module, modules
from realizar_jax.loading.layout import Stored

DELTA = LAYER + "linear_attn."
EXPERT_KEYS = EXPERTS | {"shared_expert_width": "shared_expert_intermediate_size"}
_DELTA_KEYS = {
    "delta_key_heads": ("linear_num_key_heads", 16),
    "delta_value_heads": ("linear_num_value_heads", 32),
    "delta_key_size": ("linear_key_head_dim", 128),
    "delta_value_size": ("linear_value_head_dim", 128),
    "delta_taps": ("linear_conv_kernel_dim", 4),
}
_HEAD_BY_HEAD = in_turns(lambda config: config.heads)

_SAFETENSORS = (
    *module(LAYER + "self_attn.q_proj", "attention.q", "attention.gate", rows=_HEAD_BY_HEAD),
    *modules(LAYER, {"input_layernorm": "delta.norm"}),
    *modules(DELTA + "in_proj_", {"qkv": "delta.qkv", "z": "delta.gate", "a": "delta.alpha", "b": "delta.beta"}),
    *modules(DELTA, {"norm": "delta.out_norm", "out_proj": "delta.out"}),
    Stored(DELTA + "conv1d.weight", ("delta.conv",), coding=DEPTHWISE),
    Stored(DELTA + "A_log", ("delta.decay",), coding=NEGATED_LOG),
    Stored(DELTA + "dt_bias", ("delta.dt_bias",)),
    *usual.SAFETENSORS,
)

HYBRID = Family(
    model_type="",
    transformers_class="",
    architecture="",
    keys=usual.KEYS | usual.ATTENTION_BIAS | {name: key for name, (key, _) in _DELTA_KEYS.items()},
    defaults=usual.DEFAULTS
    | dict(_DELTA_KEYS.values())
    | {"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25},
    rules=(layer_kinds("linear_attention", all_but_every("full_attention_interval", 4), listed=True),),
    fixed={"qk_norm": True, "attention_gate": True},
    aliases={"num_local_experts": "num_experts"},
    only={"hidden_act": ("silu", "swish"), "attn_output_gate": (True,)},
    safetensors=usual.with_norms_less_one(_SAFETENSORS, but="delta.out_norm"),
    other_parts=r"^(model\.)?(mtp|visual)\.",
    gguf=(
        *usual.gguf_attention(
            module(BLOCK + "attn_q", "attention.q", "attention.gate", rows=_HEAD_BY_HEAD), usual.GGUF_K
        ),
        *module(BLOCK + "post_attention_norm", "mlp.norm"),
        *module(BLOCK + "post_attention_norm", "experts.norm"),
        *usual.GGUF,
    ),
)
