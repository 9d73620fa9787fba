"""Matrix products, with the norm before them and the bias, gate and residual after them in the same call."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.errors import InputError
from realizar_jax.ops.experts import matmul_chosen
from realizar_jax.ops.low_rank import updates
from realizar_jax.ops.norm import layer_norm, rms_norm
from realizar_jax.ops.operation import Arrays, Operation, conform, jvp_where_moved
from realizar_jax.ops.options import ACTIVATION_GROUP, EXACT_REFERENCE, Options, Rounding
from realizar_jax.ops.projection_back import ProjectBack, project_back_unfused
from realizar_jax.ops.settling import with_settled_derivative
from realizar_jax.weights.lora import LoraArray
from realizar_jax.weights.packed import PackedArray, Weight, as_float32, fetched, format_of, static, tied_to
from realizar_jax.weights.rearranged import RearrangedArray

Matmul = Callable[[jax.Array, Weight, Options], jax.Array]
Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}

SMALLEST_GROUP_MAXIMUM = 1e-30
"""Keeps the inverse scale of a group of zeros finite."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Project:
    """One result `x @ weight.T + bias` for each weight.

    With an `activation` there is a single result: `activation(first)`, times the second if there are two weights.
    """

    row_fields: ClassVar[tuple[str, ...]] = ("x", "real", "residual", "choice")
    cache_fields: ClassVar[tuple[str, ...]] = ()
    mapped_axes: ClassVar[int] = 0

    x: Float32[Array, "batch tokens inputs"]
    weights: tuple[Weight, ...]
    biases: tuple[Float32[Array, " outputs"] | None, ...]
    real: Bool[Array, "batch tokens"]
    """False on padding, which kernels skip. Its results are zero."""
    norm: Float32[Array, " inputs"] | None = None
    """The scale of a norm that `x` goes through first: a layer norm if it has a bias, and otherwise an RMS norm."""
    norm_bias: Float32[Array, " inputs"] | None = None
    choice: Int32[Array, "batch tokens"] | None = None
    """Which matrix each token meets, when the weights are stacks `[experts, outputs, inputs]`. It is clipped."""
    residual: Float32[Array, "batch tokens outputs"] | None = None
    """Added last, to a single result."""
    epsilon: float = static(default=0.0)
    activation: Activation | None = static(default=None)
    options: Options = static()

    @property
    def gated(self) -> bool:
        return self.activation is not None and len(self.weights) == 2

    def checked(self) -> Self:
        if self.x.ndim != 3:
            raise InputError(f"x must have shape [batch, tokens, inputs], not {self.x.shape}")
        batch, tokens, _ = self.x.shape
        for weight in self.weights:
            if isinstance(weight, PackedArray):
                weight.check()
        shapes = [weight.shape for weight in self.weights]
        if any(len(shape) != 2 + (self.choice is not None) for shape in shapes):
            raise InputError(f"weights of shapes {shapes} must be matrices, or stacks of them with a choice")
        outputs, inputs = shapes[0][-2:]
        one_result = self.activation is not None or self.residual is not None or self.choice is not None
        if any(shape[-1] != inputs for shape in shapes) or (one_result and shapes != [shapes[0]] * (1 + self.gated)):
            raise InputError(f"weights of shapes {shapes} cannot share a projection")
        biases = zip(self.biases, shapes, strict=True)
        return replace(
            self,
            x=conform("x", self.x, (batch, tokens, inputs)),
            weights=fetched(self.weights),
            biases=tuple(conform("a bias", bias, shape[-2:-1]) for bias, shape in biases),
            real=conform("mask", self.real, (batch, tokens), bool),
            norm=conform("a norm", self.norm, (inputs,)),
            norm_bias=conform("a norm's bias", self.norm_bias, (inputs,)),
            choice=conform("choice", self.choice, (batch, tokens), jnp.int32),
            residual=conform("residual", self.residual, (batch, tokens, outputs)),
        )

    def exact(self) -> Self:
        return replace(self, options=EXACT_REFERENCE)


def round_activations(x: jax.Array, rounding: Rounding) -> jax.Array:
    """The float32 values that a kernel's rounded activations stand for."""
    if rounding == "float32":
        return x
    if rounding == "bfloat16":
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // ACTIVATION_GROUP, ACTIVATION_GROUP)
    largest = jnp.abs(groups).max(-1, keepdims=True)
    codes = jnp.round(groups * (127 / jnp.maximum(largest, SMALLEST_GROUP_MAXIMUM)))
    return (codes * (largest * (1 / 127))).reshape(x.shape)


def matmul(x: jax.Array, weight: Weight, options: Options) -> jax.Array:
    x = round_activations(x, options.rounding(format_of(weight)))
    return jnp.einsum("...i,oi->...o", x, as_float32(tied_to(weight, x)), precision="highest")


def project_unfused(call: Project, matmul: Matmul = matmul) -> Arrays:
    """The definition. A back end that has only a matrix product passes its own."""
    return _around_products(call, functools.partial(_product, call, matmul))


def project_apart(
    call: Project, kernel: Callable[[Project], Arrays], serves: Callable[[Weight], bool], otherwise: Matmul = matmul
) -> Arrays:
    """For weights that cannot share one call of a kernel: each that it serves still gets a call of its own."""

    def product(x: jax.Array, weight: Weight) -> jax.Array:
        if not serves(weight):
            return _product(call, otherwise, x, weight)
        bare = Project(x=x, weights=(weight,), biases=(None,), real=call.real, choice=call.choice, options=call.options)
        return kernel(bare)[0]

    return _around_products(call, product)


