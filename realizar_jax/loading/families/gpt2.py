"""GPT-2: learned positions, layer norms, and matrices that transformers stores transposed."""

from collections.abc import Mapping
from typing import Any

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.arrangements import TRANSPOSED
from realizar_jax.loading.families.family import Family, Rule
from realizar_jax.loading.families.usual import module, modules
from realizar_jax.loading.fields import Fields

_LAYER, _QKV = "transformer.h.{layer}.", ("attention.q", "attention.k", "attention.v")
_SIZES = {"width": "n_embd", "layers": "n_layer", "heads": "n_head", "context_length": "n_positions"}


def _read(fields: Fields, values: Mapping[str, Any]) -> dict[str, Any]:
    scalar = None if fields.flag("scale_attn_weights", True) else 1
    return {"ffn_width": values["ffn_width"] or 4 * values["width"], "query_scalar": scalar}


GPT2 = Family(
    model_type="gpt2",
    transformers_class="GPT2LMHeadModel",
    architecture="gpt2",
    keys={
        **_SIZES,
        "vocab_size": "vocab_size",
        "ffn_width": "n_inner",
        "norm_epsilon": "layer_norm_epsilon",
        "activation": "activation_function",
        "tied_embeddings": "tie_word_embeddings",
        "scores_shrink_by_layer": "scale_attn_by_inverse_layer_idx",
    },
    defaults={
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
        "eos_token_id": 50_256,
    },
    # llama.cpp's converter asks for n_ctx.
    rules=(
        Rule(_read, lambda config: {"scale_attn_weights": config.query_scalar != 1, "n_ctx": config.context_length}),
    ),
    fixed=dict.fromkeys(("layer_norm", "qkv_bias", "attention_out_bias", "mlp_bias"), True)
    | {"gated_mlp": False, "rope_base": None},
    aliases={usual.KEYS[name]: key for name, key in _SIZES.items()},
    only={"add_cross_attention": (False,)},
    safetensors=(
        *modules("transformer.", {"wte": "embedding", "wpe": "position_embedding", "ln_f": "final_norm"}),
        *modules(_LAYER, {"ln_1": "attention.norm", "ln_2": "mlp.norm"}),
        *module(_LAYER + "attn.c_attn", *_QKV, coding=TRANSPOSED),
        *module(_LAYER + "attn.c_proj", "attention.out", coding=TRANSPOSED),
        *module(_LAYER + "mlp.c_fc", "mlp.up", coding=TRANSPOSED),
        *module(_LAYER + "mlp.c_proj", "mlp.down", coding=TRANSPOSED),
        *module("lm_head", "head"),
    ),
    buffers=r"\.attn\.(masked_)?bias$",
    gguf=(
        *module(usual.BLOCK + "attn_qkv", *_QKV),
        *(stored for stored in usual.GGUF if stored.weights[0] not in _QKV),
    ),
)
