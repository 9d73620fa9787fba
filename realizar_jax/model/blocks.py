"""The pure functions that `forward` is made of. Activations are float32 `[batch, tokens, width]`.

`taps(name, x)` marks a site: it gives `x` after any edits, and keeps it if it is captured.
"""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.model.cache_layers import AttentionCache, ByteKeysValues, KeysValues, LayerCache, Recurrent
from realizar_jax.model.context import Context, Rotation, context
from realizar_jax.model.layers import Attention, Delta, Experts, Half, Layer, Mlp
from realizar_jax.model.model import Model
from realizar_jax.model.sharded import across_the_mesh, project_to_words
from realizar_jax.model.taps import UNTAPPED, Taps
from realizar_jax.model.unfused import activate, attend_tapped, with_norm_tapped
from realizar_jax.model.values import select_tokens
from realizar_jax.ops import Attend, Project, Recur, layer_norm, project, recur, rms_norm, rope, soft_cap
from realizar_jax.ops.settling import with_settled_derivative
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


@across_the_mesh
def attention(
    weights: Attention, x: Hidden, cached: AttentionCache, context: Context, taps: Taps = UNTAPPED
) -> tuple[Hidden, AttentionCache]:
    """The first half of a layer, `x + attention(norm(x))`, and the layer's cache with these tokens in it."""
    config, span, room = context.config, context.layout.span(weights.window), cached[0].shape[-2]
    projected = project(_into(_normed(weights, x, context, taps, "attention.norm"), weights, "q", "k", "v", "gate"))
    q, k, v = (
        taps(f"attention.{name}", heads.reshape(*x.shape[:2], -1, config.head_size))
        for name, heads in zip("qkv", projected, strict=False)
    )
    rotation = context.rotation if weights.window is None else context.sliding_rotation
    ring, kind = span.ring and room == span.room, KeysValues if len(cached) == 2 else ByteKeysValues
    call = Attend(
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
    mixed, *updated = attend_tapped(call, taps, context.layout)
    if weights.gate is not None:
        mixed *= jax.nn.sigmoid(projected[3]).reshape(mixed.shape)
    mixed = jax.lax.collapse(taps("attention.heads", mixed), 2)
    return _rejoin(weights, "out", mixed, x, context, taps, "attention.out"), kind(*updated)


@across_the_mesh
def delta(
    weights: Delta, x: Hidden, cached: Recurrent, context: Context, taps: Taps = UNTAPPED
) -> tuple[Hidden, Recurrent]:
    """Gated DeltaNet in the place of attention, `x + delta(norm(x))`, and the layer's state after these tokens."""
    source = _normed(weights, x, context, taps, "attention.norm")
    qkv, gate, alpha, beta = project(_into(source, weights, "qkv", "gate", "alpha", "beta"))
    mixed, recent, state = recur(
        Recur(
            qkv=taps("attention.qkv", qkv),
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
    mixed = jax.lax.collapse(taps("attention.heads", mixed), 2)
    return _rejoin(weights, "out", mixed, x, context, taps, "attention.out"), Recurrent(recent, state)


@across_the_mesh
def mlp(weights: Mlp, x: Hidden, context: Context, taps: Taps = UNTAPPED, *, residual: Hidden | None = None) -> Hidden:
    """The second half of a layer, `x + mlp(norm(x))`, or `residual + mlp(norm(x))`."""
    source = _normed(weights, x, context, taps, "attention.norm" if context.config.parallel else "mlp.norm")
    hidden = activate(replace(_into(source, weights, "gate", "up"), activation=context.config.activation), taps)
    residual = x if residual is None else residual
    return _rejoin(weights, "down", taps("mlp.hidden", hidden), residual, context, taps, "mlp.out")


@across_the_mesh
def experts(weights: Experts, x: Hidden, context: Context, taps: Taps = UNTAPPED) -> Hidden:
    """A mixture of experts in the place of the MLP, `x + experts(norm(x))`. A token meets only those it chooses."""
    config, count = context.config, context.config.active_experts
    source = _normed(weights, x, context, taps, "mlp.norm")
    scores, *shared_score = project(_into(source, weights, "router", "shared_router"))
    best, chosen = jax.lax.top_k(scores := taps("mlp.router", scores), count)
    chosen, peak = taps("mlp.choice", chosen), best[..., :1]
    if taps.edits("mlp.choice"):
        best = jnp.take_along_axis(scores, chosen, -1, wrap_negative_indices=False)
    rivals = best if config.normalized_routing else scores
    shares = taps("mlp.shares", jnp.exp(best - peak) / ordered_sum(jnp.exp(rivals - peak)))

    call = replace(_into(source, weights, "gate", "up"), x=jnp.repeat(source.x, count, 1))
    routed = context.routed(chosen, weights.down.shape[0])
    (hidden,) = project(replace(call, activation=config.activation, **routed))
    hidden = taps("mlp.hidden", hidden.reshape(*shares.shape, -1)).reshape(hidden.shape)
    (outputs,) = project(Project(x=hidden, weights=(weights.down,), biases=(None,), options=context.options, **routed))
    mixed = sum(jnp.unstack(outputs.reshape(*shares.shape, -1) * shares[..., None], axis=2))

    if weights.shared_down is not None:
        (hidden,) = project(replace(_into(source, weights, "shared_gate", "shared_up"), activation=config.activation))
        shared = linear(weights.shared_down, taps("mlp.shared_hidden", hidden), context)
        mixed += jax.nn.sigmoid(shared_score[0]) * shared
    return _added(x, taps("mlp.out", context.summed(cast(jax.Array, mixed))), context)


def layer(
    weights: Layer,
    x: Hidden,
    cached: LayerCache,
    context: Context,
    taps: Taps = UNTAPPED,
    *,
    only: Int32[Array, " batch"] | None = None,
) -> tuple[Hidden, LayerCache]:
    """With `only`, every token reaches the cache, but the result is `[batch, 1, width]`: that one token of each row."""
    first, x = cast(Half, weights.delta or weights.attention), taps("input", x)
    if weights.delta is not None:
        middle, cached = delta(weights.delta, x, Recurrent(*cached), context, taps)
    else:
        middle, cached = attention(cast(Attention, first), x, cast(AttentionCache, cached), context, taps)
    middle = taps("middle", middle)
    if only is not None:
        x, middle, context = select_tokens((x, middle, context), only[:, None])
    if weights.experts is not None:
        x = experts(weights.experts, middle, context, taps)
    elif context.config.parallel:
        second = replace(cast(Mlp, weights.mlp), norm=first.norm, norm_bias=first.norm_bias)
        x = mlp(second, x, context, taps, residual=middle)
    else:
        x = mlp(cast(Mlp, weights.mlp), middle, context, taps)
    return taps("output", x), cached


def head(
    model: Model, x: Hidden, mask: Bool[Array, "batch tokens"], taps: Taps = UNTAPPED
) -> Float32[Array, "batch tokens vocab"]:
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
    logits = project_to_words(model, with_norm_tapped(call, taps, "final_norm"))
    return taps("logits", soft_cap(logits, model.config.logit_cap))


def _look_up(table: Weight, indices: jax.Array) -> Hidden:
    rows, width = table.shape
    indices = indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)  # Or `rows` would wrap.
    known = (indices >= 0) & (indices < rows)
    found = take_rows(table, jnp.where(known, indices, 0).astype(jnp.int32).ravel())
    return jnp.where(known[..., None], found.reshape(*indices.shape, width), jnp.nan)


def _normed(half: Half, x: Hidden, context: Context, taps: Taps, site: str) -> Project:
    """The half's norm, as the start of a projection that has no matrices yet."""
    call = Project(
        x=x,
        norm=half.norm,
        norm_bias=half.norm_bias,
        weights=(),
        biases=(),
        real=context.real,
        epsilon=context.config.norm_epsilon,
        options=context.options,
    )
    return with_norm_tapped(call, taps, site)


def _into(source: Project, half: Half, *names: str) -> Project:
    """Whichever of these matrices the half has, with their biases."""
    present = [name for name in names if getattr(half, name) is not None]
    biases = tuple(getattr(half, f"{name}_bias", None) for name in present)
    return replace(source, weights=tuple(getattr(half, name) for name in present), biases=biases)


def _rejoin(
    half: Half, name: str, hidden: jax.Array, residual: Hidden, context: Context, taps: Taps, site: str
) -> Hidden:
    """A half's last matrix, and the sum with the residual."""
    weight, bias = getattr(half, name), getattr(half, f"{name}_bias", None)
    if context.parts > 1:
        out = context.summed(linear(weight, hidden, context)) + (0 if bias is None else bias)
    elif half.post_norm is None and not taps.uses(site):
        return linear(weight, hidden, context, bias=bias, residual=residual)
    else:
        out = linear(weight, hidden, context, bias=bias)
    if half.post_norm is not None:
        out = rms_norm(out, half.post_norm, context.config.norm_epsilon, ordered=True)
    return _added(residual, taps(site, out), context)


def _added(residual: Hidden, out: Hidden, context: Context) -> Hidden:
    return jnp.where(context.real[..., None], with_settled_derivative(residual, context.options) + out, 0)
