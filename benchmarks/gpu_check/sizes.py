"""How much work the check does."""

import itertools
from dataclasses import dataclass, replace

from benchmarks.shapes import FAMILIES, shortened
from realizar_jax import Config
from realizar_jax.loading.presets import PRESETS
from realizar_jax.weights.formats import FORMATS


def _small(preset: str) -> Config:
    """The real width, with the first and last kinds of layer, and few and narrow MLPs."""
    config = shortened(preset, layers=2, vocab_size=1001)
    kinds = config.layer_kinds and (config.layer_kinds[0], "full_attention")
    narrow = {name: min(getattr(config, name), 2304) for name in ("ffn_width", "expert_width")}
    return replace(config, layer_kinds=kinds, experts=min(config.experts, 12), window=config.window and 16, **narrow)


@dataclass(frozen=True)
class Sizes:
    families: dict[str, Config]
    parity: tuple[tuple[str, str], ...]
    """Family and weights. Q4_K_M is also checked under grad and vmap."""
    kernel_types: tuple[str, ...]
    kernel_width: int
    streamed_bytes: int
    """What a timed pass reads: many times the card's L2 cache."""
    models: tuple[tuple[str, str], ...]
    """Preset and weights."""
    prompts: tuple[tuple[int, int], ...]
    """Batch and prompt length. transformers runs the first."""
    new_tokens: int
    repeats: int


FULL = Sizes(
    families={family: _small(preset) for family, (preset, _) in FAMILIES.items()},
    parity=(
        *((family, "Q4_K_M") for family in FAMILIES),
        *zip(itertools.cycle(("llama", "qwen2", "qwen3")), FORMATS),
    ),
    kernel_types=("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K", "BF16", "F16"),
    kernel_width=8192,
    streamed_bytes=1 << 30,
    models=(("llama-3.2-1b", "BF16"), ("qwen2.5-1.5b", "Q4_K_M"), ("llama-2-7b", "Q4_0")),
    prompts=((1, 128), (1, 512), (8, 128), (32, 128)),
    new_tokens=129,
    repeats=5,
)
TOY = Sizes(
    families={"llama": replace(PRESETS["tiny"], layers=1, width=32, ffn_width=32)},
    parity=(("llama", "Q4_K_M"),),
    kernel_types=("Q8_0",),
    kernel_width=256,
    streamed_bytes=1 << 17,
    models=(("tiny", "Q8_0"),),
    prompts=((2, 8),),
    new_tokens=4,
    repeats=1,
)
