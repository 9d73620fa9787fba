"""Llama 1 to 3, and the models built like them, such as SmolLM2 and TinyLlama."""

from realizar_jax.loading.families import usual
from realizar_jax.loading.families.arrangements import neighbouring_pairs
from realizar_jax.loading.families.family import Family

_Q, _K = (usual.module(f"{usual.BLOCK}attn_{x}", f"attention.{x}", rows=neighbouring_pairs) for x in "qk")

LLAMA = Family(
    model_type="llama",
    transformers_class="LlamaForCausalLM",
    architecture="llama",
    keys=usual.KEYS | usual.ACTIVATION | usual.ATTENTION_BIAS | {"mlp_bias": "mlp_bias"},
    defaults=usual.DEFAULTS | {"max_position_embeddings": 2048, "eos_token_id": 2},
    gguf=usual.gguf_attention(_Q, _K) + usual.GGUF,
)
