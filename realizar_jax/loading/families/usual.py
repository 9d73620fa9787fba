"""The keys and tensor names that most families share. A family puts its own exceptions before them."""

from dataclasses import replace
from typing import Any

from realizar_jax.loading.families.arrangements import FLOAT32, LESS_ONE, fused
from realizar_jax.loading.layout import Layout, Stored

KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn_width": "intermediate_size",
    "context_length": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
}
ACTIVATION = {"activation": "hidden_act"}
ATTENTION_BIAS = {"qkv_bias": "attention_bias", "attention_out_bias": "attention_bias"}
DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}

LAYER, BLOCK = "model.layers.{layer}.", "blk.{layer}."


def module(name: str, *weights: str, **arrangement: Any) -> Layout:
    """`name.weight` and `name.bias`."""
    bias = Stored(f"{name}.bias", tuple(f"{weight}_bias" for weight in weights), arrangement.get("rows"))
    return Stored(f"{name}.weight", weights, **arrangement), bias


def modules(prefix: str, names: dict[str, str]) -> Layout:
    """Plain modules, from their names in the file to ours."""
    return tuple(stored for name, weight in names.items() for stored in module(prefix + name, weight))


def with_norms_less_one(layout: Layout, *, but: str = "") -> Layout:
    return tuple(
        replace(stored, coding=LESS_ONE) if stored.weights[0].endswith("norm") and stored.weights != (but,) else stored
        for stored in layout
    )


def gguf_attention(q: Layout, k: Layout) -> Layout:
    """llama.cpp takes Q, K and V apart, or fused."""
    v = module(BLOCK + "attn_v", "attention.v")
    names = (BLOCK + "attn_qkv.weight", BLOCK + "attn_qkv.bias")
    return (*q, *k, *v, *map(fused, names, q, k, v))


def each_expert(prefix: str, gate: str, up: str, down: str) -> Layout:
    names = {gate: "experts.gate", up: "experts.up", down: "experts.down"}
    return tuple(Stored(f"{LAYER}{prefix}.{{expert}}.{name}.weight", (ours,)) for name, ours in names.items())


SAFETENSORS = (
    *modules("", {"model.embed_tokens": "embedding", "model.norm": "final_norm", "lm_head": "head"}),
    *modules(LAYER, {"input_layernorm": "attention.norm", "post_attention_layernorm": "mlp.norm"}),
    *modules(LAYER + "self_attn.", {"q_proj": "attention.q", "k_proj": "attention.k", "v_proj": "attention.v"}),
    *modules(LAYER + "self_attn.", {"q_norm": "attention.q_norm", "k_norm": "attention.k_norm"}),
    *modules(LAYER, {"self_attn.o_proj": "attention.out"}),
    *modules(LAYER + "mlp.", {"gate_proj": "mlp.gate", "up_proj": "mlp.up", "down_proj": "mlp.down"}),
    *modules(LAYER, {"post_attention_layernorm": "experts.norm", "mlp.gate": "experts.router"}),
    *each_expert("mlp.experts", "gate_proj", "up_proj", "down_proj"),
    Stored(LAYER + "mlp.experts.gate_up_proj", ("experts.gate", "experts.up")),
    Stored(LAYER + "mlp.experts.down_proj", ("experts.down",)),
    *modules(
        LAYER + "mlp.shared_expert.", {f"{name}_proj": f"experts.shared_{name}" for name in ("gate", "up", "down")}
    ),
    *modules(LAYER, {"mlp.shared_expert_gate": "experts.shared_router"}),
)

GGUF_K = module(BLOCK + "attn_k", "attention.k")
GGUF = (
    *modules("", {"token_embd": "embedding", "position_embd": "position_embedding"}),
    *modules("", {"output_norm": "final_norm", "output": "head"}),
    *modules(BLOCK, {"attn_norm": "attention.norm", "attn_output": "attention.out"}),
    *gguf_attention(module(BLOCK + "attn_q", "attention.q"), GGUF_K),
    *modules(BLOCK, {"attn_q_norm": "attention.q_norm", "attn_k_norm": "attention.k_norm"}),
    *modules(BLOCK, {"post_attention_norm": "attention.post_norm", "post_ffw_norm": "mlp.post_norm"}),
    *modules(BLOCK + "ffn_", {"norm": "mlp.norm", "gate": "mlp.gate", "up": "mlp.up", "down": "mlp.down"}),
    *modules(BLOCK, {"ffn_norm": "experts.norm", "ffn_gate_inp": "experts.router"}),
    *modules(BLOCK, {f"ffn_{name}_exps": f"experts.{name}" for name in ("gate", "up", "down")}),
    *module(BLOCK + "ffn_gate_up_exps", "experts.gate", "experts.up"),
    *(Stored(f"{BLOCK}ffn_{name}.{{expert}}.weight", (f"experts.{name}",)) for name in ("gate", "up", "down")),
    *modules(BLOCK, {f"ffn_{name}_shexp": f"experts.shared_{name}" for name in ("gate", "up", "down")}),
    *module(BLOCK + "ffn_gate_inp_shexp", "experts.shared_router"),
    *modules(BLOCK, {"attn_norm": "delta.norm", "attn_qkv": "delta.qkv", "attn_gate": "delta.gate"}),
    *modules(
        BLOCK + "ssm_", {"alpha": "delta.alpha", "beta": "delta.beta", "norm": "delta.out_norm", "out": "delta.out"}
    ),
    Stored(BLOCK + "ssm_conv1d.weight", ("delta.conv",), coding=FLOAT32),
    Stored(BLOCK + "ssm_a", ("delta.decay",)),
    Stored(BLOCK + "ssm_dt.bias", ("delta.dt_bias",)),
)
