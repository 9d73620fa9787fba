"""Weights as a GPU holds them, on whatever device is the default."""

import contextlib
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp

from realizar_jax.ops import backends, gpu
from realizar_jax.placement import layouts
from realizar_jax.weights.formats import BlockFormat
from realizar_jax.weights.planes import PlaneArray, pack_planes


def for_gpu(weight):
    format, raw = weight.format, weight.file_bytes()
    if isinstance(format, BlockFormat):
        return PlaneArray(jnp.asarray(pack_planes(format, weight.shape, raw)), format.name, weight.shape)
    return jnp.asarray(raw.view(format.dtype).reshape(weight.shape))


def with_gpu_weights(call):
    return replace(call, weights=tuple(map(for_gpu, call.weights)))


@contextlib.contextmanager
def as_on_a_gpu():
    """Meanwhile the CPU takes a GPU's layouts and code."""
    jax.clear_caches()
    with (
        mock.patch.dict(backends._MODULES, cpu=gpu.__name__),
        mock.patch.object(layouts, "takes_panels", lambda _: False),
    ):
        yield
    jax.clear_caches()
