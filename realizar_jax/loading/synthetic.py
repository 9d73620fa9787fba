"""Models of well-known shapes with random weights, for benchmarks and for work with no download."""

import zlib
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh

from realizar_jax.errors import InputError
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.recipes import named_types
from realizar_jax.loading.uploading import placed
from realizar_jax.loading.weights import Weights
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.ops.options import Kernels, Options, Precision
from realizar_jax.placement.devices import resolve_where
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
    mesh: Mesh | Mapping[str, int] | None = None,
    memory_budget: float | str | None = None,
    room_for: tuple[int, int] | None = None,
) -> Model:
    """A model with a preset's shape, or any `Config`. `weights` is one type for all matrices, or a K recipe's name."""
    made, options = random_weights(preset_config(preset), weights, seed), Options(precision, kernels)
    return placed(made, options, resolve_where(device, mesh), memory_budget, room_for, "Making weights")


def preset_config(preset: object) -> Config:
    config = preset if isinstance(preset, Config) else PRESETS.get(str(preset).lower())
    if config is None:
        raise InputError(f"there is no preset {preset!r}: choose from {', '.join(PRESETS)}")
    return config


def random_weights(config: Config, weights: str, seed: int = 0) -> Weights:
    shapes, types = config.weight_shapes(), named_types(config, weights, pure=weights.upper() in FORMATS)

    def read(name: str) -> HostWeight:
        rng, shape = np.random.default_rng([seed, zlib.crc32(name.encode())]), shapes[name]
        if len(shape) > 1:
            return HostWeight.from_bytes(types[name], shape, random_matrix(FORMATS[types[name]], shape, rng))
        centre = 1 if name.endswith("norm") else -0.5 if name.endswith("decay") else 0
        return HostWeight.from_values(centre + 0.1 * rng.standard_normal(shape, np.float32))

    return Weights(config, lambda name: Form(types[name]), read)
