"""Models of well-known shapes with random weights, for benchmarks and for work with no download."""

import zlib

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.recipes import named_types
from realizar_jax.loading.weights import Weights, upload
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.ops.options import Kernels, Options, Precision
from realizar_jax.placement.devices import resolve_device
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.host import Form, HostWeight
from realizar_jax.weights.random import random_matrix


def random_model(
    preset: str | Config,
    *,
    weights: str = "Q4_K_M",
    seed: int = 0,
    precision: Precision = "fast",
    kernels: Kernels = "auto",
    device: "str | jax.Device | None" = None,
) -> Model:
    """A model with a preset's shape, or any `Config`. `weights` is one type for all matrices, or a K recipe's name."""
    config = preset if isinstance(preset, Config) else PRESETS.get(preset.lower())
    if config is None:
        raise InputError(f"there is no preset {preset!r}: choose from {', '.join(PRESETS)}")
    options, device = Options(precision, kernels), resolve_device(device)
    uploaded = upload(random_weights(config, weights, seed), config.weight_shapes(), device, "Making weights")
    return Model.from_weights(config, uploaded, options)


def random_weights(config: Config, weights: str, seed: int = 0) -> Weights:
    shapes, types = config.weight_shapes(), named_types(config, weights, pure=weights.upper() in FORMATS)

    def read(name: str) -> HostWeight:
        rng, shape = np.random.default_rng([seed, zlib.crc32(name.encode())]), shapes[name]
        if len(shape) > 1:
            return HostWeight.from_bytes(types[name], shape, random_matrix(FORMATS[types[name]], shape, rng))
        centre = 1 if name.endswith("norm") else -0.5 if name.endswith("decay") else 0
        return HostWeight.from_values(centre + 0.1 * rng.standard_normal(shape, np.float32))

    return Weights(config, lambda name: Form(types[name]), read)
