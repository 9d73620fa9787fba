"""What generation gives back."""

import enum
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from realizar_jax.weights.packed import static


class Finish(enum.IntEnum):
    """Why a row ended."""

    RUNNING = 0
    """It has not. No result holds this."""
    END_TOKEN = 1
    LENGTH = 2
    STOP_STRING = 3
    CONTEXT_FULL = 4
    NOT_FINITE = 5
    """Only under jit, where bad input or logits that are not finite cannot raise."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Stats:
    """What one call did, over all its rows. Only `compile_seconds` includes compilation."""

    rows: int
    prompt_tokens: int
    """Those that were read: once for all the samples of a prompt, and not if a cache held them."""
    new_tokens: int
    prefill_seconds: float
    """Making caches, reading prompts, and choosing each row's first token."""
    decode_seconds: float
    compilations: int
    compile_seconds: float
    guessed_tokens: int
    accepted_tokens: int
    device: str
    precision: str
    kernels: dict[str, str]

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / self.prefill_seconds if self.prompt_tokens else 0.0

    @property
    def decode_rate(self) -> float:
        """Tokens a second, not counting each row's first, which the prefill gave. Zero if there were no more."""
        decoded = self.new_tokens - self.rows
        return decoded / self.decode_seconds if decoded else 0.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Generation:
    tokens: Int32[Array, "batch max_new_tokens"]
    """The new tokens, with the end token, and -1 past `lengths`."""
    logprobs: Float32[Array, "batch max_new_tokens"]
    """The model's own, before any temperature or filter, and 0 past `lengths`."""
    lengths: Int32[Array, " batch"]
    finish: Int32[Array, " batch"]
    """A `Finish` for each row."""
    cache: Any
    """A `Cache` of each row's prompt and all its new tokens but the last, so continue with `last_tokens`.

    With more rows than slots, it is a `DroppedCache`, which every call refuses.
    """
    top_tokens: Int32[Array, "batch max_new_tokens top"]
    """The model's likeliest at each step, best first, if `top_logprobs` asked for any."""
    top_logprobs: Float32[Array, "batch max_new_tokens top"]
    captured: dict[str, Any]
    """For each site, `[batch, max_new_tokens, ...]` at the position that chose each token, and 0 past `lengths`."""
    state: Any = None
    """The last state of the sampler's processor, for each row."""
    stats: Stats | None = static(default=None)
    """None under jit."""

    @property
    def last_tokens(self) -> Int32[Array, "batch 1"]:
        return jnp.take_along_axis(self.tokens, self.lengths[..., None] - 1, -1)


@dataclass(frozen=True)
class Completion:
    text: str
    """With no end token, and cut before the stop string."""
    tokens: list[int]
    """All that were generated, up to the end token or the one that completed the stop string."""
    logprobs: list[float]
    """The model's own, for each token."""
    top_logprobs: list[dict[int, float]]
    """For each token, the model's likeliest ids in its place, best first, if any were asked for."""
    finish: Finish
    stats: Stats
    seed: int | None
    """Gives this text again for this prompt alone. None without a sampler."""
    state: Any
    """The last state of the sampler's processor. After a stop string it may be some tokens further on."""
