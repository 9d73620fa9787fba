"""Well-known models at their real width, with fewer layers and a smaller vocabulary."""

from dataclasses import replace

import jax
import numpy as np

from realizar_jax import Config
from realizar_jax.loading.presets import PRESETS
from realizar_jax.placement.layouts import plain_outline
from realizar_jax.placement.upload import Uploader
from realizar_jax.weights.host import HostWeight
from realizar_jax.weights.packed import Weight

# Each family's preset, and enough layers to have every kind in about its real share.
FAMILIES = {
    "gpt2": ("gpt2", 12),
    "llama": ("llama-3.2-1b", 4),
    "mistral": ("mistral-7b", 1),
    "mixtral": ("mixtral-8x7b", 1),
    "phi": ("phi-2", 3),
    "phi3": ("phi-3-mini", 2),
    "gemma": ("gemma-2b", 2),
    "gemma2": ("gemma-2-2b", 4),
    "gemma3_text": ("gemma-3-4b", 6),
    "qwen2": ("qwen2.5-1.5b", 5),
    "qwen3": ("qwen3-0.6b", 14),
    "qwen3_moe": ("qwen3-30b-a3b", 4),
    "qwen3_next": ("qwen3-next-80b-a3b", 4),
    "qwen3_5_text": ("qwen3.5-4b", 4),
    "qwen3_5_moe_text": ("qwen3.5-35b-a3b", 4),
}


def shortened(preset: str, layers: int, vocab_size: int) -> Config:
    config = PRESETS[preset]
    kinds = config.layer_kinds and config.layer_kinds[:layers]
    return replace(config, layers=layers, layer_kinds=kinds, vocab_size=vocab_size)


def to_scale(preset: str, layers: int) -> Config:
    """The vocabulary shrinks with the layers, so that the output matrix keeps its share of the weights."""
    config = PRESETS[preset]
    return shortened(preset, layers, 256 * max(1, round(config.vocab_size * layers / config.layers / 256)))


def uploaded(type_name: str, shape: tuple[int, ...], raw: np.ndarray, device: jax.Device) -> Weight:
    """One weight from its file bytes, laid out as a model's would be."""
    outline = plain_outline(type_name, shape, device.platform)
    return Uploader(device).whole(outline, HostWeight.from_bytes(type_name, shape, raw))
