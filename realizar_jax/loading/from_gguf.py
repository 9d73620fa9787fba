"""A checkpoint from a GGUF file, read as llama.cpp reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from realizar_jax.errors import FileError
from realizar_jax.formats.gguf import read_gguf
from realizar_jax.formats.tensor import Tensor
from realizar_jax.loading.checkpoint import Checkpoint, checked_config, match_tensors
from realizar_jax.loading.families import FAMILIES
from realizar_jax.loading.families.family import Family
from realizar_jax.loading.fields import Fields
from realizar_jax.model.config import Config
from realizar_jax.model.rope import LongRope
from realizar_jax.text.from_gguf import end_tokens

_ROPE_DIVISORS = "rope_freqs.weight"

# Keys that change the maths, with the values at which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.factor": (0, 1),
    "rope.scale_linear": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "attention.causal": (True,),
    "hidden_activation": ("silu", "swish"),
    "pooling_type": (0,),
}
_INFORMATIVE = ("rope.scaling.original_context_length", "rope.scaling.finetuned", "vocab_size_unpadded")

# GGUF has no keys for these switches. Each is on if the weight beside it is stored.
_SHOWN_BY = {
    "qkv_bias": "layers.0.attention.q_bias",
    "attention_out_bias": "layers.0.attention.out_bias",
    "mlp_bias": "layers.0.mlp.down_bias",
}


def gguf_checkpoint(path: Path) -> Checkpoint:
    file = read_gguf(path)
    general = Fields(file.metadata, str(path), prefix="general.")
    general.allow_only("type", "model")
    family: Family = general.choice("architecture", {family.architecture: family for family in FAMILIES})
    config = _config(Fields(file.metadata, str(path), prefix=f"{family.architecture}."), family, file.tensors)
    weights = {name: tensor for name, tensor in file.tensors.items() if name != _ROPE_DIVISORS}
    names = match_tensors(path, config, weights, lambda weight: family.stored(weight).gguf)
    return Checkpoint(config, file.paths, file.tensors, names, family.interleaved_in_gguf)


def _config(fields: Fields, family: Family, tensors: Mapping[str, Tensor]) -> Config:
    for key, neutral in _NEUTRAL.items():
        fields.allow_only(key, *neutral)
    for key in _INFORMATIVE:
        fields.get(key)

    width, heads = fields.size("embedding_length"), fields.size("attention.head_count")
    head_size = fields.size("attention.key_length", width // heads)
    context_length = fields.size("context_length")
    fields.allow_only("attention.value_length", head_size)
    fields.allow_only("rope.dimension_count", head_size)
    if 0 < fields.size("attention.sliding_window", 0, least=0) < context_length:
        raise fields.unsupported("attention.sliding_window")

    embedding = family.stored("embedding").gguf
    if embedding not in tensors or len(tensors[embedding].shape) != 2:
        raise FileError(f"{fields.origin} lacks the matrix {embedding!r}")
    config = checked_config(
        fields.origin,
        family,
        end_tokens(fields.values),
        vocab_size=fields.size("vocab_size", tensors[embedding].shape[0]),
        width=width,
        layers=fields.size("block_count"),
        heads=heads,
        kv_heads=fields.size("attention.head_count_kv", heads),
        head_size=head_size,
        ffn_width=fields.size("feed_forward_length"),
        context_length=context_length,
        norm_epsilon=_as_written(fields.number("attention.layer_norm_rms_epsilon")),
        rope_base=_as_written(fields.number("rope.freq_base", 10_000.0)),
        rope_scaling=(d := _rope_divisors(fields.origin, tensors.get(_ROPE_DIVISORS), head_size)) and LongRope(d, d, 1, 1.0),
        tied_embeddings=family.stored("head").gguf not in tensors,
        **{flag: family.stored(weight).gguf in tensors for flag, weight in _SHOWN_BY.items()},
    )
    fields.refuse_unseen()
    return config


def _as_written(number: float) -> float:
    """The shortest decimal with the same float32, so that 1e-5 equals the 1e-5 of config.json."""
    return float(str(np.float32(number)))


def _rope_divisors(origin: str, tensor: Tensor | None, head_size: int) -> tuple[float, ...] | None:
    if tensor is None:
        return None
    if (tensor.type, tensor.shape) != ("F32", (head_size // 2,)):
        raise FileError(f"{origin}: {_ROPE_DIVISORS!r} is {tensor.type} {tensor.shape}, not F32 ({head_size // 2},)")
    divisors = tensor.raw.view("<f4")
    if not np.all(np.isfinite(divisors) & (divisors > 0)):
        raise FileError(f"{origin}: {_ROPE_DIVISORS!r} has values that are not positive and finite")
    return tuple(divisors.tolist())
