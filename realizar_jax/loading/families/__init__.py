"""The families that load, one file each."""

from realizar_jax.loading.families.llama import LLAMA
from realizar_jax.loading.families.qwen2 import QWEN2
from realizar_jax.loading.families.qwen3 import QWEN3

FAMILIES = (LLAMA, QWEN2, QWEN3)
