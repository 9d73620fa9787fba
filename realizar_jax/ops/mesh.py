"""How rows are shared among the devices of a mesh."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from realizar_jax.weights.split import DATA


def count_groups(mesh: Mesh | AbstractMesh | None) -> int:
    """Among how many devices rows are shared."""
    return 1 if mesh is None else mesh.shape.get(DATA, 1)


def row_groups(mesh: Mesh | AbstractMesh | None, rows: int) -> int:
    """Rows that do not divide along the `data` axis run whole on every device."""
    return 1 if rows % count_groups(mesh) else count_groups(mesh)


def row_axis(mesh: Mesh | AbstractMesh, rows: int) -> str | None:
    return DATA if row_groups(mesh, rows) > 1 else None


def on_each_device(function: Callable[..., Any], mesh: Mesh | AbstractMesh, inputs: Any, outputs: Any) -> Any:
    # Kernels do not say along which axes their results vary. With no jit, it would run one primitive at a time.
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False))


def by_rows(function: Callable[..., Any], mesh: Mesh | None, *args: Any) -> Any:
    """For arrays whose rows are independent. XLA cannot share out a kernel, and would give every device all of them."""
    if mesh is None:
        return function(*args)
    rows = jax.P(row_axis(mesh, len(args[0])))
    return on_each_device(function, mesh, rows, rows)(*args)


def whole_specs(tree: Any) -> Any:
    return jax.tree.map(lambda _: jax.P(), tree)


def shardings(tree: Any, mesh: Mesh) -> Any:
    """A node with a method `specs` says how it is split. Every device, and so every host, has the whole of all else."""

    def has_specs(node: Any) -> bool:
        return hasattr(node, "specs")

    specs = jax.tree.map(lambda node: node.specs(mesh) if has_specs(node) else jax.P(), tree, is_leaf=has_specs)
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)


def laid_out[Tree](tree: Tree, mesh: Mesh | None) -> Tree:
    return tree if mesh is None else jax.lax.with_sharding_constraint(tree, shardings(tree, mesh))
