"""Causal attention over a cache, with the head norms, the rotation and the cache update in the same call."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Bool, Float32, Int32, Shaped

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.ops import storage
from realizar_jax.ops.attention_back import Mix, attend_forward
from realizar_jax.ops.backends import AttentionKind
from realizar_jax.ops.norm import rms_norm
from realizar_jax.ops.operation import Arrays, Operation, conform, jvp_where_moved
from realizar_jax.ops.options import EXACT_REFERENCE, Options
from realizar_jax.weights.packed import static

_TOKEN_FIELDS = ("q", "k", "v", "slots", "cos", "sin", "sink_cos", "sink_sin")
_SHARED_WITH_MIX = ("cos", "sin", "scale", "cap", "window", "options")
_KEYS_FOR_A_PROMPT, _KEYS_FOR_A_TOKEN = 512, 2048  # What the definition takes at a time.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Attend:
    """Gives each head's output, shaped like `q`, and the new `cache`."""

    cache_fields: ClassVar[tuple[str, ...]] = ("keys", "values", "key_scales", "value_scales")
    row_fields: ClassVar[tuple[str, ...]] = _TOKEN_FIELDS + cache_fields

    q: Float32[Array, "batch tokens heads size"]
    k: Float32[Array, "batch tokens kv_heads size"]
    v: Float32[Array, "batch tokens kv_heads size"]
    keys: Shaped[Array, "batch kv_heads length size"]
    values: Shaped[Array, "batch kv_heads length size"]
    key_scales: BFloat16[Array, "batch kv_heads length groups"] | None = None
    """For a cache of bytes."""
    value_scales: BFloat16[Array, "batch kv_heads length groups"] | None = None
    slots: Int32[Array, "batch tokens"]
    """A token is written to its slot and sees all slots up to it. Outside the cache it is skipped, and gives zeros."""
    cos: Float32[Array, "batch tokens pairs"] | None
    """Turns the first `2 * pairs` dimensions of each head. None turns nothing."""
    sin: Float32[Array, "batch tokens pairs"] | None
    sink_cos: Float32[Array, "batch tokens pairs"] | None = None
    """Turns the queries that meet the sinks."""
    sink_sin: Float32[Array, "batch tokens pairs"] | None = None
    q_norm: Float32[Array, " size"] | None = None
    k_norm: Float32[Array, " size"] | None = None
    epsilon: float = static(default=0.0)
    scale: float = static()
    """Multiplies the scores."""
    cap: float | None = static(default=None)
    """Scaled scores become `cap * tanh(score / cap)`."""
    window: int | None = static(default=None)
    """How many slots a token sees, its own included."""
    ring: bool = static(default=False)
    """Whether slots wrap round the cache. A row's slots must then follow one another."""
    sinks: int = static(default=0)
    """How many of a ring's first slots every token sees as well."""
    differentiable: bool = static(default=False)
    """Reverse mode needs a loop of fixed length."""
    options: Options = static()

    @property
    def mapped_axes(self) -> int:
        return self.keys.ndim - 4

    @property
    def cache(self) -> Arrays:
        return tuple(array for name in self.cache_fields if (array := getattr(self, name)) is not None)

    def with_cache(self, arrays: Arrays) -> Self:
        changes: dict[str, Any] = dict(zip(self.cache_fields, arrays, strict=False))
        return replace(self, **changes)

    @property
    def kind(self) -> AttentionKind:
        pairs = 0 if self.cos is None else self.cos.shape[-1]
        return AttentionKind(self.q.shape[-1], self.keys.dtype, pairs, self.options)

    @property
    def most_tokens(self) -> int:
        """How many a ring can take at once, without the last overwriting what the first sees."""
        return self.keys.shape[-2] - storage.whole_blocks(self.sinks) - (self.window or 0) + 1

    def checked(self) -> Self:
        (batch, tokens), (heads, size), kv_heads = self.slots.shape, self.q.shape[-2:], self.k.shape[-2]
        new, cached = (batch, tokens, kv_heads, size), (batch, kv_heads, self.keys.shape[-2], size)
        if heads % kv_heads:
            raise InputError(f"{heads} heads do not divide among {kv_heads} key-value heads")
        self._check_cache()
        pairs = 0 if self.cos is None else self.cos.shape[-1]
        tables = {name: getattr(self, name) for name in ("cos", "sin", "sink_cos", "sink_sin")}
        given = [table is not None for table in tables.values()]
        if given != [given[0]] * 2 + [given[0] and self.sinks > 0] * 2 or 2 * pairs > size:
            raise InputError(f"cos and sin must both be given, for at most {size // 2} pairs, or neither")
        scales = (*cached[:-1], size // storage.byte_group(size))
        return replace(
            self,
            q=conform("q", self.q, (batch, tokens, heads, size)),
            k=conform("k", self.k, new),
            v=conform("v", self.v, new),
            keys=conform("the cache's keys", self.keys, cached, self.keys.dtype),
            values=conform("the cache's values", self.values, cached, self.keys.dtype),
            key_scales=conform("the cache's scales", self.key_scales, scales, storage.SCALE_DTYPE),
            value_scales=conform("the cache's scales", self.value_scales, scales, storage.SCALE_DTYPE),
            slots=conform("slots", self.slots, (batch, tokens), jnp.int32),
            q_norm=conform("q_norm", self.q_norm, (size,)),
            k_norm=conform("k_norm", self.k_norm, (size,)),
            **{name: conform(name, table, (batch, tokens, pairs)) for name, table in tables.items()},
        )

    def _check_cache(self) -> None:
        dtype, length = self.keys.dtype, self.keys.shape[-2]
        if dtype.name not in storage.CACHE_DTYPES or self.values.dtype != dtype:
            raise InputError(f"a cache cannot hold {dtype} keys and {self.values.dtype} values")
        if len(self.cache) != (4 if dtype == jnp.int8 else 2):
            raise InputError("a cache of int8 needs scales for its keys and values, and no other cache has any")
        if self.window is not None and self.window < 1:
            raise InputError(f"a window must hold at least one token, not {self.window}")
        if self.ring and (self.window is None or length % storage.BLOCK or self.most_tokens < 1):
            raise InputError(f"a cache of {length} is no ring for a window of {self.window} and {self.sinks} sinks")
        if self.sinks < 0 or (self.sinks and not self.ring):
            raise InputError(f"this cache cannot have {self.sinks} sinks")

    def exact(self) -> Self:
        if self.key_scales is not None:
            raise UnsupportedError("an int8 cache has no derivative: make it with init_cache(..., dtype='float32')")
        # A NaN past the last token is masked in the scores, but would still reach their derivative.
        keys, values = jnp.nan_to_num(self.keys.astype(jnp.float32)), self.values.astype(jnp.float32)
        return replace(self, keys=keys, values=values, differentiable=True, options=EXACT_REFERENCE)


def rope(x: Float32[Array, "batch tokens heads size"], cos: jax.Array | None, sin: jax.Array | None) -> jax.Array:
    """Rotate each head's dimension `i` with dimension `i + pairs`, for as many pairs as `cos` has."""
    if cos is None or sin is None:
        return x
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


class _Softmax(NamedTuple):
    """Over the keys so far: the largest score, the sum of `exp(score - peak)`, and that of those times the values."""

    peak: jax.Array
    total: jax.Array
    mixed: jax.Array


def attend_unfused(call: Attend) -> Arrays:
    """The definition."""
    call = prepared(call)
    return mixed_in_blocks(call), *call.cache


def prepared(call: Attend) -> Attend:
    """With the queries normed, the tokens stored, and -1 for each slot outside the cache."""
    slots = call.slots if call.ring else jnp.where(call.slots < call.keys.shape[2], call.slots, -1)
    q = call.q if call.q_norm is None else rms_norm(call.q, call.q_norm, call.epsilon)
    return with_tokens_stored(replace(call, q=q, q_norm=None, slots=slots))


def mixed_in_blocks(call: Attend, products: DTypeLike = jnp.float32, keys_at_once: int | None = None) -> jax.Array:
    """Each head's output for a prepared call, with `products` of this type."""
    (batch, tokens, _, size), (_, kv_heads, length, _), q, slots = call.q.shape, call.keys.shape, call.q, call.slots
    queries, sink_queries = (
        rope(q, *turn).reshape(batch, tokens, kv_heads, -1, size).transpose(0, 2, 3, 1, 4) * call.scale
        for turn in ((call.cos, call.sin), (call.sink_cos, call.sink_sin))
    )
    zeros = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    softmax = _Softmax(zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(queries))
    if call.sinks:
        softmax = _absorb(call, products, softmax, sink_queries, 0, call.sinks, jnp.zeros_like(slots))

    count = min(length, keys_at_once or (_KEYS_FOR_A_TOKEN if tokens == 1 else _KEYS_FOR_A_PROMPT))
    oldest = oldest_slots(call)

    def absorb(block: Any, softmax: _Softmax) -> _Softmax:
        return _absorb(call, products, softmax, queries, block * count, count, oldest)

    blocks = -(-length // count)
    if blocks == 1:
        softmax = absorb(0, softmax)
    elif call.differentiable:
        softmax = jax.lax.fori_loop(0, blocks, jax.checkpoint(absorb), softmax)
    else:
        first = 0 if call.ring else jnp.where(slots >= 0, oldest, length).min() // count
        softmax = jax.lax.fori_loop(first, jnp.minimum(slots.max() // count + 1, blocks), absorb, softmax)
    mixed = (softmax.mixed / jnp.where(softmax.total == 0, 1, softmax.total)).transpose(0, 3, 1, 2, 4)
    return jnp.where(slots[..., None, None] >= 0, mixed.reshape(q.shape), 0)


def oldest_slots(call: Attend) -> jax.Array:
    """The first that each token sees, apart from the sinks."""
    return jnp.zeros_like(call.slots) if call.window is None else jnp.maximum(call.slots - call.window + 1, call.sinks)


def visible_places(call: Attend, places: jax.Array, oldest: jax.Array) -> Bool[Array, "batch tokens places"]:
    """Each token sees the slots from its `oldest` to its own."""
    held = places
    if call.ring:
        held = storage.slot_at(places, call.slots.max(-1)[:, None, None], call.keys.shape[2], call.sinks)
    return (held >= oldest[..., None]) & (held <= call.slots[..., None])


def with_tokens_stored(call: Attend) -> Attend:
    k = call.k if call.k_norm is None else rms_norm(call.k, call.k_norm, call.epsilon)
    new: Arrays = (rope(k, call.cos, call.sin), call.v)
    if call.key_scales is not None:
        codes, scales = zip(*map(storage.to_bytes, new), strict=True)
        new = codes + scales
    # With an index for each head, a GPU stores a single token in one kernel and not three.
    rows, _, heads = np.ogrid[tuple(map(slice, k.shape[:3]))]
    places = storage.place_of(call.slots, call.keys.shape[2], call.sinks) if call.ring else call.slots

    def store(cache: jax.Array, new: jax.Array) -> jax.Array:
        chosen = cache.at[rows, heads, places[..., None]]
        return chosen.set(new.astype(cache.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False)

    return call.with_cache(tuple(map(store, call.cache, new)))


def _absorb(
    call: Attend, products: DTypeLike, softmax: _Softmax, queries: jax.Array, start: Any, count: int, oldest: jax.Array
) -> _Softmax:
    """Take in `count` places of the cache."""
    length = call.keys.shape[2]
    first = jnp.minimum(start, length - count)  # The last block overlaps the one before it.
    keys, values, *scales = (jax.lax.dynamic_slice_in_dim(array, first, count, 2) for array in call.cache)
    if scales:
        keys, values = map(storage.from_bytes, (keys, values), scales)
    places = first + jnp.arange(count)
    visible = (places >= start) & visible_places(call, places, oldest)
    # What no token sees may be anything, and zero times NaN would spread it.
    values = jnp.where(visible.any(1)[:, None, :, None], values, 0)

    def product(pattern: str, *operands: jax.Array) -> jax.Array:
        precision = "highest" if products == jnp.float32 else None
        narrowed = (operand.astype(products) for operand in operands)
        return jnp.einsum(pattern, *narrowed, precision=precision, preferred_element_type=jnp.float32)

    scores = jnp.where(
        visible[:, None, None], soft_cap(product("bhgtd,bhsd->bhgts", queries, keys), call.cap), -jnp.inf
    )
    peak = jax.lax.stop_gradient(jnp.maximum(softmax.peak, scores.max(-1, keepdims=True)))
    weights, decay = jnp.exp(scores - peak), jnp.exp(softmax.peak - peak)
    mixed = softmax.mixed * decay + product("bhgts,bhsd->bhgtd", weights, values)
    return _Softmax(peak, softmax.total * decay + weights.sum(-1, keepdims=True), mixed)


def _mix(call: Mix) -> jax.Array:
    given: dict[str, Any] = {name: getattr(call, name) for name in ("q", "keys", "values", "slots", *_SHARED_WITH_MIX)}
    given |= dict.fromkeys(("k", "v"))  # They are in the cache already.
    return mixed_in_blocks(Attend(**given, differentiable=True))


def _derivative(call: Attend, moved: Attend) -> tuple[Arrays, Arrays] | None:
    """The norms and the cache update are left to XLA, and the rest is one linear operation."""
    if call.ring or moved.cos is not None or moved.sin is not None:
        return None

    def before_scores(call: Attend) -> tuple[Arrays, jax.Array]:
        call = prepared(call.exact())
        return (call.q, call.keys, call.values), call.slots

    ((q, keys, values), slots), (slopes, _) = jvp_where_moved(before_scores, call, moved)
    shared = {name: getattr(call, name) for name in _SHARED_WITH_MIX}
    mix = Mix(q=q, keys=keys, values=values, slots=slots, slopes=slopes, definition=_mix, **shared)
    return _attend(call), (*attend_forward(mix), *slopes[1:])


_attend = Operation[Attend]("attend", attend_unfused, derivative=_derivative)


def attend(call: Attend) -> Arrays:
    """A ring takes a long run of tokens in pieces."""
    call, tokens = call.checked(), call.slots.shape[1]
    if not call.ring or tokens <= call.most_tokens:
        return _attend(call)
    count = -(-tokens // call.most_tokens)

    def in_pieces(array: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, -tokens % count)] + [(0, 0)] * (array.ndim - 2)
        return (
            jnp.pad(array, padding, constant_values=-1).reshape(len(array), count, -1, *array.shape[2:]).swapaxes(0, 1)
        )

    def attend_piece(cache: Arrays, piece: dict[str, Any]) -> tuple[Arrays, jax.Array]:
        mixed, *updated = _attend(replace(call.with_cache(cache), **piece))
        return tuple(updated), mixed

    pieces = jax.tree.map(in_pieces, {name: getattr(call, name) for name in _TOKEN_FIELDS})
    cache, mixed = jax.lax.scan(attend_piece, call.cache, pieces)
    return jax.lax.collapse(mixed.swapaxes(0, 1), 1, 3)[:, :tokens], *cache
