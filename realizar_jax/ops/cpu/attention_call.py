"""What the parts of the attention kernel share: what is fixed, the buffers, and how a head is prepared."""

from dataclasses import dataclass
from typing import NamedTuple

from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.emit import F32, I32, I64, Value
from realizar_jax.ops.cpu.stored_heads import StoredHeads
from realizar_jax.ops.storage import whole_blocks

_QUERY_BYTES = 64 << 10  # The queries of one task. They are on the stack, as are their results.


@dataclass(frozen=True, kw_only=True)
class Variant:
    size: int
    dtype: str
    tile: int
    pairs: int
    cap: float | None
    window: int | None
    q_epsilon: float | None
    k_epsilon: float | None
    ring: bool
    sinks: int
    one_token: bool
    most_tiles: int
    """In one task."""

    @property
    def queries_per_task(self) -> int:
        return self.tile * min(self.most_tiles, _QUERY_BYTES // (4 * self.size * self.tile))


type Turn = tuple[Value, Value] | None
"""Tables of cosines and sines."""


class Buffers(NamedTuple):
    q: Value
    k: Value
    v: Value
    slots: Value
    scale: Value
    turn: Turn
    sink_turn: Turn
    q_norm: Value | None
    k_norm: Value | None
    mixed: Value
    keys: StoredHeads
    values: StoredHeads
    batch: Value
    tokens: Value
    heads: Value
    kv_heads: Value
    length: Value
    shared: Value
    """Room for the softmax of each query and segment, where segments are tasks."""
    parts: Value
    """How many tasks share the segments of one head."""


def slot_of(buffers: Buffers, variant: Variant, token: Value) -> tuple[Value, Value]:
    """A token's slot, and whether that is in the cache."""
    slot = (buffers.slots + 4 * token).load(I32).to(I64)
    return slot, slot >= 0 if variant.ring else (slot >= 0) & (slot < buffers.length)


def place_of(buffers: Buffers, variant: Variant, slot: Value) -> Value:
    fixed = whole_blocks(variant.sinks)
    return (slot < fixed).select(slot, fixed + (slot - fixed) % (buffers.length - fixed)) if variant.ring else slot


def normed(head: Value, size: int, norm: Value | None, epsilon: float | None) -> Value:
    x = head.load(F32, size)
    if norm is None or epsilon is None:
        return x
    return x * maths.inverse_rms(x * x, x.code.value(size), epsilon) * norm.load(F32, size)


def rotated(x: Value, turn: Turn, pairs: int, token: Value) -> Value:
    if turn is None:
        return x
    size = x.lanes
    cos, sin = (
        (table + 4 * pairs * token).load(F32, pairs).splat(max(pairs, 2)).shuffle([i % pairs for i in range(size)])
        for table in turn
    )
    partners = x.shuffle([size + i + pairs if i < pairs else i - pairs for i in range(size)], -x)
    return (x * cos + partners * sin).shuffle([i if i < 2 * pairs else size + i for i in range(size)], x)
