"""How rows are shared among the devices of a mesh."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from realizar_jax.weights.split import DATA


def row_groups(mesh: Mesh | AbstractMesh | None, rows: int) -> int:
    """Rows that do not divide along the `data` axis run whole on every device."""
    groups = 1 if mesh is None else mesh.shape.get(DATA, 1)
    return 1 if rows % groups else groups


def row_axis(mesh: Mesh | AbstractMesh, rows: int) -> str | None:
    return DATA if row_groups(mesh, rows) > 1 else None


def on_each_device(function: Callable[..., Any], mesh: Mesh | AbstractMesh, inputs: Any, outputs: Any) -> Any:
    # Kernels do not say along which axes their results vary. With no jit, it would run one primitive at a time.
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False))
