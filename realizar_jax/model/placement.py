"""Where a model's weights were put."""

from dataclasses import dataclass
from typing import cast

import jax
from jax.sharding import AbstractMesh, Mesh

from realizar_jax.weights.split import MODEL


@dataclass(frozen=True)
class Placement:
    mesh: Mesh | None = None
    streamed: tuple[int, ...] = ()
    """The layers whose matrices are in memory only while they run."""
    memory_budget: int | None = None
    """If the user gave one."""


type Where = jax.Device | jax.NamedSharding
"""What `Model.device` gives."""


def mesh_at(where: Where | jax.sharding.Sharding) -> Mesh | None:
    return cast(Mesh, where.mesh) if isinstance(where, jax.NamedSharding) else None


def devices_at(where: Where) -> list[jax.Device]:
    """Those of this host."""
    mesh = mesh_at(where)
    return [where] if mesh is None else mesh.local_devices


def first_device(where: Where) -> jax.Device:
    return devices_at(where)[0]


def count_parts(mesh: Mesh | AbstractMesh | None) -> int:
    """Among how many devices the weights are split."""
    return 1 if mesh is None else mesh.shape.get(MODEL, 1)
