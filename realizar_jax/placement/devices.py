"""Choosing a device or a mesh, naming it, and finding how much of its memory is free."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
import psutil
from jax.sharding import AbstractMesh, AxisType, Mesh

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.model.placement import Where, devices_at, first_device, mesh_at
from realizar_jax.model.values import as_count
from realizar_jax.weights.split import DATA, MODEL, on_every_host

_MOST_DEVICES = 1 << 12
_FOR_A_CARD = ": install the `cuda12` or `cuda13` extra for an NVIDIA card, and check its driver and JAX_PLATFORMS"


def resolve_device(device: "str | jax.Device | None") -> jax.Device:
    """None is JAX's default device: a GPU when there is one. A name is a platform, with an index as in `"gpu:1"`."""
    if isinstance(device, jax.Device):
        return device
    if device is None:
        default = jax.default_device.value
        return resolve_device(default) if default else jax.local_devices()[0]
    platform, index = parse_device(device)
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        advice = _FOR_A_CARD if platform in ("gpu", "cuda") else ""
        raise UnsupportedError(f"JAX finds no {platform} device{advice}") from None
    if index >= len(devices):
        raise InputError(f"there is no device {device!r}: JAX finds {len(devices)} of that kind")
    return devices[index]


def parse_device(name: object) -> tuple[str, int]:
    platform, _, index = str(name).lower().partition(":")
    if platform not in ("cpu", "gpu", "cuda", "tpu") or not (index or "0").isdecimal():
        raise InputError(f"device must be a jax.Device, 'cpu', 'gpu' or 'gpu:N', not {name!r}")
    return platform, int(index or 0)


def describe_device(where: Where) -> str:
    device = first_device(where)
    name = f"{device.platform}:{device.id}"
    if isinstance(where, jax.NamedSharding):
        name = f"{device.platform} mesh of {' x '.join(f'{size} {axis}' for axis, size in where.mesh.shape.items())}"
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return f"{name} ({device.device_kind}, {memory / 2**30:.0f} GiB)" if memory else name


def resolve_mesh(mesh: Mesh | Mapping[str, int], platform: str | None = None) -> Mesh:
    """Sizes take the first devices of all hosts. Axes become automatic, for XLA to share out the small steps."""
    sizes = mesh_sizes(mesh)
    if isinstance(mesh, Mesh):
        return mesh.update(axis_types=(AxisType.Auto,) * len(sizes))
    devices, count = jax.devices(resolve_device(platform).platform), math.prod(sizes.values())
    if count > len(devices):
        raise InputError(f"a mesh of {sizes} needs {count} devices, and JAX finds {len(devices)}")
    return Mesh(np.reshape(np.array(devices[:count]), tuple(sizes.values())), tuple(sizes))


def mesh_sizes(mesh: Any) -> dict[str, int]:
    """With `model` last, so that its devices are neighbours, and within one host if they can be."""
    sizes = mesh.shape if isinstance(mesh, Mesh | AbstractMesh) else mesh
    if not isinstance(sizes, Mapping) or not sizes or sizes.keys() - {DATA, MODEL}:
        raise InputError(f"a mesh has axes named {DATA!r} and {MODEL!r}, as in {{'model': 4}}, and is not {mesh!r}")
    return {name: as_count(f"the mesh's {name} axis", sizes[name], most=_MOST_DEVICES) for name in sorted(sizes)}


def resolve_where(device: "str | Where | None", mesh: Mesh | Mapping[str, int] | None) -> Where:
    if mesh is None and isinstance(device, jax.NamedSharding):
        device, mesh = None, mesh_at(device)
    if mesh is None:
        return resolve_device(cast(str, device))
    if device is not None and (isinstance(mesh, Mesh) or not isinstance(device, str) or ":" in device):
        raise InputError(f"a mesh has its own devices: beside its sizes, device can name a platform, not {device!r}")
    mesh = resolve_mesh(mesh, device)
    hosts = {each.process_index for each in mesh.devices.flat}
    if hosts != {jax.process_index()} and len(hosts) < jax.process_count():
        raise InputError(f"a mesh must have devices of all {jax.process_count()} hosts, or of this one alone")
    return jax.NamedSharding(mesh, jax.P())


def free_bytes(where: Where) -> int:
    """On each device. All hosts get the same answer, so that they make the same choices."""
    devices = devices_at(where)
    if all(stats := [device.memory_stats() for device in devices]):
        free = min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    else:
        free = free_host_bytes() // len(devices)
    return int(from_every_host(np.int32(free >> 20), where).min()) << 20


def free_host_bytes(group: Path = Path("/sys/fs/cgroup")) -> int:
    """Within a container's limit too. The pages of files count as free."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # No such file, or a limit of "max".
        held = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        return max(0, min(free, int((group / "memory.max").read_text()) - int(held["anon"]) - int(held["shmem"])))
    return free


def spans_hosts(where: Where) -> bool:
    return isinstance(where, jax.NamedSharding) and where.mesh.is_multi_process


def from_every_host(value: Any, where: Where) -> np.ndarray:
    """Each host's value, along a new first axis."""
    if not spans_hosts(where):
        return np.asarray(value)[None]
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(value)


def moved(array: Any, where: Where) -> jax.Array:
    """A copy. JAX moves an array between hosts only within one mesh."""
    source = mesh_at(array.sharding) if isinstance(array, jax.Array) else None
    crosses = source != mesh_at(where) and (spans_hosts(where) or (source and source.is_multi_process))
    return jax.device_put(on_every_host(array) if crosses else array, where, may_alias=False)
