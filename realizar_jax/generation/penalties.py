"""What a row's past, and its bias, do to its logits."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.errors import InputError
from realizar_jax.generation.sampler import Sampler, Step
from realizar_jax.ops.mesh import row_axis, whole_specs

type Logits = Float32[Array, "batch vocab"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Past:
    prompted: Bool[Array, "batch vocab"]
    generated: Int32[Array, "batch vocab"]
    """How many times each token has been."""
    state: Any = None
    """The processor's, for each row."""

    @classmethod
    def after_prompt(cls, prompted: Bool[Array, "batch vocab"], sampler: Sampler) -> Self:
        start = sampler.processor and sampler.processor.state
        state = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(prompted), *jnp.shape(leaf))), start)
        return cls(prompted, jnp.zeros(prompted.shape, jnp.int32), state)

    def specs(self, mesh: Mesh) -> Self:
        rows = jax.P(row_axis(mesh, self.generated.shape[0]))
        return replace(whole_specs(self), prompted=rows, generated=rows)

    def with_tokens(self, tokens: Int32[Array, " batch"]) -> Self:
        return replace(self, generated=add_at(self.generated, tokens[:, None], 1))


def add_at(table: jax.Array, ids: Int32[Array, "batch count"], amounts: Any) -> jax.Array:
    """Add to each row at its ids, but for those that are -1."""
    return table.at[jnp.arange(len(ids))[:, None], ids].add(amounts, mode="drop", wrap_negative_indices=False)


def count_tokens(ids: Int32[Array, "batch count"], vocab_size: int) -> Int32[Array, "batch vocab"]:
    return add_at(jnp.zeros((len(ids), vocab_size), jnp.int32), ids, 1)


def held_tokens(ids: Int32[Array, "batch count"], vocab_size: int) -> Bool[Array, "batch vocab"]:
    none = jnp.zeros((len(ids), vocab_size), bool)
    return none.at[jnp.arange(len(ids))[:, None], ids].set(True, mode="drop", wrap_negative_indices=False)


def penalised(logits: Logits, sampler: Sampler, past: Past) -> Logits:
    ids, values = sampler.logit_bias
    logits = logits + values if ids is None else add_at(logits, ids, values)
    penalty, present = sampler.repetition_penalty[:, None], past.generated > 0
    logits = jnp.where(past.prompted | present, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    return logits - sampler.frequency_penalty[:, None] * past.generated - sampler.presence_penalty[:, None] * present


def processed(logits: Logits, sampler: Sampler, state: Any, step: Step) -> tuple[Logits, Any]:
    """What the user's function makes of each row, and its new state."""
    if sampler.processor is None:
        return logits, state
    result = jax.vmap(sampler.processor.function)(logits, state, step)
    if jax.tree.map(jnp.shape, result) != jax.tree.map(jnp.shape, (logits, state)):
        raise InputError("a processor must give (logits, state), with the shapes and structure that it was given")
    return result[0].astype(jnp.float32), result[1]
