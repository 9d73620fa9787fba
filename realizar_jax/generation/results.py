"""What generation gives back."""

import enum
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from realizar_jax.model.cache import Cache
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
    new_tokens: int
    prefill_seconds: float
    """Until each row's first token reached the host."""
    decode_seconds: float
    """From then until the last one did."""
    compile_seconds: float
    device: str
    precision: str
    kernels: dict[str, str]

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / self.prefill_seconds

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
    cache: Cache
    """Holds each row's prompt and all its new tokens but the last, so the next prompt starts with `last_tokens`."""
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
    finish: Finish
    stats: Stats
    seed: int | None
    """Gives this text again for this prompt alone. None without a sampler."""
