"""The files that the engines are measured on, each made once."""

import functools
import shutil
import tempfile
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

from benchmarks import llamacpp
from benchmarks.shapes import to_scale
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.saving import write
from realizar_jax.loading.synthetic import random_weights

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@functools.cache
def hub_folder(repository: str) -> Path:
    return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))


def real_gguf(repository: str, weights: str) -> Path:
    """A model from llama.cpp's converter and, for a packed type, its quantiser."""
    target = llamacpp.cache_folder() / "models" / f"{Path(repository).name.partition('-')[0]}-{weights}.gguf"
    if weights not in ("F32", "F16", "BF16"):
        return llamacpp.quantize(real_gguf(repository, "F32"), target, weights)
    if target.exists():
        return target
    # The converter trips over the masks that GPT-2's own file holds, and transformers leaves them out.
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(hub_folder(repository), folder, ignore=lambda *_: ["model.safetensors"], dirs_exist_ok=True)
        transformers.AutoModelForCausalLM.from_pretrained(hub_folder(repository)).save_pretrained(folder)
        return llamacpp.convert(Path(folder), target, weights)


smollm2_folder, smollm2_gguf = functools.partial(hub_folder, SMOLLM2), functools.partial(real_gguf, SMOLLM2)


def random_gguf(preset: str, weights: str, layers: int | None = None) -> Path:
    """The tensors of `random_model(preset, weights=weights)`, with no tokenizer, or those of fewer layers."""
    name, config = (f"{preset}-{layers}-layers", to_scale(preset, layers)) if layers else (preset, PRESETS[preset])
    target = llamacpp.cache_folder() / "models" / f"{name}-{weights}.gguf"
    return target if target.exists() else write(random_weights(config, weights), target)
