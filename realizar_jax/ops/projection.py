"""Matrix products, with the norm before them and the bias, gate and residual after them in the same call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from realizar_jax.errors import InputError
from realizar_jax.ops.norm import rms_norm
from realizar_jax.ops.operation import Arrays, Operation, conform
from realizar_jax.ops.options import ACTIVATION_GROUP, EXACT_REFERENCE, Options, Rounding
from realizar_jax.weights.packed import PackedArray, Weight, as_float32, format_of, static

Matmul = Callable[[jax.Array, Weight, Options], jax.Array]

SMALLEST_GROUP_MAXIMUM = 1e-30
"""Keeps the inverse scale of a group of zeros finite."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Project:
    """One result `x @ weight.T + bias` for each weight, or `silu(first) * second` alone if `gated`."""

    row_fields: ClassVar[tuple[str, ...]] = ("x", "real", "residual")
    cache_fields: ClassVar[tuple[str, ...]] = ()

    x: Float32[Array, "batch tokens inputs"]
    weights: tuple[Weight, ...]
    biases: tuple[Float32[Array, " outputs"] | None, ...]
    real: Bool[Array, "batch tokens"]
    """False on padding, which kernels skip. Its results are zero."""
    norm: Float32[Array, " inputs"] | None = None
    """The scale of an RMS norm that `x` goes through first."""
    residual: Float32[Array, "batch tokens outputs"] | None = None
    """Added last, to a single result."""
    epsilon: float = static(default=0.0)
    gated: bool = static(default=False)
    options: Options = static()

    def checked(self) -> Self:
        if self.x.ndim != 3:
            raise InputError(f"x must have shape [batch, tokens, inputs], not {self.x.shape}")
        batch, tokens, _ = self.x.shape
        for weight in self.weights:
            if isinstance(weight, PackedArray):
                weight.check()
        shapes = [weight.shape for weight in self.weights]
        outputs, inputs = shapes[0]
        one_result = self.gated or self.residual is not None
        if any(shape[1] != inputs for shape in shapes) or (one_result and shapes != [shapes[0]] * (1 + self.gated)):
            raise InputError(f"weights of shapes {shapes} cannot share a projection")
        return replace(
            self,
            x=conform("x", self.x, (batch, tokens, inputs)),
            biases=tuple(conform("a bias", bias, shape[:1]) for bias, shape in zip(self.biases, shapes, strict=True)),
            real=conform("mask", self.real, (batch, tokens), bool),
            norm=conform("a norm", self.norm, (inputs,)),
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
    return jnp.einsum("...i,oi->...o", x, as_float32(weight), precision="highest")


def project_unfused(call: Project, matmul: Matmul = matmul) -> Arrays:
    """The definition. A back end that has only a matrix product passes its own."""
    x = call.x if call.norm is None else rms_norm(call.x, call.norm, call.epsilon)
    products = [matmul(x, weight, call.options) for weight in call.weights]
    results = [y if bias is None else y + bias for y, bias in zip(products, call.biases, strict=True)]
    if call.gated:
        gate, up = results
        results = [jax.nn.silu(gate) * up]
    if call.residual is not None:
        (only,) = results
        results = [call.residual + only]
    return tuple(jnp.where(call.real[..., None], y, 0) for y in results)


def project_apart(
    call: Project, kernel: Callable[[Project], Arrays], serves: Callable[[Weight], bool], otherwise: Matmul = matmul
) -> Arrays:
    """For weights that cannot share one call of a kernel: each that it serves still gets a call of its own."""

    def one_product(x: jax.Array, weight: Weight, options: Options) -> jax.Array:
        if not serves(weight):
            return otherwise(x, weight, options)
        return kernel(Project(x=x, weights=(weight,), biases=(None,), real=call.real, options=options))[0]

    return project_unfused(call, one_product)


project = Operation[Project]("project", project_unfused)
