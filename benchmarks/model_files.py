"""The files that the engines are measured on, each made once."""

import functools
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks import llamacpp
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.saving import write
from realizar_jax.loading.synthetic import random_weights


@functools.cache
def smollm2_folder() -> Path:
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))


def smollm2_gguf(weights: str) -> Path:
    """SmolLM2 from llama.cpp's converter and, for a packed type, its quantiser."""
    target = llamacpp.cache_folder() / "models" / f"SmolLM2-{weights}.gguf"
    if weights in ("F32", "F16", "BF16"):
        return llamacpp.convert(smollm2_folder(), target, weights)
    return llamacpp.quantize(smollm2_gguf("F32"), target, weights)


def random_gguf(preset: str, weights: str) -> Path:
    """The tensors of `random_model(preset, weights=weights)`, with no tokenizer."""
    target = llamacpp.cache_folder() / "models" / f"{preset}-{weights}.gguf"
    return target if target.exists() else write(random_weights(PRESETS[preset], weights), target)
