"""Llama 1 to 3, and the models built like them, such as SmolLM2 and TinyLlama."""

from realizar_jax.loading.families.family import USUAL_KEYS, USUAL_TENSORS, Family

LLAMA = Family(
    model_type="llama",
    architecture="llama",
    tensors=USUAL_TENSORS,
    keys=USUAL_KEYS,
    flags={
        "tied_embeddings": "tie_word_embeddings",
        "qkv_bias": "attention_bias",
        "attention_out_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
    },
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "eos_token_id": 2},
    interleaved_in_gguf=tuple(f"layers.{{}}.attention.{name}" for name in ("q", "k", "q_bias", "k_bias")),
)