def _product(call: Project, matmul: Matmul, x: jax.Array, weight: Weight) -> jax.Array:
    if call.choice is None:
        return matmul(x, weight, call.options)
    tokens = jax.lax.collapse(round_activations(x, call.options.rounding(format_of(weight))), 0, 2)
    products = matmul_chosen(tokens, weight, call.choice.ravel().clip(0, weight.shape[0] - 1))
    return products.reshape(*call.choice.shape, weight.shape[1])


def _around_products(call: Project, product: Callable[[jax.Array, Weight], jax.Array]) -> Arrays:
    x = normed(call)
    products = [product(x, weight) for weight in call.weights]
    return finished(call, _with_biases(products, call.biases))


def _with_biases(products: Sequence[jax.Array], biases: Sequence[jax.Array | None]) -> list[jax.Array]:
    return [y if bias is None else y + bias for y, bias in zip(products, biases, strict=True)]


def normed(call: Project) -> jax.Array:
    """What meets the weights."""
    if call.norm is None:
        return call.x
    x, bias, epsilon = call.x, call.norm_bias, call.epsilon
    return rms_norm(x, call.norm, epsilon) if bias is None else layer_norm(x, call.norm, bias, epsilon)


def finished(call: Project, results: Sequence[jax.Array]) -> Arrays:
    """The call's results, from each product with its bias."""
    if call.activation:
        activated = ACTIVATIONS[call.activation](results[0])
        results = [activated * results[1] if call.gated else activated]
    if call.residual is not None:
        (only,) = results
        results = [call.residual + only]
    return tuple(jnp.where(call.real[..., None], y, 0) for y in results)


def _bare_products(call: Project) -> Arrays:
    """Each product with its bias, from as few calls as can be."""
    bare = replace(call, activation=None, residual=None)
    if call.choice is None:
        return project(bare)
    pairs = zip(call.weights, call.biases, strict=True)
    return tuple(project(replace(bare, weights=(weight,), biases=(bias,)))[0] for weight, bias in pairs)


# Reverse mode keeps what goes into these, and none of the steps within them.
_normed, _finished = jax.checkpoint(normed), jax.checkpoint(finished)


def _derivative(call: Project, moved: Project) -> tuple[Arrays, Arrays] | None:
    """With frozen weights, tangents meet them in float32 kernels, and no product is computed twice."""
    if jax.tree.leaves(moved.weights):
        return None
    if call.activation:
        return jvp_where_moved(lambda call: _finished(call, _bare_products(call)), call, moved)
    results = _project(call)
    if jax.tree.leaves((moved.x, moved.norm, moved.norm_bias)):
        x = moved.x if call.norm is None else jvp_where_moved(_normed, call, moved)[1]
        slopes = _project(_linear(x, call))
    else:
        slopes = tuple(map(jnp.zeros_like, results))
    if jax.tree.leaves((moved.biases, moved.residual)):
        slopes = finished(replace(call, residual=moved.residual), _with_biases(slopes, moved.biases))
    return results, slopes


def _linear(x: jax.Array, call: Project | ProjectBack) -> Project:
    weights, options = call.weights, replace(call.options, precision="exact")
    biases = (None,) * len(weights)
    return Project(x=x, weights=weights, biases=biases, real=call.real, choice=call.choice, options=options)


def _transpose(call: Project, ys: Arrays) -> dict[str, jax.Array]:
    """Of a call from `_linear`."""
    back = ProjectBack(ys=ys, weights=call.weights, real=call.real, choice=call.choice, options=call.options)
    return {"x": _project_back(back)[0]}


def _back_derivative(call: ProjectBack, moved: ProjectBack) -> tuple[Arrays, Arrays] | None:
    if jax.tree.leaves(moved.weights):
        return None
    ys = tuple(jnp.zeros_like(y) if slope is None else slope for y, slope in zip(call.ys, moved.ys, strict=True))
    return _project_back(call), _project_back(replace(call, ys=ys))


_project = Operation[Project]("project", project_unfused, derivative=_derivative, transpose=_transpose)
_project_back = Operation[ProjectBack](
    "project_back",
    project_back_unfused,
    derivative=_back_derivative,
    transpose=lambda call, xs: {"ys": _project(_linear(xs[0], call))},
)


def project(call: Project) -> Arrays:
    """Kernels see every matrix as it is stored."""
    first = call.weights[0]
    if any(isinstance(weight, LoraArray) for weight in call.weights):
        return _project_adapted(call.checked())
    if call.residual is not None:
        call = replace(call, residual=with_settled_derivative(call.residual, call.options))
    if not any(isinstance(weight, RearrangedArray) for weight in call.weights):
        return _project(call)
    if isinstance(first, RearrangedArray) and len(call.weights) == 1 and call.norm is None:
        return _project(replace(call, x=first.arrange(call.checked().x), weights=(first.data,)))
    return project_apart(call.checked(), project, lambda _: True)


def _project_adapted(call: Project) -> Arrays:
    """The base matrices still share one call."""
    adapted = {index: weight for index, weight in enumerate(call.weights) if isinstance(weight, LoraArray)}
    call = replace(call, x=_normed(call), norm=None, norm_bias=None)
    bases = tuple(adapted[index].data if index in adapted else weight for index, weight in enumerate(call.weights))
    added = updates(call.x, [weight.factors for weight in adapted.values()], call.options)
    call = replace(call, weights=bases)
    if len(bases) == 1 and call.activation is None:
        return project(replace(call, residual=added[0] if call.residual is None else call.residual + added[0]))
    products = list(_bare_products(call))
    for index, update in zip(adapted, added, strict=True):
        products[index] += update
    return _finished(call, products)
