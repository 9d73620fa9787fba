"""The kernel behind `attend`: store the new keys and values, then attend in blocks with a running softmax.

It reads only the blocks that some token sees, once for all the heads that share them. Each *segment* of the cache has
a softmax of its own, and these are merged in order, so that threads can share a long cache. Blocks and segments start
at fixed slots, so a token's result is the same whether it arrives alone or in a prompt, on any number of threads.
"""

import jax
import jax.numpy as jnp
from llvmlite import ir

from realizar_jax.ops.attention import Attend
from realizar_jax.ops.cpu import library
from realizar_jax.ops.cpu.attention_call import Buffers, Variant, normed, place_of, rotated, slot_of
from realizar_jax.ops.cpu.attention_task import LARGEST_TILE, SEGMENT, Task
from realizar_jax.ops.cpu.emit import F32, I32, I64, Value, Variable, ceil_div
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.pool import link_pool, parallel, thread_limit
from realizar_jax.ops.cpu.softmaxes import Softmaxes
from realizar_jax.ops.cpu.stored_heads import StoredHeads
from realizar_jax.ops.cpu.xla_abi import Handler
from realizar_jax.ops.operation import Arrays

HEAD_SIZES = range(16, 513, 16)
_TASKS_FOR_A_THREAD = 4  # With this many heads each, threads finish about together.


def attend_blocks(call: Attend, isa: InstructionSet) -> Arrays:
    batch, tokens, heads, size = call.q.shape
    queries, cached_heads = tokens * heads // call.k.shape[2], batch * call.k.shape[2]
    tile = ceil_div(queries, ceil_div(queries, LARGEST_TILE)) if tokens == 1 else LARGEST_TILE
    variant = Variant(
        size=size,
        dtype=call.keys.dtype.name,
        tile=tile,
        pairs=0 if call.cos is None else call.cos.shape[-1],
        cap=call.cap,
        window=call.window,
        q_epsilon=None if call.q_norm is None else call.epsilon,
        k_epsilon=None if call.k_norm is None else call.epsilon,
        ring=call.ring,
        sinks=call.sinks,
        one_token=tokens == 1,
        most_tiles=32 if thread_limit() <= 8 else 8,  # Each task turns the keys again, but many threads need many.
    )
    name = library.register(write_attend, isa, link_pool(isa), variant)
    few_tasks = queries <= variant.queries_per_task and cached_heads < _TASKS_FOR_A_THREAD * thread_limit()
    # A window in a ring need not begin where a segment does.
    segments = ceil_div(call.keys.shape[-2], SEGMENT) + call.ring if few_tasks and not call.sinks else 1
    rows = ceil_div(queries, tile) * tile if segments > 1 else 1
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (call.q, *call.cache)]
    types.append(jax.ShapeDtypeStruct((segments, cached_heads, rows, Softmaxes.row_bytes(size)), jnp.uint8))
    # The scale is an argument, since in some models each layer has its own.
    arguments = (*call.cache, call.q, call.k, call.v, call.slots, jnp.float32(call.scale))
    optional = jax.tree.leaves((call.cos, call.sin, call.sink_cos, call.sink_sin, call.q_norm, call.k_norm))
    aliases = {index: index + 1 for index in range(len(call.cache))}
    return tuple(jax.ffi.ffi_call(name, types, input_output_aliases=aliases)(*arguments, *optional)[:-1])


def write_attend(module: ir.Module, name: str, isa: InstructionSet, pool: str, variant: Variant) -> None:
    code, scaled = Handler(module, name), variant.dtype == "int8"
    cache, *_, q = (code.next_argument() for _ in range(5 if scaled else 3))
    k, v, slots, scale = (code.next_argument().data for _ in range(4))
    turn, sink_turn = (
        (code.next_argument().data, code.next_argument().data) if present else None
        for present in (variant.pairs, variant.pairs and variant.sinks)
    )
    q_norm, k_norm = (None if e is None else code.next_argument().data for e in (variant.q_epsilon, variant.k_epsilon))
    mixed, *stored = (code.next_result().data for _ in range(3))
    keys, values = (
        StoredHeads(data, code.next_result().data if scaled else None, variant.size, variant.dtype) for data in stored
    )
    shared, last_slot = code.next_result(), Variable(code.value(0))
    with code.loop(q.size(0) * q.size(1)) as token:
        last_slot.value = last_slot.value.maximum((slots + 4 * token).load(I32).to(I64))
    parts = shared.size(0).minimum(last_slot.value // SEGMENT + 1)
    sizes = (q.size(0), q.size(1), q.size(2), cache.size(-3), cache.size(-2))
    buffers = Buffers(
        q.data,
        k,
        v,
        slots,
        scale.load(F32),
        turn,
        sink_turn,
        q_norm,
        k_norm,
        mixed,
        keys,
        values,
        *sizes,
        shared.data,
        parts,
    )

    with parallel(code, pool, buffers.batch * buffers.tokens, buffers) as (token, inside):
        _store_token(inside, variant, token)
    runs = ceil_div(buffers.tokens * buffers.heads // buffers.kv_heads, variant.queries_per_task)
    heads = buffers.batch * buffers.kv_heads
    with parallel(code, pool, runs * heads * parts, buffers) as (task, inside):
        Task(inside, variant, isa, task // inside.parts).attend(task % inside.parts)
    with code.when(parts > 1), parallel(code, pool, heads, buffers) as (task, inside):
        Task(inside, variant, isa, task).merge_parts()
    code.succeed()


def _store_token(buffers: Buffers, variant: Variant, token: Value) -> None:
    code, size = token.code, variant.size
    slot, inside = slot_of(buffers, variant, token)
    with code.when(inside), code.loop(buffers.kv_heads) as head:
        source = 4 * size * (token * buffers.kv_heads + head)
        place = (token // buffers.tokens * buffers.kv_heads + head) * buffers.length + place_of(buffers, variant, slot)
        key = normed(buffers.k + source, size, buffers.k_norm, variant.k_epsilon)
        buffers.keys.at(place).store(rotated(key, buffers.turn, variant.pairs, token))
        buffers.values.at(place).store((buffers.v + source).load(F32, size))
