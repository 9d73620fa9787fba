"""`info`: what a model is, from its headers."""

import dataclasses
import math

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.output import write_fields, write_json


def info(source: options.Source, as_json: options.AsJson = False) -> None:
    """Describe a model without loading its weights."""
    description = rj.describe(source)
    config, tensors = description.config, description.tensors
    files = [str(path) for path in description.files]
    parameters = sum(map(math.prod, config.weight_shapes().values()))
    nbytes = sum(tensor.nbytes for tensor in tensors)
    if as_json:
        write_json(dataclasses.asdict(description) | {"files": files, "parameters": parameters, "nbytes": nbytes})
        return

    fields = {
        "files": ", ".join(files),
        "family": config.family,
        "parameters": f"{parameters:,}",
        "size": f"{nbytes / 1e6:,.1f} MB, {8 * nbytes / parameters:.2f} bits a parameter",
        "layers": config.layers,
        "width": f"{config.width}, and {config.ffn_width} in the MLP",
        "heads": f"{config.heads} of size {config.head_size}, with {config.kv_heads} for keys and values",
        "context": f"{config.context_length:,} tokens",
        "RoPE base": f"{config.rope_base:,.0f}{', scaled' if config.rope_scaling else ''}",
        "vocabulary": f"{config.vocab_size:,}{', tied embeddings' if config.tied_embeddings else ''}",
        "end tokens": ", ".join(map(str, config.eos_tokens)) or "none",
    }
    for kind in sorted({tensor.type for tensor in tensors}):
        sizes = [tensor.nbytes for tensor in tensors if tensor.type == kind]
        fields[f"{kind} tensors"] = f"{len(sizes)}, {sum(sizes) / 1e6:,.1f} MB"
    write_fields(fields)
