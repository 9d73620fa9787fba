"""What tells one family of checkpoints from another, and the conventions that most of them share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Stored(NamedTuple):
    """A tensor's name in each format. `{}` stands for the layer's index."""

    safetensors: str
    gguf: str


def projection(ours: str, safetensors: str, gguf: str) -> dict[str, Stored]:
    """The names of a matrix in each layer, and of its bias."""
    return {
        f"layers.{{}}.{ours}{suffix}": Stored(f"model.layers.{{}}.{safetensors}.{kind}", f"blk.{{}}.{gguf}.{kind}")
        for suffix, kind in (("", "weight"), ("_bias", "bias"))
    }


USUAL_TENSORS = {
    "embedding": Stored("model.embed_tokens.weight", "token_embd.weight"),
    "layers.{}.attention.norm": Stored("model.layers.{}.input_layernorm.weight", "blk.{}.attn_norm.weight"),
    **projection("attention.q", "self_attn.q_proj", "attn_q"),
    **projection("attention.k", "self_attn.k_proj", "attn_k"),
    **projection("attention.v", "self_attn.v_proj", "attn_v"),
    **projection("attention.out", "self_attn.o_proj", "attn_output"),
    "layers.{}.mlp.norm": Stored("model.layers.{}.post_attention_layernorm.weight", "blk.{}.ffn_norm.weight"),
    **projection("mlp.gate", "mlp.gate_proj", "ffn_gate"),
    **projection("mlp.up", "mlp.up_proj", "ffn_up"),
    **projection("mlp.down", "mlp.down_proj", "ffn_down"),
    "final_norm": Stored("model.norm.weight", "output_norm.weight"),
    "head": Stored("lm_head.weight", "output.weight"),
}

USUAL_KEYS = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn_width": "intermediate_size",
    "context_length": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    """Its name in config.json, and in `Config.family`."""
    architecture: str
    """Its name in GGUF."""
    tensors: Mapping[str, Stored]
    """By our name for each weight."""
    keys: Mapping[str, str]
    """The key of config.json for each number in `Config`."""
    flags: Mapping[str, str]
    """The key of config.json for each switch in `Config` that a checkpoint may turn on."""
    defaults: Mapping[str, Any]
    """What transformers takes for the keys that config.json omits."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Config` that hold for the whole family, and that no file announces."""
    interleaved_in_gguf: tuple[str, ...] = ()
    """The weights whose rows llama.cpp's converter reorders, so that RoPE turns neighbouring pairs."""

    def stored(self, weight: str) -> Stored:
        pattern, layer = split_layer(weight)
        return Stored(*(name.format(layer) for name in self.tensors[pattern]))


def split_layer(weight: str) -> tuple[str, str]:
    """A weight's name with `{}` in place of its layer's index, and that index if it has one."""
    match weight.split(".", 2):
        case ["layers", layer, rest]:
            return f"layers.{{}}.{rest}", layer
        case _:
            return weight, ""
