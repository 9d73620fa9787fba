"""How much work the check does."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.shapes import FAMILIES, shortened
from realizar_jax import Config
from realizar_jax.loading.presets import PRESETS
from realizar_jax.ops.options import Kernels
from realizar_jax.weights.formats import FORMATS


def _small(preset: str) -> Config:
    """The real width, with the first and last kinds of layer, and few and narrow MLPs."""
    config = shortened(preset, layers=2, vocab_size=1001)
    kinds = config.layer_kinds and (config.layer_kinds[0], "full_attention")
    narrow = {name: min(getattr(config, name), 2304) for name in ("ffn_width", "expert_width")}
    return replace(config, layer_kinds=kinds, experts=min(config.experts, 12), window=config.window and 16, **narrow)


class Run(NamedTuple):
    """A timed generation."""

    model: str
    weights: str
    batch: int = 1
    prompt: int = 128
    kernels: Kernels = "auto"
    sampled: bool = False


@dataclass(frozen=True)
class Sizes:
    families: dict[str, Config]
    parity: tuple[tuple[str, str], ...]
    """Family and weights. Q4_K_M is also checked without our kernels, and under grad and vmap."""
    generating: tuple[tuple[str, str], ...]
    """The family and precision of each generation that is checked."""
    generated_after: int
    """The length of their prompts."""
    kernel_types: tuple[str, ...]
    kernel_width: int
    streamed_bytes: int
    """What a timed pass reads: many times the card's L2 cache."""
    compared: tuple[Run, ...]
    """transformers runs these too."""
    others: tuple[Run, ...]
    streamed: Run
    new_tokens: int
    repeats: int


_MODELS = (("llama-3.2-1b", "BF16"), ("qwen2.5-1.5b", "Q4_K_M"), ("phi-2", "Q4_K_M"), ("llama-2-7b", "Q4_0"))
FULL = Sizes(
    families={family: _small(preset) for family, (preset, _) in FAMILIES.items()},
    parity=(
        *((family, "Q4_K_M") for family in FAMILIES),
        *zip(itertools.cycle(("llama", "qwen2", "qwen3")), FORMATS),
    ),
    generating=tuple(itertools.product(("llama", "gemma3_text", "qwen3_5_moe_text"), ("exact", "fast"))),
    generated_after=520,
    kernel_types=("Q4_0", "Q8_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "BF16", "F16"),
    kernel_width=8192,
    streamed_bytes=1 << 30,
    compared=tuple(Run(*model, batch) for model in _MODELS for batch in (1, 8, 32)),
    others=(
        Run("llama-2-7b", "Q4_0", prompt=2048),
        Run("llama-2-7b", "Q4_0", kernels="xla"),
        Run("qwen2.5-1.5b", "Q4_K_M", sampled=True),
        Run("qwen3.5-4b", "Q4_K_M"),
    ),
    streamed=Run("llama-2-7b", "Q4_0", prompt=2048),
    new_tokens=129,
    repeats=5,
)
TOY = Sizes(
    families={"llama": replace(PRESETS["tiny"], layers=1, width=32, ffn_width=32)},
    parity=(("llama", "Q4_K_M"),),
    generating=(("llama", "exact"),),
    generated_after=8,
    kernel_types=("Q8_0",),
    kernel_width=256,
    streamed_bytes=1 << 17,
    compared=(Run("tiny", "Q8_0", 2, 8),),
    others=(Run("tiny", "Q8_0", 2, 8, sampled=True),),
    streamed=Run("tiny", "Q8_0", prompt=32),
    new_tokens=4,
    repeats=1,
)
