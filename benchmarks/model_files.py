"""The files that the engines are measured on, each made once."""

import functools
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download

from benchmarks import llamacpp
from realizar_jax.loading.families import FAMILIES
from realizar_jax.loading.synthetic import PRESETS, random_tensors


@functools.cache
def smollm2_folder() -> Path:
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))


def smollm2_gguf(weights: str) -> Path:
    """SmolLM2 from llama.cpp's converter and, for a packed type, its quantiser."""
    target = llamacpp.cache_folder() / "models" / f"SmolLM2-{weights}.gguf"
    if weights in ("F32", "F16", "BF16"):
        return llamacpp.convert(smollm2_folder(), target, weights)
    return llamacpp.quantize(smollm2_gguf("F32"), target, weights)


def random_gguf(preset: str, weights: str) -> Path:
    """The tensors of `random_model(preset, weights=weights)`, with no tokenizer."""
    target = llamacpp.cache_folder() / "models" / f"{preset}-{weights}.gguf"
    if not target.exists():
        with llamacpp.staged(target) as partial:
            _write_random(partial, preset, weights)
    return target


def _write_random(path: Path, preset: str, weights: str) -> None:
    config = PRESETS[preset]
    family = next(family for family in FAMILIES if family.model_type == config.family)
    writer = gguf.GGUFWriter(path, family.architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_freq_base(config.rope_base)
    for name, (type_name, _, raw) in random_tensors(config, weights, seed=0):
        writer.add_tensor(family.stored(name).gguf, raw, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
