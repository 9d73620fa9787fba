"""Attention with its weights laid bare. The kernels and the definition never hold them all at once."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from realizar_jax.ops import storage
from realizar_jax.ops.attention import Attend, soft_cap, with_tokens_stored

type Heads = Float32[Array, "batch tokens heads size"]
type AttentionWeights = Float32[Array, "batch tokens heads keys"]


def in_a_line(call: Attend, q: Heads, k: Heads, length: int) -> Attend:
    """The call with its `q` and `k` normed and turned, and with its tokens in a float32 cache of `length` slots."""
    keys, values = (
        call.cache[:2] if call.key_scales is None else map(storage.from_bytes, call.cache[:2], call.cache[2:])
    )
    if call.ring:  # The slots that it has overwritten are out of every window.
        places = storage.place_of(jnp.arange(length), keys.shape[2], call.sinks)
        keys, values = keys[:, :, places], values[:, :, places]
    # What lies past a row's tokens may be anything, and zero times NaN would spread it.
    held = (jnp.arange(length) <= call.slots.max(-1, keepdims=True))[:, None, :, None]

    def as_stored(x: jax.Array) -> jax.Array:
        rounded = x.astype(call.keys.dtype) if call.key_scales is None else storage.from_bytes(*storage.to_bytes(x))
        return x + jax.lax.stop_gradient(rounded - x)

    plain = replace(call, q=q, k=as_stored(k), v=as_stored(call.v), k_norm=None, cos=None, sin=None, ring=False)
    keys, values = (jnp.where(held, array, 0).astype(jnp.float32) for array in (keys, values))
    return with_tokens_stored(replace(plain, keys=keys, values=values, key_scales=None, value_scales=None))


def visible_keys(line: Attend) -> Bool[Array, "batch tokens 1 keys"]:
    distance = jnp.maximum(line.slots, 0)[..., None, None] - jnp.arange(line.keys.shape[2])
    return (distance >= 0) & (distance < (line.window or line.keys.shape[2]))


def attention_weights(line: Attend) -> AttentionWeights:
    scores = jnp.einsum("bthgd,bhsd->bthgs", _grouped(line.q * line.scale, line), line.keys, precision="highest")
    weights = jax.nn.softmax(
        jnp.where(visible_keys(line), soft_cap(jax.lax.collapse(scores, 2, 4), line.cap), -jnp.inf)
    )
    return jnp.where(line.slots[..., None, None] >= 0, weights, 0)


def mix_values(line: Attend, weights: AttentionWeights) -> Heads:
    mixed = jnp.einsum("bthgs,bhsd->bthgd", _grouped(weights, line), line.values, precision="highest")
    return jax.lax.collapse(mixed, 2, 4)


def _grouped(x: jax.Array, line: Attend) -> jax.Array:
    return x.reshape(*x.shape[:2], line.keys.shape[1], -1, x.shape[-1])
