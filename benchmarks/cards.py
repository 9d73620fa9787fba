"""Cards that are not here, for XLA to compile for. It needs JAX's CUDA plugin and ptxas."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

_CARD = """platform_name: "CUDA" dnn_version_info {major: 9 minor: 10} gpu_device_info {%s
  fpus_per_core: 128 driver_version: "13.0.0" runtime_version: "12.9.0" threads_per_warp: 32
  threads_per_block_limit: 1024 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 shared_memory_per_block: 49152}"""
CARDS = {
    # An RTX 3090.
    "sm_86": """cuda_compute_capability {major: 8 minor: 6} core_count: 82 clock_rate_ghz: 1.695
      memory_bandwidth: 936000000000 l2_cache_size: 6291456 device_memory_size: 24000000000
      threads_per_core_limit: 1536 shared_memory_per_block_optin: 101376 shared_memory_per_core: 102400""",
    # An H100.
    "sm_90": """cuda_compute_capability {major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES} core_count: 132
      clock_rate_ghz: 1.98 memory_bandwidth: 3352000000000 l2_cache_size: 52428800 device_memory_size: 80000000000
      threads_per_core_limit: 2048 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472""",
}


def _like_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, *, mask: jax.Array, **_: Any) -> jax.Array:
    """cuDNN builds its kernel only where there is a driver. This takes the same memory."""
    q, *others = jax.lax.optimization_barrier((q, k, v, mask.astype(q.dtype)))
    return q + sum(array.ravel()[0] for array in others)


@contextlib.contextmanager
def absent_cards(card: str, count: int = 1) -> Iterator[list[jax.Device]]:
    config = _CARD % CARDS[card]
    devices = topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}").devices
    with (
        mock.patch.object(jax, "local_devices", lambda: devices),
        mock.patch.object(jax.nn, "dot_product_attention", _like_cudnn),
    ):
        yield devices
