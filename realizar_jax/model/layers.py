"""The weights of one layer."""

from dataclasses import dataclass

import jax

from realizar_jax.weights.packed import Weight, static


@dataclass(frozen=True, eq=False, kw_only=True)
class Half:
    """What both halves of a layer may have: a norm before them, and another before they join the residual."""

    norm: jax.Array | None = None
    norm_bias: jax.Array | None = None
    post_norm: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Half):
    q: Weight
    k: Weight
    v: Weight
    out: Weight
    gate: Weight | None = None
    q_bias: jax.Array | None = None
    k_bias: jax.Array | None = None
    v_bias: jax.Array | None = None
    out_bias: jax.Array | None = None
    gate_bias: jax.Array | None = None
    q_norm: jax.Array | None = None
    k_norm: jax.Array | None = None
    scale: float = static()
    """Multiplies the scores."""
    window: int | None = static()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Delta(Half):
    """Gated DeltaNet."""

    qkv: Weight
    gate: Weight
    alpha: Weight
    beta: Weight
    conv: Weight
    decay: jax.Array
    """`-exp(A_log)`, in the terms of transformers."""
    dt_bias: jax.Array
    out_norm: jax.Array
    out: Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Mlp(Half):
    gate: Weight | None = None
    up: Weight
    down: Weight
    gate_bias: jax.Array | None = None
    up_bias: jax.Array | None = None
    down_bias: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Experts(Half):
    router: Weight
    gate: Weight
    up: Weight
    down: Weight
    shared_router: Weight | None = None
    """One row, whose sigmoid is the share of the expert that every token uses."""
    shared_gate: Weight | None = None
    shared_up: Weight | None = None
    shared_down: Weight | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """Has `attention` or `delta`, and `mlp` or `experts`."""

    attention: Attention | None = None
    delta: Delta | None = None
    mlp: Mlp | None = None
    experts: Experts | None = None
