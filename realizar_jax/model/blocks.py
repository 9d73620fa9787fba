"""The pure functions that `forward` is made of. Activations are float32 `[batch, tokens, width]`."""

from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.model.cache_layers import AttentionCache, ByteKeysValues, KeysValues, LayerCache, Recurrent
from realizar_jax.model.context import Context, Rotation, context
from realizar_jax.model.layers import Attention, Delta, Experts, Half, Layer, Mlp
from realizar_jax.model.model import Model
from realizar_jax.ops import Attend, Project, Recur, attend, layer_norm, project, recur, rms_norm, rope, soft_cap
from realizar_jax.ops.sums import ordered_sum
from realizar_jax.weights.packed import Weight, as_float32, take_rows

__all__ = [
    "Context",
    "add_positions",
    "attention",
    "context",
    "delta",
    "embed",
    "experts",
    "head",
    "layer",
    "layer_norm",
    "linear",
    "mlp",
    "rms_norm",
    "rope",
]

Hidden = Float32[Array, "batch tokens width"]


def embed(model: Model, tokens: Int32[Array, "batch tokens"]) -> Hidden:
    """An id outside the vocabulary gives NaN, since nothing can raise under jit."""
    x = _look_up(model.embedding, tokens)
    return x * model.config.width**0.5 if model.config.scaled_embeddings else x


def add_positions(model: Model, x: Hidden, context: Context) -> Hidden:
    """Learned positions, in a model that has them. One past the last gives NaN."""
    table = model.position_embedding
    return x if table is None else x + _look_up(table, jnp.where(context.real, context.positions, 0))


def linear(
    weight: Weight, x: jax.Array, context: Context, *, bias: jax.Array | None = None, residual: jax.Array | None = None
) -> jax.Array:
    """`x @ weight.T + bias + residual`, for a packed or a dense weight."""
    call = Project(
        x=x, weights=(weight,), biases=(bias,), residual=residual, real=context.real, options=context.options
    )
    return project(call)[0]


def attention(weights: Attention, x: Hidden, cached: AttentionCache, context: Context) -> tuple[Hidden, AttentionCache]:
    """The first half of a layer, `x + attention(norm(x))`, and the layer's cache with these tokens in it."""
    config, span, room = context.config, context.layout.span(weights.window), cached[0].shape[-2]
    projected = project(_after_norm(weights, x, context, "q", "k", "v", "gate"))
    q, k, v = (heads.reshape(*x.shape[:2], -1, config.head_size) for heads in projected[:3])
    rotation = context.rotation if weights.window is None else context.sliding_rotation
    ring, kind = span.ring and room == span.room, KeysValues if len(cached) == 2 else ByteKeysValues
    mixed, *updated = attend(
        Attend(
            q=q,
            k=k,
            v=v,
            q_norm=weights.q_norm,
            k_norm=weights.k_norm,
            **kind(*cached)._asdict(),
            slots=context.slots,
            **(rotation if span.sinks else Rotation(*rotation[:2]))._asdict(),
            epsilon=config.norm_epsilon,
            scale=weights.scale,
            cap=config.score_cap,
            window=span.window if span.window and span.window < room else None,
            ring=ring,
            sinks=span.sinks,
            options=context.options,
        )
    )
    mixed = jax.lax.collapse(mixed, 2)
    if weights.gate is not None:
        mixed *= jax.nn.sigmoid(projected[3])
    return _rejoin(weights, weights.out, weights.out_bias, mixed, x, context), kind(*updated)


def delta(weights: Delta, x: Hidden, cached: Recurrent, context: Context) -> tuple[Hidden, Recurrent]:
    """Gated DeltaNet in the place of attention, `x + delta(norm(x))`, and the layer's state after these tokens."""
    qkv, gate, alpha, beta = project(_after_norm(weights, x, context, "qkv", "gate", "alpha", "beta"))
    mixed, recent, state = recur(
        Recur(
            qkv=qkv,
            gate=gate.reshape(*alpha.shape, -1),
            alpha=alpha,
            beta=beta,
            real=context.real,
            recent=cached.recent,
            state=cached.state,
            conv=as_float32(weights.conv),
            decay=weights.decay,
            dt_bias=weights.dt_bias,
            norm=weights.out_norm,
            epsilon=context.config.norm_epsilon,
            options=context.options,
        )
    )
    return _rejoin(weights, weights.out, None, jax.lax.collapse(mixed, 2), x, context), Recurrent(recent, state)


def mlp(weights: Mlp, x: Hidden, context: Context, *, residual: Hidden | None = None) -> Hidden:
    """The second half of a layer, `x + mlp(norm(x))`, or `residual + mlp(norm(x))`."""
    call = _after_norm(weights, x, context, "gate", "up")
    (hidden,) = project(replace(call, activation=context.config.activation))
    return _rejoin(weights, weights.down, weights.down_bias, hidden, x if residual is None else residual, context)


