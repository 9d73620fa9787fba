"""Qwen 1.5, 2 and 2.5: biases on Q, K and V, and a window that is usually switched off."""

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.family import Family
from realizar_jax.loading.families.rules import layer_kinds
from realizar_jax.loading.fields import Fields


def _upper_layers(fields: Fields, layer: int) -> bool:
    return layer >= fields.size("max_window_layers", 28, least=0)


QWEN2 = Family(
    model_type="qwen2",
    transformers_class="Qwen2ForCausalLM",
    architecture="qwen2",
    keys=usual.KEYS | usual.ACTIVATION,
    defaults=usual.DEFAULTS | {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096},
    rules=(layer_kinds("sliding_attention", _upper_layers, listed=True, switch="use_sliding_window"),),
    fixed={"qkv_bias": True},
)
