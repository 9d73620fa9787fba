"""The bytes that a token must read, and the arithmetic that its products with the weights take."""

import math
from pathlib import Path
from typing import NamedTuple

from realizar_jax.loading.opening import open_checkpoint
from realizar_jax.loading.source import resolve
from realizar_jax.loading.weights import Weights
from realizar_jax.model.config import Config
from realizar_jax.weights.formats import FORMATS

_PIECE = 512
"""Both engines read a prompt in passes of this many tokens."""
_CACHE_BYTES, _STATE_BYTES = 2, 4


class Cost(NamedTuple):
    """For one token."""

    bytes: float
    operations: float
    """A multiplication and an addition are two."""


def weights_in(path: Path) -> Weights:
    return open_checkpoint(resolve(path)).weights()


def decode(weights: Weights, tokens: int, sequences: int = 1, depth: int = 0) -> Cost:
    read = sum(size for _, size in _used(weights, sequences).values())
    cache = _cache_bytes(weights.config, depth + tokens / 2)
    return Cost(read / sequences + cache, 2 * sum(count for count, _ in _used(weights, 1).values()))


def prefill(weights: Weights, tokens: int) -> Cost:
    """Only the last token goes through the last MLP and the output matrix."""
    last, passes = weights.config.layers - 1, math.ceil(tokens / _PIECE)
    once = ("head", "embedding", f"layers.{last}.mlp.", f"layers.{last}.experts.")
    read = sum(size * (1 if name.startswith(once) else passes) for name, (_, size) in _used(weights, tokens).items())
    products = sum(count * (1 if name.startswith(once) else tokens) for name, (count, _) in _used(weights, 1).items())
    return Cost(read / tokens, 2 * products / tokens)


def _used(weights: Weights, tokens: int) -> dict[str, tuple[float, float]]:
    """How many numbers and bytes of each weight a pass reads. An embedding that is only looked up in has none."""
    config, used = weights.config, {}
    for name, shape in config.weight_shapes().items():
        if name != "position_embedding" and (name != "embedding" or config.tied_embeddings):
            share = 1 - (1 - config.active_experts / config.experts) ** tokens if len(shape) == 3 else 1
            count, format = share * math.prod(shape), FORMATS[weights.form(name).type]
            used[name] = count, count * format.block_bytes / format.block
    return used


def _cache_bytes(config: Config, position: float) -> float:
    slot = 2 * config.kv_heads * config.head_size * _CACHE_BYTES
    sizes = {
        "full_attention": slot * position,
        "sliding_attention": slot * min(position, config.window or 0),
        "linear_attention": config.delta_value_heads * config.delta_key_size * config.delta_value_size * _STATE_BYTES,
    }
    return sum(sizes[config.kind(layer)] for layer in range(config.layers))
