"""Running a block on a mesh. Each device runs the same code on its own rows, and its own heads, units or experts.

A half takes and gives the whole residual, so its one exchange is the sum that ends it. A site within it is put
together only if it is read or edited.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import jax
from jax import P
from jax.sharding import Mesh

from realizar_jax.errors import UnsupportedError
from realizar_jax.model.cache_layers import layer_specs
from realizar_jax.model.context import Context
from realizar_jax.model.model import Model
from realizar_jax.model.placement import count_parts
from realizar_jax.model.splits import site_splits, weight_splits
from realizar_jax.model.taps import UNTAPPED, Taps
from realizar_jax.ops import Project, project
from realizar_jax.ops.mesh import on_each_device, row_axis
from realizar_jax.weights.lora import LoraArray
from realizar_jax.weights.packed import as_float32
from realizar_jax.weights.split import MODEL, Split
from realizar_jax.weights.split_array import INPUTS, OUTPUTS, SplitArray


def across_the_mesh[Half: Callable[..., Any]](half: Half) -> Half:
    """For `half(weights, x, [cached,] context, taps, **rows)`, which gives `x` and any `cached`.

    It must have the name of its weights in a `Layer`.
    """
    kind, signature = half.__name__, inspect.signature(half)

    def run(weights: Any, x: jax.Array, cached: list[Any], context: Context, taps: Taps, others: Any) -> Any:
        mesh = cast(Mesh, context.mesh)
        rows, parts = row_axis(mesh, len(x)), count_parts(mesh)
        splits, specs = weight_splits(context.config, parts), {}
        for name in (field.name for field in dataclasses.fields(weights) if not field.metadata.get("static")):
            if (weight := getattr(weights, name)) is not None:
                weight, specs[name] = _in_parts(weight, splits.get(f"{kind}.{name}"))
                weights = replace(weights, **{name: weight})

        def on_this_device(weights: Any, x: Any, cached: Any, context: Context, plan: Any, others: Any) -> Any:
            weights = replace(weights, **{name: _own(getattr(weights, name)) for name in specs})
            sites = site_splits(context.config, parts)[kind] if parts > 1 else {}
            own = _OwnTaps(Taps(*plan), rows, sites, in_experts=kind == "experts" and parts > 1)
            return half(weights, x, *cached, replace(context, mesh=None, parts=parts), own, **others), own.captured

        cache_specs = [layer_specs(layer, mesh) for layer in cached]
        inputs = replace(weights, **specs), P(rows), cache_specs, P(rows), P(), P(rows)
        outputs = (P(rows), *cache_specs) if cached else P(rows), P()
        result, captured = on_each_device(on_this_device, mesh, inputs, outputs)(
            weights, x, cached, context, (taps.plan, taps.tokens), others
        )
        taps.captured |= captured
        return result

    @functools.wraps(half)
    def anywhere(*args: Any, **named: Any) -> Any:
        given = signature.bind(*args, **named).arguments
        if given["context"].mesh is None:
            return half(*args, **named)
        weights, x, context = map(given.pop, ("weights", "x", "context"))
        cached = [given.pop("cached")] if "cached" in given else []
        return run(weights, x, cached, context, given.pop("taps", UNTAPPED), given)

    return cast(Half, anywhere)


def project_to_words(model: Model, call: Project) -> jax.Array:
    """The output head's product. Each device has some of the words, and all get every logit."""
    if (mesh := model.mesh) is None:
        return project(call)[0]
    splits, rows = weight_splits(model.config, count_parts(mesh)), P(row_axis(mesh, len(call.x)))
    weight, weight_spec = _in_parts(call.weights[0], splits.get("head"))
    bias, bias_spec = _in_parts(call.biases[0], splits.get("head_bias"))

    def on_this_device(weight: Any, bias: Any, norm: Any, x: jax.Array, real: jax.Array) -> jax.Array:
        own = replace(call, x=x, real=real, weights=(_own(weight),), biases=(bias,), norm=norm[0], norm_bias=norm[1])
        (logits,) = project(own)
        return _whole(logits, splits["head"][1]) if splits else logits

    run = on_each_device(on_this_device, mesh, (weight_spec, bias_spec, P(), rows, rows), rows)
    return run(weight, bias, (call.norm, call.norm_bias), call.x, call.real)


def _in_parts(weight: Any, how: tuple[int, Split] | None) -> tuple[Any, Any]:
    """The weight with a part for each device, and the specs that give each its own."""
    if weight is None or how is None:
        return weight, P()
    axis, split = how
    if isinstance(weight, LoraArray):
        name = "b" if axis == OUTPUTS else "a"
        (base, base_spec), (factor, spec) = _in_parts(weight.data, how), _in_parts(getattr(weight.factors, name), how)
        shape = (split.room, weight.shape[1]) if axis == OUTPUTS else (weight.shape[0], split.room)
        factors: Any = replace(weight.factors, **{name: factor}), {"a": P(), "b": P(), name: spec}
        specs = replace(weight, shape=shape, data=base_spec, factors=replace(weight.factors, **factors[1]))
        return replace(weight, shape=shape, data=base, factors=factors[0]), specs
    if isinstance(weight, SplitArray) and (weight.axis, weight.split) == how:
        return weight if split.items.size == split.length else jax.tree.map(_frozen, weight), P(MODEL)
    # Vectors are small. A matrix is here only if a user has put it in whole.
    values = weight if isinstance(weight, jax.Array) else as_float32(weight)
    return split.spread(values, axis), P(None, MODEL) if axis == INPUTS else P(MODEL)


def _own(weight: Any) -> Any:
    if isinstance(weight, LoraArray):
        return replace(weight, data=_own(weight.data))
    return weight.own() if isinstance(weight, SplitArray) else weight


@jax.custom_jvp
def _frozen(array: jax.Array) -> jax.Array:
    return array


@_frozen.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise UnsupportedError(
        "a matrix whose parts have padding or copies has no derivative: make it whole with dequantize(model, name)"
    )


def _whole(x: jax.Array, split: Split) -> jax.Array:
    return split.joined(jax.lax.all_gather(x, MODEL, axis=2, tiled=True), 2)


class _OwnTaps(Taps):
    """Within `shard_map`. Captures and edits see a site just as they would on one device."""

    def __init__(self, taps: Taps, rows: str | None, splits: Mapping[str, Split], *, in_experts: bool) -> None:
        super().__init__(taps.plan, taps.tokens)
        self._rows, self._splits, self._in_experts = rows, splits, in_experts

    def __call__(self, part: str, x: jax.Array, within: jax.Array | None = None) -> jax.Array:
        if not self.uses(part):
            return x
        split, whole = self._splits.get(part), x
        if split:
            whole = _whole(x, split)
        elif self._in_experts and part == "mlp.hidden":  # It is zero but on the device that has the expert.
            whole = jax.lax.psum(x, MODEL)
        if self._rows:
            whole, within = jax.lax.all_gather((whole, within), self._rows, tiled=True)
        whole = super().__call__(part, whole, within)
        if not self.edits(part):
            return x
        if self._rows:
            whole = jax.lax.dynamic_slice_in_dim(whole, jax.lax.axis_index(self._rows) * len(x), len(x))
        return split.own(whole, 2) if split else whole
