"""Weights as a GPU holds them, on whatever device is the default."""

from dataclasses import replace

import jax.numpy as jnp

from realizar_jax.weights.formats import BlockFormat
from realizar_jax.weights.planes import PlaneArray, pack_planes


def for_gpu(weight):
    format, raw = weight.format, weight.file_bytes()
    if isinstance(format, BlockFormat):
        return PlaneArray(jnp.asarray(pack_planes(format, weight.shape, raw)), format.name, weight.shape)
    return jnp.asarray(raw.view(format.dtype).reshape(weight.shape))


def with_gpu_weights(call):
    return replace(call, weights=tuple(map(for_gpu, call.weights)))
