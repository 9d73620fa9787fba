"""Qwen3: a norm on each head of Q and K, and a head size of its own."""

from realizar_jax.loading.families.family import USUAL_KEYS, USUAL_TENSORS, Family, Stored
from realizar_jax.loading.families.qwen2 import QWEN2

QWEN3 = Family(
    model_type="qwen3",
    architecture="qwen3",
    tensors={
        **USUAL_TENSORS,
        "layers.{}.attention.q_norm": Stored("model.layers.{}.self_attn.q_norm.weight", "blk.{}.attn_q_norm.weight"),
        "layers.{}.attention.k_norm": Stored("model.layers.{}.self_attn.k_norm.weight", "blk.{}.attn_k_norm.weight"),
    },
    keys=USUAL_KEYS,
    flags={
        "tied_embeddings": "tie_word_embeddings",
        "qkv_bias": "attention_bias",
        "attention_out_bias": "attention_bias",
    },
    defaults={**QWEN2.defaults, "head_dim": 128},
    fixed={"qk_norm": True},
)
