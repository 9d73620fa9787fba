"""Models of well-known shapes with random weights, for benchmarks and for work with no download."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.model.config import SIZE_FIELDS, Config
from realizar_jax.model.model import Model
from realizar_jax.ops.options import Kernels, Options, Precision
from realizar_jax.placement.devices import resolve_device
from realizar_jax.placement.upload import Uploader
from realizar_jax.weights.formats import FORMATS, Format
from realizar_jax.weights.random import random_matrix

_llama = functools.partial(Config, family="llama", norm_epsilon=1e-5)
_qwen2 = functools.partial(Config, family="qwen2", norm_epsilon=1e-6, rope_base=1e6, qkv_bias=True)
_qwen3 = functools.partial(Config, family="qwen3", norm_epsilon=1e-6, rope_base=1e6, qk_norm=True)


def _sized(*sizes: int) -> dict:
    return dict(zip(SIZE_FIELDS, sizes, strict=True))


PRESETS: dict[str, Config] = {
    "tiny": _llama(**_sized(512, 256, 2, 8, 2, 32, 512, 2048), rope_base=1e4),
    "smollm2-135m": _llama(**_sized(49152, 576, 30, 9, 3, 64, 1536, 8192), rope_base=1e5, tied_embeddings=True),
    "qwen3-0.6b": _qwen3(**_sized(151936, 1024, 28, 16, 8, 128, 3072, 40960), tied_embeddings=True),
    "llama-3.2-1b": _llama(**_sized(128256, 2048, 16, 32, 8, 64, 8192, 131072), rope_base=5e5, tied_embeddings=True),
    "qwen2.5-1.5b": _qwen2(**_sized(151936, 1536, 28, 12, 2, 128, 8960, 32768), tied_embeddings=True),
    "llama-2-7b": _llama(**_sized(32000, 4096, 32, 32, 32, 128, 11008, 4096), rope_base=1e4),
}
RECIPES = (*FORMATS, "Q4_K_M")
_NARROWER_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


def random_model(
    preset: str | Config,
    *,
    weights: str = "Q4_K_M",
    seed: int = 0,
    precision: Precision = "fast",
    kernels: Kernels = "auto",
    device: "str | jax.Device | None" = None,
) -> Model:
    """A model with a preset's shape, or any `Config`. `weights` is one type for all matrices, or `"Q4_K_M"`."""
    config = preset if isinstance(preset, Config) else PRESETS.get(preset.lower())
    if config is None:
        raise InputError(f"there is no preset {preset!r}: choose from {', '.join(PRESETS)}")
    options, uploader = Options(precision, kernels), Uploader(resolve_device(device))
    tensors = random_tensors(config, weights, seed)
    return Model.from_weights(config, {name: uploader.put(*tensor) for name, tensor in tensors}, options)


def random_tensors(
    config: Config, weights: str, seed: int
) -> Iterator[tuple[str, tuple[str, tuple[int, ...], np.ndarray]]]:
    """Each weight's name, with its type, shape and file bytes."""
    if weights.upper() not in RECIPES:
        raise InputError(f"there are no weights {weights!r}: choose from {', '.join(RECIPES)}")
    rng = np.random.default_rng(seed)
    for name, shape in config.weight_shapes().items():
        if len(shape) == 1:
            values = name.endswith("norm") + 0.1 * rng.standard_normal(shape, np.float32)
            yield name, ("F32", shape, values.view(np.uint8))
        else:
            format = _format(config, weights.upper(), name, columns=shape[1])
            yield name, (format.name, shape, random_matrix(format, shape, rng))


def _format(config: Config, recipe: str, name: str, columns: int) -> Format:
    """llama.cpp's choice: more bits for the output and some layers, and smaller blocks where a row needs them."""
    if recipe == "Q4_K_M":
        precise = name == ("embedding" if config.tied_embeddings else "head")
        if name.endswith((".v", ".down")):
            index, eighth = int(name.split(".")[1]), config.layers // 8
            precise = index < eighth or index >= 7 * config.layers // 8 or (index - eighth) % 3 == 2
        recipe = "Q6_K" if precise else "Q4_K"
    choices = (FORMATS[choice] for choice in (recipe, _NARROWER_BLOCKS.get(recipe, recipe), "F16"))
    return next(format for format in choices if columns % format.block == 0)
