"""The passes over the vocabulary that choose a token. On a CPU, XLA takes several for each, on several threads."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from realizar_jax.ops.operation import Arrays, Operation, PlainCall, conform
from realizar_jax.ops.options import Options
from realizar_jax.ops.sums import ordered_sum
from realizar_jax.weights.packed import static

BLOCK = 128
"""A draw picks a block of this many tokens and then one of them, so it needs few random numbers."""

type PerRow = Float32[Array, " batch"]
type PerToken = Float32[Array, "batch vocab"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weigh(PlainCall):
    row_fields: ClassVar[tuple[str, ...]] = ("logits", "temperature")

    logits: PerToken
    temperature: PerRow | None
    options: Options = static()

    def checked(self) -> Self:
        temperature = conform("temperature", self.temperature, self.logits.shape[:1])
        return replace(self, logits=self.logits.astype(jnp.float32), temperature=temperature)


class Weighed(NamedTuple):
    best: Int32[Array, " batch"]
    """The first token with the largest logit. It is -1 if that is not finite, or if any logit is NaN."""
    largest: PerRow
    least: PerRow
    total: PerRow
    """Of the weights."""
    weights: PerToken | None = None
    """Probabilities as shares of the best token's. They are kept only if a temperature is given."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MassAhead(PlainCall):
    row_fields: ClassVar[tuple[str, ...]] = ("weights", "token", "weight")

    weights: PerToken
    token: Int32[Array, " batch"]
    weight: PerRow
    options: Options = static()

    def checked(self) -> Self:
        rows = self.weights.shape[:1]
        token, weight = conform("token", self.token, rows, jnp.int32), conform("weight", self.weight, rows)
        return replace(self, weights=self.weights.astype(jnp.float32), token=token, weight=weight)


def weigh(logits: PerToken, options: Options, temperature: PerRow | None = None) -> Weighed:
    best, *rest = _weigh(Weigh(logits, temperature, options))
    return Weighed(best.astype(jnp.int32), *rest)


def mass_ahead(weights: Float32[Array, " vocab"], token: jax.Array, weight: jax.Array, options: Options) -> jax.Array:
    """For each block, the sum of its weights that rank before a token with this weight."""
    return _mass_ahead(MassAhead(weights[None], token[None], weight[None], options))[0][0]


def ahead_of(weights: jax.Array, ids: jax.Array, token: jax.Array, weight: jax.Array) -> jax.Array:
    """The weights that rank before a token's, and zero for the others. Among equals, the lower id is first."""
    return jnp.where((weights > weight) | ((weights == weight) & (ids < token)), weights, 0)


def weigh_unfused(call: Weigh) -> Arrays:
    largest, vocab = call.logits.max(-1), call.logits.shape[-1]
    shifted = call.logits - largest[:, None]
    # XLA's CPU back end has vector code for the minimum of floats, and none for `argmax` or for integers.
    ids = jnp.where(shifted == 0, jnp.arange(vocab, dtype=jnp.float32), vocab)
    weights = jnp.exp(shifted if call.temperature is None else shifted / call.temperature[:, None])
    best = jnp.where(jnp.isnan(shifted), -1, ids).min(-1)
    results = best, largest, call.logits.min(-1), ordered_sum(weights)[:, 0]
    return results if call.temperature is None else (*results, weights)


def mass_ahead_unfused(call: MassAhead) -> Arrays:
    rows, vocab = call.weights.shape
    ahead = ahead_of(call.weights, jnp.arange(vocab, dtype=jnp.int32), call.token[:, None], call.weight[:, None])
    return (jnp.pad(ahead, ((0, 0), (0, -vocab % BLOCK))).reshape(rows, -(-vocab // BLOCK), BLOCK).sum(-1),)


_weigh = Operation("weigh", weigh_unfused)
_mass_ahead = Operation("mass_ahead", mass_ahead_unfused)
