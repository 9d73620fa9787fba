"""Choosing a device, and naming it."""

import jax

from realizar_jax.errors import InputError, UnsupportedError

_FOR_A_CARD = ": install the `cuda12` or `cuda13` extra for an NVIDIA card, and check its driver and JAX_PLATFORMS"


def resolve_device(device: "str | jax.Device | None") -> jax.Device:
    """None is JAX's default device: a GPU when there is one. A name is a platform, with an index as in `"gpu:1"`."""
    if isinstance(device, jax.Device):
        return device
    if device is None:
        default = jax.default_device.value
        return resolve_device(default) if default else jax.local_devices()[0]
    platform, _, index = str(device).lower().partition(":")
    if platform not in ("cpu", "gpu", "cuda", "tpu") or not (index or "0").isdecimal():
        raise InputError(f"device must be a jax.Device, 'cpu', 'gpu' or 'gpu:N', not {device!r}")
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        advice = _FOR_A_CARD if platform in ("gpu", "cuda") else ""
        raise UnsupportedError(f"JAX finds no {platform} device{advice}") from None
    if int(index or 0) >= len(devices):
        raise InputError(f"there is no device {device!r}: JAX finds {len(devices)} of that kind")
    return devices[int(index or 0)]


def describe_device(device: jax.Device) -> str:
    name = f"{device.platform}:{device.id}"
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return f"{name} ({device.device_kind}, {memory / 2**30:.0f} GiB)" if memory else name
