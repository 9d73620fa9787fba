"""Gemma 1, 2 and 3: scaled embeddings, GELU, and norms stored less one. From 2 on, post-norms and windows."""

from collections.abc import Callable
from dataclasses import replace

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.family import Family, Settings
from realizar_jax.loading.families.rules import all_but_every, layer_kinds

_NORMS = {
    "post_attention_layernorm": "attention.post_norm",
    "pre_feedforward_layernorm": "mlp.norm",
    "post_feedforward_layernorm": "mlp.post_norm",
}
_DEFAULTS = usual.DEFAULTS | {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_DEFAULTS |= {"hidden_act": "gelu_pytorch_tanh", "eos_token_id": 1}
_LATER_KEYS = usual.KEYS | usual.ATTENTION_BIAS | {"activation": "hidden_activation"}
_LATER_KEYS |= {"query_scalar": "query_pre_attn_scalar", "logit_cap": "final_logit_softcapping"}
_LATER_DEFAULTS = _DEFAULTS | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_LATER_DEFAULTS |= {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256}


def _query_scalar(layers_of_27b: int, **others: int) -> Callable[[Settings], Settings]:
    """llama.cpp knows the one model whose scalar is not its head size by its count of layers."""

    def assumed(settings: Settings) -> Settings:
        usual_size = settings["hidden_size"] // settings["num_attention_heads"]
        is_27b = settings["num_hidden_layers"] == layers_of_27b
        return {"query_pre_attn_scalar": usual_size if is_27b else settings["head_dim"], **others}

    return assumed


GEMMA = Family(
    model_type="gemma",
    transformers_class="GemmaForCausalLM",
    architecture="gemma",
    keys=usual.KEYS | usual.ATTENTION_BIAS,
    defaults=_DEFAULTS | {"num_key_value_heads": 16},
    fixed={"scaled_embeddings": True, "activation": "gelu_tanh"},
    only={"hidden_act": ("gelu_pytorch_tanh", "gelu_new", "gelu")},  # The first releases said "gelu" and meant tanh.
    safetensors=usual.with_norms_less_one(usual.SAFETENSORS),
)

GEMMA2 = Family(
    model_type="gemma2",
    transformers_class="Gemma2ForCausalLM",
    architecture="gemma2",
    keys=_LATER_KEYS | {"score_cap": "attn_logit_softcapping"},
    defaults=_LATER_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    rules=(layer_kinds("sliding_attention", lambda _, layer: layer % 2 == 0, listed=True),),
    fixed={"scaled_embeddings": True, "post_norms": True},
    safetensors=usual.with_norms_less_one(usual.modules(usual.LAYER, _NORMS) + usual.SAFETENSORS),
    gguf_assumes=_query_scalar(46, sliding_window=4096),
)

GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    transformers_class="Gemma3ForCausalLM",
    architecture="gemma3",
    keys=_LATER_KEYS | {"sliding_rope_base": "rope_local_base_freq"},
    # The larger checkpoints leave out their vocabulary's size too.
    defaults=_LATER_DEFAULTS
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 10_000.0},
    rules=(layer_kinds("sliding_attention", all_but_every("sliding_window_pattern", 6), listed=True),),
    fixed={**GEMMA2.fixed, "qk_norm": True},
    wrapper="gemma3",
    other_parts=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
    gguf_assumes=_query_scalar(62),
)
