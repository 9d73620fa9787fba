"""Makes a JAX primitive of a `jax.numpy` definition, so that kernels work under jit, vmap, jvp and grad."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Protocol, Self

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.ops.backends import PLATFORMS, backend
from realizar_jax.ops.options import Options
from realizar_jax.weights.packed import PackedArray

type Arrays = tuple[jax.Array, ...]


class Call(Protocol):
    """All the arguments of an operation, as one dataclass pytree."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    row_fields: ClassVar[tuple[str, ...]]
    """The fields whose leading axis counts independent rows, as it does in every result."""
    cache_fields: ClassVar[tuple[str, ...]]
    """Row fields that come back as the last results."""

    @property
    def options(self) -> Options: ...

    @property
    def mapped_axes(self) -> int:
        """Those that vmap has left before the cache's rows. XLA would copy a cache that is reshaped within a loop."""

    def checked(self) -> Self:
        """The same call with every array of its declared type and shape, since kernels trust both."""

    def exact(self) -> Self:
        """The same call with no rounding, which is the function that gets differentiated."""


class PlainCall:
    """A call that has no cache, rounds nothing and is only made with arrays that fit."""

    cache_fields: ClassVar[tuple[str, ...]] = ()
    mapped_axes: ClassVar[int] = 0

    def checked(self) -> Self:
        return self

    def exact(self) -> Self:
        return self


