"""Attention on any card: XLA for a few tokens, and cuDNN for a prompt."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from realizar_jax.ops import storage
from realizar_jax.ops.attention import Attend, mixed_in_blocks, oldest_slots, prepared, rope, visible_places
from realizar_jax.ops.operation import Arrays

_SHORTEST_REACH = 2048
_GROWTH = 4
_VALUES_AT_ONCE = 1 << 24  # XLA stores a masked or widened copy of what it takes in.
_FEW_TOKENS = 16  # Up to this many a row cost less than the copy of the cache that cuDNN needs.
_MOST_MASK_BYTES = 1 << 30
# cuDNN's call can be partitioned, so JAX lowers it only where it knows that there is one device.
_ONE_DEVICE = jax.sharding.AbstractMesh((1,), ("card",))


@functools.cache
def largest_cudnn_head() -> int:
    """Flash attention came with Ampere."""
    oldest = min(float(getattr(device, "compute_capability", 0)) for device in jax.local_devices())
    return 256 if oldest >= 9 else 128 if oldest >= 8 else 0


def attend(call: Attend) -> Arrays:
    call = prepared(call)
    # Products in float16, like the cache, never widen it.
    products = jnp.float16 if call.keys.dtype == jnp.float16 and call.options.precision == "fast" else jnp.float32
    if call.slots.shape[1] <= _FEW_TOKENS:
        return _mixed_at_once(call, products), *call.cache
    if products == jnp.float16 and _suits_cudnn(call):
        return _flash(call), *call.cache
    return mixed_in_blocks(call, products), *call.cache


def _mixed_at_once(call: Attend, products: DTypeLike) -> jax.Array:
    """From the shortest of a few beginnings of the cache that has every filled slot.

    Only past those is there a loop. In a user's own program, the host must be asked after each of its rounds.
    """
    length = call.keys.shape[2]
    most = min(length, max(_VALUES_AT_ONCE * length // call.keys.size, storage.BLOCK))
    reaches = [length] if most == length or call.ring else [most, length]
    while not call.ring and reaches[0] > _SHORTEST_REACH:
        reaches.insert(0, -(-reaches[0] // _GROWTH))

    def within(reach: int) -> jax.Array:
        return mixed_in_blocks(call.with_cache(tuple(x[:, :, :reach] for x in call.cache)), products, most)

    index = sum(jnp.int32(call.slots.max() >= reach) for reach in reaches[:-1])
    return jax.lax.switch(index, [functools.partial(within, reach) for reach in reaches])


def _suits_cudnn(call: Attend) -> bool:
    size, length = call.q.shape[-1], call.keys.shape[2]
    fits = size % 8 == 0 and size <= largest_cudnn_head() and 2 * call.slots.size * length <= _MOST_MASK_BYTES
    mesh = jax.sharding.get_abstract_mesh()
    return fits and call.cap is None and not call.sinks and (mesh.empty or mesh.are_all_axes_manual)


def _flash(call: Attend) -> jax.Array:
    length = call.keys.shape[2]
    visible = visible_places(call, jnp.arange(length), oldest_slots(call))
    # The mask is added to the scores, which does not hide a NaN in a place that no token sees.
    seen = visible.any(1)[:, None, :, None]
    keys, values = (jnp.where(seen, array, 0).swapaxes(1, 2) for array in call.cache)
    queries = (rope(call.q, call.cos, call.sin) * call.scale).astype(jnp.float16)
    filled = (call.slots.max(-1) + 1).clip(1, length)

    def by_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, filled: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, scale=1.0, key_value_seq_lengths=filled, implementation="cudnn"
        )

    alone = jax.shard_map(by_cudnn, mesh=_ONE_DEVICE, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    mixed = (alone if jax.sharding.get_abstract_mesh().empty else by_cudnn)(
        queries, keys, values, visible[:, None], filled
    )
    return jnp.where(call.slots[..., None, None] >= 0, mixed.astype(jnp.float32), 0)
