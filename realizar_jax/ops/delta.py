"""The gated delta rule, with the short convolution before it and the gated norm after it in the same call."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32

from realizar_jax.errors import InputError
from realizar_jax.ops.backends import DeltaKind
from realizar_jax.ops.norm import rms_norm
from realizar_jax.ops.operation import Arrays, Operation, conform
from realizar_jax.ops.options import EXACT_REFERENCE, Options
from realizar_jax.weights.packed import static

LENGTH_EPSILON = 1e-6
"""Added to the squared length of each query and key."""
_CHUNK = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Recur:
    """Gives each head's output, shaped like `gate`, and the new `recent` and `state`.

    For each token and head, in this order: `state *= exp(decay * softplus(alpha + dt_bias))`, then
    `state += outer(k, sigmoid(beta) * (v - k @ state))`, and the output is `norm(q @ state) * silu(gate)`.
    """

    row_fields: ClassVar[tuple[str, ...]] = ("qkv", "gate", "alpha", "beta", "real", "recent", "state")
    cache_fields: ClassVar[tuple[str, ...]] = ("recent", "state")

    qkv: Float32[Array, "batch tokens channels"]
    """All queries, all keys, all values. Neighbouring value heads share a query and a key."""
    gate: Float32[Array, "batch tokens heads value_size"]
    alpha: Float32[Array, "batch tokens heads"]
    beta: Float32[Array, "batch tokens heads"]
    real: Bool[Array, "batch tokens"]
    """Padding gives zeros, and changes neither `recent` nor `state`."""
    recent: Float32[Array, "batch taps-1 channels"]
    """The `qkv` of the last real tokens, oldest first."""
    state: Float32[Array, "batch heads key_size value_size"]
    conv: Float32[Array, "channels taps"]
    decay: Float32[Array, " heads"]
    dt_bias: Float32[Array, " heads"]
    norm: Float32[Array, " value_size"]
    epsilon: float = static()
    options: Options = static()

    @property
    def mapped_axes(self) -> int:
        return self.state.ndim - 4

    @property
    def key_heads(self) -> int:
        heads, key_size, value_size = self.state.shape[-3:]
        return (self.conv.shape[0] - heads * value_size) // (2 * key_size)

    @property
    def kind(self) -> DeltaKind:
        heads, key_size, value_size = self.state.shape[-3:]
        return DeltaKind(key_size, value_size, heads // self.key_heads, self.options)

    def checked(self) -> Self:
        (batch, tokens), (heads, key_size, value_size) = self.real.shape, self.state.shape[-3:]
        channels, taps = 2 * self.key_heads * key_size + heads * value_size, self.conv.shape[1]
        if self.key_heads < 1 or heads % self.key_heads:
            raise InputError(f"a state of shape {self.state.shape} does not suit {len(self.conv)} channels")
        return replace(
            self,
            qkv=conform("qkv", self.qkv, (batch, tokens, channels)),
            gate=conform("gate", self.gate, (batch, tokens, heads, value_size)),
            alpha=conform("alpha", self.alpha, (batch, tokens, heads)),
            beta=conform("beta", self.beta, (batch, tokens, heads)),
            real=conform("mask", self.real, (batch, tokens), bool),
            recent=conform("the cache's recent inputs", self.recent, (batch, taps - 1, channels)),
            state=conform("the cache's state", self.state, (batch, heads, key_size, value_size)),
            conv=conform("conv", self.conv, (channels, taps)),
            decay=conform("decay", self.decay, (heads,)),
            dt_bias=conform("dt_bias", self.dt_bias, (heads,)),
            norm=conform("norm", self.norm, (value_size,)),
        )

    def exact(self) -> Self:
        return replace(self, options=EXACT_REFERENCE)


def recur_in_chunks(call: Recur) -> Arrays:
    """The definition. Within a chunk of tokens the rule is a few matrix products, so only chunks follow in turn."""
    (batch, tokens), (heads, key_size, _) = call.real.shape, call.state.shape[1:]
    convolved, recent = _convolve(call)
    q, k, v = jnp.split(jax.nn.silu(convolved), [call.key_heads * key_size, 2 * call.key_heads * key_size], -1)

    def unit_heads(x: jax.Array) -> jax.Array:
        x = x.reshape(batch, tokens, call.key_heads, key_size)
        x *= jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + LENGTH_EPSILON)
        return jnp.repeat(x, heads // call.key_heads, 2)

    size = min(tokens, _CHUNK)

    def in_chunks(x: jax.Array) -> jax.Array:
        """`[chunks, batch, heads, size, features]`. A token of zeros leaves the state as it is."""
        x = jnp.pad(jnp.where(call.real[..., None, None], x, 0), ((0, 0), (0, -tokens % size), (0, 0), (0, 0)))
        return x.reshape(batch, -(-tokens // size), size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    # Masked first, or a NaN on padding would still reach the derivatives.
    alpha, beta = (jnp.where(call.real[..., None], x, 0) for x in (call.alpha, call.beta))
    gate = jnp.where(call.real[..., None, None], call.gate, 0)
    log_decay = call.decay * jax.nn.softplus(alpha + call.dt_bias)
    inputs: Arrays = (unit_heads(q) * key_size**-0.5, unit_heads(k), v.reshape(call.gate.shape))
    inputs += (jax.nn.sigmoid(beta)[..., None], log_decay[..., None])
    state, outputs = _through_chunks(call.state, *map(in_chunks, inputs))
    mixed = jax.lax.collapse(outputs.transpose(1, 0, 3, 2, 4), 1, 3)[:, :tokens]
    gated = rms_norm(mixed, call.norm, call.epsilon) * jax.nn.silu(gate)
    return jnp.where(call.real[..., None, None], gated, 0), recent, state


def _convolve(call: Recur) -> tuple[jax.Array, jax.Array]:
    """Each token with the real ones before it, and the inputs that the next call will need."""
    kept = call.recent.shape[1]
    order = jnp.argsort(~call.real, -1)
    real_first = jnp.take_along_axis(jnp.where(call.real[..., None], call.qkv, 0), order[..., None], 1)
    history = jnp.concatenate([call.recent, real_first], 1)
    convolved = sum(history[:, tap : tap + order.shape[1]] * call.conv[:, tap] for tap in range(kept + 1))
    last = call.real.sum(-1, keepdims=True) + jnp.arange(kept)
    in_place = jnp.take_along_axis(convolved, jnp.argsort(order, -1)[..., None], 1)
    return in_place, jnp.take_along_axis(history, last[..., None], 1)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


def _through_chunks(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, beta: jax.Array, log_decay: jax.Array
) -> tuple[jax.Array, jax.Array]:
    earlier = jnp.tri(q.shape[-2], k=-1, dtype=bool)
    # Summed for each pair of tokens. A difference of running sums would lose small decays beside large ones.
    between = jnp.tril(jnp.exp(jnp.cumsum(jnp.where(earlier, log_decay, 0), -2)))
    since_start = jnp.exp(jnp.cumsum(log_decay, -2))
    # Each write also corrects what the earlier ones wrote.
    corrections = _unit_triangle_inverse(beta * between * _product(k, k.mT))

    def chunk(state: jax.Array, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
        k_and_q, v, beta, since_start, corrections, reads, until_end = inputs
        # One product reads the state, so that XLA need not copy it to update it.
        known, asked = jnp.split(_product(k_and_q, state), 2, -2)
        writes = _product(corrections, beta * (v - since_start * known))
        outputs = since_start * asked + _product(reads, writes)
        return since_start[..., -1:, :] * state + _product(until_end, writes), outputs

    k_and_q, reads, until_end = jnp.concatenate([k, q], -2), between * _product(q, k.mT), k.mT * between[..., -1:, :]
    return jax.lax.scan(chunk, state, (k_and_q, v, beta, since_start, corrections, reads, until_end))


def _unit_triangle_inverse(below: Float32[Array, "... size size"]) -> jax.Array:
    """Of a matrix with ones on its diagonal and these values below it, by doubling the blocks along the diagonal.

    A library's solver would not be part of a CUDA graph.
    """
    row, column = np.indices(below.shape[-2:])
    inverse = jnp.broadcast_to(jnp.eye(len(row), dtype=jnp.float32), below.shape)
    for level in range((len(row) - 1).bit_length()):
        joining = jnp.where((row > column) & ((row ^ column) >> level == 1), below, 0)
        inverse -= _product(_product(inverse, joining), inverse) if level else joining
    return inverse


recur = Operation[Recur]("recur", recur_in_chunks)