def experts(weights: Experts, x: Hidden, context: Context) -> Hidden:
    """A mixture of experts in the place of the MLP, `x + experts(norm(x))`. A token meets only those it chooses."""
    config, count = context.config, context.config.active_experts
    scores, *shared_score = project(_after_norm(weights, x, context, "router", "shared_router"))
    best, chosen = jax.lax.top_k(scores, count)
    rivals = best if config.normalized_routing else scores
    shares = jnp.exp(best - best[..., :1]) / ordered_sum(jnp.exp(rivals - best[..., :1]))

    # Each token appears once for each of its experts.
    call = _after_norm(weights, jnp.repeat(x, count, 1), context, "gate", "up")
    routed: dict[str, Any] = {"real": jnp.repeat(context.real, count, 1), "choice": jax.lax.collapse(chosen, 1)}
    (hidden,) = project(replace(call, activation=config.activation, **routed))
    (outputs,) = project(Project(x=hidden, weights=(weights.down,), biases=(None,), options=context.options, **routed))
    mixed = sum(jnp.unstack(outputs.reshape(*shares.shape, -1) * shares[..., None], axis=2))

    if weights.shared_down is not None:
        call = _after_norm(weights, x, context, "shared_gate", "shared_up")
        (hidden,) = project(replace(call, activation=config.activation))
        mixed += jax.nn.sigmoid(shared_score[0]) * linear(weights.shared_down, hidden, context)
    return jnp.where(context.real[..., None], x + mixed, 0)


def layer(
    weights: Layer, x: Hidden, cached: LayerCache, context: Context, *, only: Int32[Array, " batch"] | None = None
) -> tuple[Hidden, LayerCache]:
    """With `only`, every token reaches the cache, but the result is `[batch, 1, width]`: that one token of each row."""
    first: Half
    if weights.delta is not None:
        mixed, cached = delta(first := weights.delta, x, Recurrent(*cached), context)
    else:
        mixed, cached = attention(first := cast(Attention, weights.attention), x, cast(AttentionCache, cached), context)
    if only is not None:
        x, mixed, context = jax.tree.map(lambda array: array[jnp.arange(len(only)), only][:, None], (x, mixed, context))
    if weights.experts is not None:
        return experts(weights.experts, mixed, context), cached
    second = cast(Mlp, weights.mlp)
    if context.config.parallel:
        return mlp(replace(second, norm=first.norm, norm_bias=first.norm_bias), x, context, residual=mixed), cached
    return mlp(second, mixed, context), cached


def head(model: Model, x: Hidden, mask: Bool[Array, "batch tokens"]) -> Float32[Array, "batch tokens vocab"]:
    """The final norm, the output matrix and any soft cap."""
    call = Project(
        x=x,
        norm=model.final_norm,
        norm_bias=model.final_norm_bias,
        weights=(model.output_head,),
        biases=(model.head_bias,),
        real=mask,
        epsilon=model.config.norm_epsilon,
        options=model.options,
    )
    return soft_cap(project(call)[0], model.config.logit_cap)


def _look_up(table: Weight, indices: jax.Array) -> Hidden:
    rows, width = table.shape
    indices = indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)  # Or `rows` would wrap.
    known = (indices >= 0) & (indices < rows)
    found = take_rows(table, jnp.where(known, indices, 0).astype(jnp.int32).ravel())
    return jnp.where(known[..., None], found.reshape(*indices.shape, width), jnp.nan)


def _after_norm(half: Half, x: Hidden, context: Context, *names: str) -> Project:
    """The half's norm, followed by whichever of these matrices it has, with their biases."""
    present = [name for name in names if getattr(half, name) is not None]
    return Project(
        x=x,
        norm=half.norm,
        norm_bias=half.norm_bias,
        weights=tuple(getattr(half, name) for name in present),
        biases=tuple(getattr(half, f"{name}_bias", None) for name in present),
        real=context.real,
        epsilon=context.config.norm_epsilon,
        options=context.options,
    )


def _rejoin(
    half: Half, weight: Weight, bias: jax.Array | None, hidden: jax.Array, residual: Hidden, context: Context
) -> Hidden:
    """A half's last matrix, and the sum with the residual."""
    if half.post_norm is None:
        return linear(weight, hidden, context, bias=bias, residual=residual)
    normed = rms_norm(
        linear(weight, hidden, context, bias=bias), half.post_norm, context.config.norm_epsilon, ordered=True
    )
    return jnp.where(context.real[..., None], residual + normed, 0)
