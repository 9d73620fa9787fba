"""Qwen 1.5, 2 and 2.5: biases on Q, K and V."""

from realizar_jax.loading.families.family import USUAL_KEYS, USUAL_TENSORS, Family

QWEN2 = Family(
    model_type="qwen2",
    architecture="qwen2",
    tensors=USUAL_TENSORS,
    keys=USUAL_KEYS,
    flags={"tied_embeddings": "tie_word_embeddings"},
    defaults={
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    fixed={"qkv_bias": True},
)
