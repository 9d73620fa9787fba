"""How much work the check does."""

from dataclasses import dataclass, replace

from realizar_jax import Config
from realizar_jax.loading.presets import PRESETS

_SHORT = {"layers": 2, "vocab_size": 1001}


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
    families={
        "llama": replace(PRESETS["smollm2-135m"], **_SHORT),
        "qwen2": replace(PRESETS["qwen2.5-1.5b"], **_SHORT, ffn_width=2304),
        "qwen3": replace(PRESETS["qwen3-0.6b"], **_SHORT, tied_embeddings=False),
    },
    parity=(
        *(("llama", weights) for weights in ("Q4_K_M", "Q4_0", "Q5_0", "BF16")),
        *(("qwen2", weights) for weights in ("Q4_K_M", "Q4_K", "Q8_0", "F32")),
        *(("qwen3", weights) for weights in ("Q4_K_M", "Q6_K", "F16")),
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
