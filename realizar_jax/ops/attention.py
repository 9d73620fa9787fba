"""Causal attention over a cache, with the head norms, the rotation and the cache update in the same call."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from realizar_jax.errors import InputError
from realizar_jax.ops.norm import rms_norm
from realizar_jax.ops.operation import Arrays, Operation, conform
from realizar_jax.ops.options import EXACT_REFERENCE, Options
from realizar_jax.weights.packed import static

CACHE_DTYPES = ("float32", "float16", "bfloat16")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Attend:
    """Gives each head's output, shaped like `q`, and the new `keys` and `values`."""

    row_fields: ClassVar[tuple[str, ...]] = ("q", "k", "v", "keys", "values", "slots", "cos", "sin")
    cache_fields: ClassVar[tuple[str, ...]] = ("keys", "values")

    q: Float32[Array, "batch tokens heads size"]
    k: Float32[Array, "batch tokens kv_heads size"]
    v: Float32[Array, "batch tokens kv_heads size"]
    keys: Float[Array, "batch kv_heads length size"]
    values: Float[Array, "batch kv_heads length size"]
    slots: Int32[Array, "batch tokens"]
    """A token is written to its slot and sees all slots up to it. Outside the cache it is skipped, and gives zeros."""
    cos: Float32[Array, "batch tokens pairs"] | None
    """Turns the first `2 * pairs` dimensions of each head. None turns nothing."""
    sin: Float32[Array, "batch tokens pairs"] | None
    q_norm: Float32[Array, " size"] | None = None
    k_norm: Float32[Array, " size"] | None = None
    epsilon: float = static(default=0.0)
    scale: float = static()
    """Multiplies the scores."""
    cap: float | None = static(default=None)
    """Scaled scores become `cap * tanh(score / cap)`."""
    window: int | None = static(default=None)
    """How many slots a token sees, its own included."""
    options: Options = static()

    def checked(self) -> Self:
        (batch, tokens), (heads, size), kv_heads = self.slots.shape, self.q.shape[-2:], self.k.shape[-2]
        new, cached = (batch, tokens, kv_heads, size), (batch, kv_heads, self.keys.shape[-2], size)
        if heads % kv_heads:
            raise InputError(f"{heads} heads do not divide among {kv_heads} key-value heads")
        if self.keys.dtype.name not in CACHE_DTYPES or self.values.dtype != self.keys.dtype:
            raise InputError(f"a cache cannot hold {self.keys.dtype} keys and {self.values.dtype} values")
        if self.window is not None and self.window < 1:
            raise InputError(f"a window must hold at least one token, not {self.window}")
        pairs = 0 if self.cos is None else self.cos.shape[-1]
        if (self.cos is None) != (self.sin is None) or 2 * pairs > size:
            raise InputError(f"cos and sin must both be given, for at most {size // 2} pairs, or neither")
        return replace(
            self,
            q=conform("q", self.q, (batch, tokens, heads, size)),
            k=conform("k", self.k, new),
            v=conform("v", self.v, new),
            keys=conform("the cache's keys", self.keys, cached, self.keys.dtype),
            values=conform("the cache's values", self.values, cached, self.keys.dtype),
            slots=conform("slots", self.slots, (batch, tokens), jnp.int32),
            cos=conform("cos", self.cos, (batch, tokens, pairs)),
            sin=conform("sin", self.sin, (batch, tokens, pairs)),
            q_norm=conform("q_norm", self.q_norm, (size,)),
            k_norm=conform("k_norm", self.k_norm, (size,)),
        )

    def exact(self) -> Self:
        # A NaN past the last token is masked in the scores, but would still reach their derivative.
        keys, values = jnp.nan_to_num(self.keys.astype(jnp.float32)), self.values.astype(jnp.float32)
        return replace(self, keys=keys, values=values, options=EXACT_REFERENCE)


def rope(x: Float32[Array, "batch tokens heads size"], cos: jax.Array | None, sin: jax.Array | None) -> jax.Array:
    """Rotate each head's dimension `i` with dimension `i + pairs`, for as many pairs as `cos` has."""
    if cos is None or sin is None:
        return x
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def _rotate_and_store(call: Attend) -> Arrays:
    """The rotated queries, and the cache with the new tokens in it."""
    q = call.q if call.q_norm is None else rms_norm(call.q, call.q_norm, call.epsilon)
    k = call.k if call.k_norm is None else rms_norm(call.k, call.k_norm, call.epsilon)
    rows = jnp.arange(len(call.slots))[:, None]

    def store(cache: jax.Array, new: jax.Array) -> jax.Array:
        return cache.at[rows, :, call.slots].set(new.astype(cache.dtype), mode="drop", wrap_negative_indices=False)

    return rope(q, call.cos, call.sin), store(call.keys, rope(k, call.cos, call.sin)), store(call.values, call.v)


def attend_unfused(call: Attend, products: DTypeLike = jnp.float32) -> Arrays:
    """The definition. A back end with tensor cores passes a narrower type for the operands of both products."""
    q, keys, values = _rotate_and_store(call)
    batch, tokens, heads, size = q.shape
    _, kv_heads, length, _ = keys.shape
    slots = jnp.where(call.slots < length, call.slots, -1)
    visible = jnp.arange(length) <= slots[..., None]
    if call.window is not None:
        visible &= jnp.arange(length) > slots[..., None] - call.window
    # What lies past the last token may be anything, and zero times NaN would spread it.
    filled_values = jnp.where(visible.any(1)[:, None, :, None], values, 0)

    def product(pattern: str, *operands: jax.Array) -> jax.Array:
        precision = "highest" if products == jnp.float32 else None
        narrowed = (operand.astype(products) for operand in operands)
        return jnp.einsum(pattern, *narrowed, precision=precision, preferred_element_type=jnp.float32)

    scores = product(
        "bthgd,bhsd->bhgts", q.reshape(batch, tokens, kv_heads, heads // kv_heads, size) * call.scale, keys
    )
    scores = soft_cap(scores, call.cap)
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min))
    mixed = product("bhgts,bhsd->bthgd", weights, filled_values).reshape(q.shape)
    return jnp.where(slots[..., None, None] >= 0, mixed, 0), keys, values


attend = Operation[Attend]("attend", attend_unfused)
