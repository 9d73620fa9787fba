"""The pure functions that `forward` is made of. Activations are float32 `[batch, tokens, width]`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.model.config import Config
from realizar_jax.model.model import Attention, Layer, Mlp, Model
from realizar_jax.ops import Attend, Options, Project, attend, project, rms_norm, rope
from realizar_jax.weights.packed import Weight, static, take_rows

__all__ = ["Context", "attention", "context", "embed", "head", "layer", "linear", "mlp", "rms_norm", "rope"]

Hidden = Float32[Array, "batch tokens width"]
KeysValues = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Context:
    """What all layers of one pass share."""

    real: Bool[Array, "batch tokens"]
    slots: Int32[Array, "batch tokens"]
    """Each token's place in the cache, and -1 on padding."""
    cos: Float32[Array, "batch tokens half_head"]
    sin: Float32[Array, "batch tokens half_head"]
    config: Config = static()
    options: Options = static()


def context(
    model: Model,
    mask: Bool[Array, "batch tokens"],
    start: Int32[Array, " batch"],
    positions: Int32[Array, "batch tokens"] | None = None,
) -> Context:
    """Place the real tokens after the `start` that each row already holds. They rotate by slot, or by `positions`."""
    config = model.config
    slots = jnp.where(mask, start[:, None] + jnp.cumsum(mask, -1, dtype=jnp.int32) - 1, -1)
    exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / config.head_size
    frequencies = 1 / np.float32(config.rope_base) ** exponents / np.asarray(config.rope_divisors or 1, np.float32)
    angles = (slots if positions is None else positions).astype(jnp.float32)[..., None] * frequencies
    return Context(mask, slots, jnp.cos(angles), jnp.sin(angles), config, model.options)


def embed(model: Model, tokens: Int32[Array, "batch tokens"]) -> Hidden:
    """An id outside the vocabulary gives NaN, since nothing can raise under jit."""
    tokens = tokens if tokens.dtype.itemsize >= 4 else tokens.astype(jnp.int32)  # Or the vocabulary's size would wrap.
    known = (tokens >= 0) & (tokens < model.config.vocab_size)
    rows = take_rows(model.embedding, jnp.where(known, tokens, 0).astype(jnp.int32).ravel())
    return jnp.where(known[..., None], rows.reshape(*tokens.shape, model.config.width), jnp.nan)


def linear(
    weight: Weight, x: jax.Array, context: Context, *, bias: jax.Array | None = None, residual: jax.Array | None = None
) -> jax.Array:
    """`x @ weight.T + bias + residual`, for a packed or a dense weight."""
    call = Project(
        x=x, weights=(weight,), biases=(bias,), residual=residual, real=context.real, options=context.options
    )
    return project(call)[0]


def attention(weights: Attention, x: Hidden, cached: KeysValues, context: Context) -> tuple[Hidden, KeysValues]:
    """The first half of a layer, `x + attention(norm(x))`, and the layer's cache with these tokens in it."""
    config, options = context.config, context.options
    projected = project(
        Project(
            x=x,
            norm=weights.norm,
            weights=(weights.q, weights.k, weights.v),
            biases=(weights.q_bias, weights.k_bias, weights.v_bias),
            real=context.real,
            epsilon=config.norm_epsilon,
            options=options,
        )
    )
    q, k, v = (heads.reshape(*x.shape[:2], -1, config.head_size) for heads in projected)
    mixed, keys, values = attend(
        Attend(
            q=q,
            k=k,
            v=v,
            q_norm=weights.q_norm,
            k_norm=weights.k_norm,
            keys=cached[0],
            values=cached[1],
            slots=context.slots,
            cos=context.cos,
            sin=context.sin,
            epsilon=config.norm_epsilon,
            options=options,
        )
    )
    return linear(weights.out, jax.lax.collapse(mixed, 2), context, bias=weights.out_bias, residual=x), (keys, values)


def mlp(weights: Mlp, x: Hidden, context: Context) -> Hidden:
    """The second half of a layer, `x + mlp(norm(x))`."""
    (hidden,) = project(
        Project(
            x=x,
            norm=weights.norm,
            weights=(weights.gate, weights.up),
            biases=(weights.gate_bias, weights.up_bias),
            gated=True,
            real=context.real,
            epsilon=context.config.norm_epsilon,
            options=context.options,
        )
    )
    return linear(weights.down, hidden, context, bias=weights.down_bias, residual=x)


def layer(weights: Layer, x: Hidden, cached: KeysValues, context: Context) -> tuple[Hidden, KeysValues]:
    x, cached = attention(weights.attention, x, cached, context)
    return mlp(weights.mlp, x, context), cached


def head(model: Model, x: Hidden, mask: Bool[Array, "batch tokens"]) -> Float32[Array, "batch tokens vocab"]:
    """The final norm and the output matrix."""
    call = Project(
        x=x,
        norm=model.final_norm,
        weights=(model.output_head,),
        biases=(None,),
        real=mask,
        epsilon=model.config.norm_epsilon,
        options=model.options,
    )
    return project(call)[0]