def conform(name: str, array: Any, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Any:
    """An optional argument, converted to `dtype`. Its shape must be right, with no broadcasting."""
    if array is None:
        return None
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    return array if array.dtype == dtype else array.astype(dtype)


def jvp_where_moved(function: Callable[[Any], Any], primal: Any, moved: Any) -> tuple[Any, Any]:
    """`jax.jvp` of a function of one pytree. `moved` is that pytree of tangents, with None for each that is zero."""
    tree: Any
    leaves, tree = jax.tree.flatten(primal)
    tangents = {index: tangent for index, tangent in enumerate(tree.flatten_up_to(moved)) if tangent is not None}

    def of_moving(moving: dict[int, jax.Array]) -> Any:
        return function(tree.unflatten([moving.get(index, leaf) for index, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, [{index: leaves[index] for index in tangents}], [tangents])


class Operation[CallT: Call]:
    """`derivative(call, moved)` gives the results and their tangents, or None to leave them to the definition.

    `transpose(call, cotangents)` is for a call that is linear in some fields, and gives the cotangents of those.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[[CallT], Arrays],
        *,
        derivative: Callable[[CallT, CallT], tuple[Arrays, Arrays] | None] = lambda call, moved: None,
        transpose: Callable[[CallT, Arrays], dict[str, Any]] | None = None,
    ) -> None:
        self._name, self._definition, self._derivative = name, definition, derivative
        self._primitive = primitive = Primitive(f"realizar_{name}")
        primitive.multiple_results = True
        self._compiled = jax.jit(primitive.bind, static_argnames="tree")
        primitive.def_impl(self._run_now)
        self._traced_types = functools.lru_cache(maxsize=1024)(self._trace_types)
        primitive.def_abstract_eval(self._result_types)
        ad.primitive_jvps[primitive] = self._jvp
        if transpose:
            ad.primitive_transposes[primitive] = functools.partial(_transposed, transpose)
        batching.primitive_batchers[primitive] = self._batch
        for platform in (None, *PLATFORMS):
            mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(self._run, platform)), platform)

    def __call__(self, call: CallT) -> Arrays:
        leaves, tree = jax.tree.flatten(call.checked())
        return tuple(self._primitive.bind(*leaves, tree=tree))

    def _run_now(self, *leaves: Any, tree: Any) -> Any:
        # Both settings make jit fall back on running its primitives one by one, which would come back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return self._compiled(*leaves, tree=tree)

    def _run(self, platform: str | None, *leaves: Any, tree: Any) -> Arrays:
        call = tree.unflatten(leaves)
        kernels = backend(platform, call.options)
        has_work = all(leaf.size for leaf in leaves)
        if call.mapped_axes and not (kernels and has_work and kernels.takes_mapped_axes(call)):
            return self._folded(call)
        return getattr(kernels, self._name, self._definition)(call) if has_work else self._definition(call)

    def _folded(self, call: Any) -> Arrays:
        """With the cache's mapped axes merged into its rows, and back again."""
        cache = {name: array for name in call.cache_fields if (array := getattr(call, name)) is not None}
        folded = {name: jax.lax.collapse(array, 0, call.mapped_axes + 1) for name, array in cache.items()}
        results = self(replace(call, **folded))
        shapes = [result.shape for result in results[: -len(cache)]] + [array.shape for array in cache.values()]
        return tuple(map(jax.lax.reshape, results, shapes))

    def _result_types(self, *types: Any, tree: Any) -> list[Any]:
        """Those of the definition on dense weights, since tracing how to unpack them would take most of the time."""
        call = jax.tree.map(_as_dense, tree.unflatten(types), is_leaf=lambda node: isinstance(node, PackedArray))
        leaves, tree = jax.tree.flatten(call)
        return self._traced_types(*leaves, tree=tree)

    def _trace_types(self, *types: Any, tree: Any) -> list[Any]:
        return jax.make_jaxpr(functools.partial(self._run, None, tree=tree))(*types).out_avals

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, tree: Any) -> tuple[Any, Any]:
        moving = {index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
        if any(primals[index].dtype == np.float16 for index in _leaves_of(tree, "cache_fields") & moving):
            raise UnsupportedError(
                "a derivative would pass through a float16 cache, which is too narrow to hold it: "
                "make the cache with init_cache(..., dtype='float32')"
            )
        call = tree.unflatten(primals)
        moved = tree.unflatten([tangent if index in moving else None for index, tangent in enumerate(tangents)])
        derivative = functools.partial(jvp_where_moved, self._folded) if call.mapped_axes else self._derivative
        results, slopes = derivative(call, moved) or (
            self._primitive.bind(*primals, tree=tree),
            # Rematerialised, or reverse mode would keep every unpacked matrix until the backward pass.
            jvp_where_moved(jax.checkpoint(lambda call: self._definition(call.exact())), call, moved)[1],
        )
        return list(results), [slope.astype(result.dtype) for result, slope in zip(results, slopes, strict=True)]

    def _batch(self, leaves: Sequence[Any], axes: Sequence[int | None], *, tree: Any) -> tuple[Any, Any]:
        size = next(leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None)
        mapped = {index for index, axis in enumerate(axes) if axis is not None}
        rows = _leaves_of(tree, "row_fields")
        leaves = [
            batching.bdim_at_front(leaf, axis, size) if index in mapped | rows else leaf
            for index, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
        ]
        if mapped <= rows:
            # The new axis is only more rows, so the weights are still read once.
            plain = rows - _leaves_of(tree, "cache_fields")
            merged = [jax.lax.collapse(leaf, 0, 2) if index in plain else leaf for index, leaf in enumerate(leaves)]
            results, count = self._primitive.bind(*merged, tree=tree), leaves[min(plain)].shape[1]
            first_cached = len(results) - len(rows - plain)
            results[:first_cached] = [x.reshape(size, count, *x.shape[1:]) for x in results[:first_cached]]
        else:

            def one(sliced: dict[int, jax.Array]) -> Any:
                return self._primitive.bind(*(sliced.get(i, leaf) for i, leaf in enumerate(leaves)), tree=tree)

            results = jax.lax.map(one, {index: leaves[index] for index in mapped | rows})
        return results, [0] * len(results)


def _as_dense(node: Any) -> Any:
    return jax.core.ShapedArray(node.shape, np.dtype(np.float32)) if isinstance(node, PackedArray) else node


def _transposed(transpose: Callable[..., dict[str, Any]], cotangents: Sequence[Any], *leaves: Any, tree: Any) -> Any:
    call, nothing = tree.unflatten(leaves), tree.unflatten([None] * len(leaves))
    found = replace(nothing, **transpose(call, tuple(map(ad.instantiate_zeros, cotangents))))
    pairs = zip(leaves, tree.flatten_up_to(found), strict=True)
    return [cotangent if ad.is_undefined_primal(leaf) else None for leaf, cotangent in pairs]


def _leaves_of(tree: Any, fields: Literal["row_fields", "cache_fields"]) -> set[int]:
    """Where those fields lie among a call's leaves."""
    numbered = tree.unflatten(range(tree.num_leaves))
    return set(jax.tree.leaves([getattr(numbered, name) for name in getattr(numbered, fields)]))
