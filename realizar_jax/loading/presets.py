"""The shapes of well-known models."""

from pathlib import Path
from typing import Any

from realizar_jax.loading import families
from realizar_jax.loading.settings import read_config
from realizar_jax.model.config import SIZE_FIELDS, Config


def _shape(family: str, *sizes: int, tied: bool = False, **settings: Any) -> Config:
    """`sizes` follow `SIZE_FIELDS`, and `settings` are keys of config.json."""
    keys = families.get(family).keys
    settings |= {keys[name]: size for name, size in zip(SIZE_FIELDS, sizes, strict=True) if name in keys}
    return read_config({"model_type": family, "tie_word_embeddings": tied, "eos_token_id": None, **settings}, family)


_LLAMA: dict[str, Any] = {"rms_norm_eps": 1e-5}
_QWEN: dict[str, Any] = {"rope_theta": 1e6}
_HYBRID: dict[str, Any] = {"rope_theta": 1e7}
_SMALL_EXPERTS: dict[str, Any] = {**_HYBRID, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

PRESETS: dict[str, Config] = {
    "tiny": _shape("llama", 512, 256, 2, 8, 2, 32, 512, 2048, **_LLAMA),
    "gpt2": _shape("gpt2", 50257, 768, 12, 12, 12, 64, 3072, 1024, tied=True),
    "smollm2-135m": _shape("llama", 49152, 576, 30, 9, 3, 64, 1536, 8192, tied=True, rope_theta=1e5, **_LLAMA),
    "llama-3.2-1b": _shape("llama", 128256, 2048, 16, 32, 8, 64, 8192, 131072, tied=True, rope_theta=5e5, **_LLAMA),
    "llama-2-7b": _shape("llama", 32000, 4096, 32, 32, 32, 128, 11008, 4096, **_LLAMA),
    "llama-3.3-70b": _shape("llama", 128256, 8192, 80, 64, 8, 128, 28672, 131072, rope_theta=5e5, **_LLAMA),
    "mistral-7b": _shape("mistral", 32000, 4096, 32, 32, 8, 128, 14336, 32768, **_LLAMA),
    "mixtral-8x7b": _shape("mixtral", 32000, 4096, 32, 32, 8, 128, 0, 32768, intermediate_size=14336),
    "phi-2": _shape("phi", 51200, 2560, 32, 32, 32, 80, 10240, 2048, partial_rotary_factor=0.4),
    "phi-3-mini": _shape("phi3", 32064, 3072, 32, 32, 32, 96, 8192, 4096, sliding_window=2047),
    "gemma-2b": _shape("gemma", 256000, 2048, 18, 8, 1, 256, 16384, 8192, tied=True),
    "gemma-2-2b": _shape("gemma2", 256000, 2304, 26, 8, 4, 256, 9216, 8192, tied=True),
    "gemma-3-4b": _shape("gemma3_text", 262208, 2560, 34, 8, 4, 256, 10240, 131072, tied=True, sliding_window=1024),
    "qwen2.5-1.5b": _shape("qwen2", 151936, 1536, 28, 12, 2, 128, 8960, 32768, tied=True, **_QWEN),
    "qwen3-0.6b": _shape("qwen3", 151936, 1024, 28, 16, 8, 128, 3072, 40960, tied=True, **_QWEN),
    "qwen3-30b-a3b": _shape(
        "qwen3_moe", 151936, 2048, 48, 32, 4, 128, 6144, 40960, moe_intermediate_size=768, norm_topk_prob=True, **_QWEN
    ),
    "qwen3-next-80b-a3b": _shape("qwen3_next", 151936, 2048, 48, 16, 2, 256, 5120, 262144, **_SMALL_EXPERTS),
    "qwen3.5-4b": _shape("qwen3_5_text", 248320, 2560, 32, 16, 4, 256, 9216, 262144, tied=True, **_HYBRID),
    "qwen3.5-35b-a3b": _shape("qwen3_5_moe_text", 248320, 2048, 40, 16, 2, 256, 0, 262144, **_SMALL_EXPERTS),
}


def is_preset(source: Any) -> bool:
    """A file of the same name goes first."""
    return source in PRESETS and not Path(source).exists()
