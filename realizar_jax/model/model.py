"""A model's weights, as an immutable pytree."""

import difflib
import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from realizar_jax import display
from realizar_jax.errors import InputError
from realizar_jax.model.config import Config
from realizar_jax.model.editing import Edit, Edits, as_edits
from realizar_jax.model.layers import Attention, Delta, Experts, Layer, Mlp
from realizar_jax.model.placement import Placement, count_parts, first_device, mesh_at
from realizar_jax.model.summary import model_html, weight_rows
from realizar_jax.model.values import signature
from realizar_jax.ops.backends import AttentionKind, DeltaKind, backend
from realizar_jax.ops.options import Kernels, Options, Precision
from realizar_jax.weights.packed import PackedArray, Weight, format_of, static, unwrapped
from realizar_jax.weights.split_array import SplitArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """A weight's name is its path here, such as `layers.0.attention.q`."""

    embedding: Weight
    position_embedding: Weight | None = None
    layers: tuple[Layer, ...]
    final_norm: jax.Array
    final_norm_bias: jax.Array | None = None
    head: Weight | None = None
    """None when the embedding serves as the output head too."""
    head_bias: jax.Array | None = None
    edits: tuple[Edit, ...] = ()
    """Made in every pass through the model."""
    config: Config = static()
    options: Options = static()
    remat: bool = static(default=False)
    placement: Placement = static(default=Placement())

    def __post_init__(self) -> None:
        """`jax.device_put` keeps static fields, so the mesh is read again from where the arrays now are."""
        norm, mesh = self.final_norm, self.placement.mesh
        if isinstance(norm, jax.Array) and not isinstance(norm, jax.core.Tracer) and norm.committed:
            parts = self.embedding.split.parts if isinstance(self.embedding, SplitArray) else count_parts(mesh)
            found = mesh_at(norm.sharding)
            found = found if found and not found.explicit_axes and count_parts(found) == parts else None
            object.__setattr__(self, "placement", replace(self.placement, mesh=found))

    @classmethod
    def from_weights(cls, config: Config, weights: Mapping[str, Weight], options: Options) -> Self:
        _check_weights(config.weight_shapes(), weights)
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, weight in weights.items():
            owner, _, field = name.rpartition(".")
            parts[owner][field] = weight
        layers = tuple(_layer(config, index, parts) for index in range(config.layers))
        return cls(**parts[""], layers=layers, config=config, options=options)

    @property
    def weights(self) -> Mapping[str, Weight]:
        """Every weight by name. `np.asarray` or `.dequantize()` gives a packed one's values."""
        leaves = jax.tree.leaves_with_path(replace(self, edits=()), is_leaf=lambda node: isinstance(node, PackedArray))
        named = {jax.tree_util.keystr(path, simple=True, separator="."): weight for path, weight in leaves}
        return MappingProxyType(named)

    def with_weights(self, replacements: Mapping[str, PackedArray | ArrayLike]) -> Self:
        """A model that shares all other weights with this one. A dense array can replace a packed one."""
        placed = {name: _as_weight(value) for name, value in replacements.items()}
        changed = self.from_weights(self.config, {**self.weights, **placed}, self.options)
        return replace(changed, edits=self.edits, remat=self.remat, placement=self.placement)

    def with_edits(self, edits: Edits) -> Self:
        """A model that makes these edits, after any that this one makes, wherever it is used. Copies nothing."""
        added = as_edits(edits, self.config)
        return replace(self, edits=self.edits + added) if added else self

    def with_options(
        self, *, precision: Precision | None = None, kernels: Kernels | None = None, remat: bool | None = None
    ) -> Self:
        """The same weights, computed another way. Copies nothing.

        With `remat`, reverse mode keeps only each layer's input, and runs the layer again for the rest.
        """
        options = Options(precision or self.options.precision, kernels or self.options.kernels)
        return replace(self, options=options, remat=self.remat if remat is None else bool(remat))

    @property
    def output_head(self) -> Weight:
        return self.embedding if self.head is None else self.head

    @property
    def weights_with_head(self) -> Mapping[str, Weight]:
        """A tied embedding is there under both names."""
        return {**self.weights, "head": self.output_head}

    @property
    def without_layers(self) -> Self:
        """For a program that needs none: each argument costs time when it is traced, and again at every call."""
        return replace(self, layers=())

    @property
    def cache_dtype(self) -> jnp.dtype:
        return self.options.cache_dtype

    @property
    def device(self) -> jax.Device | jax.NamedSharding:
        """Where `jax.device_put` puts an array beside the model. On a mesh, that is on all its devices."""
        data = jax.tree.leaves(self.embedding)[0]
        if (mesh := self.mesh) or isinstance(getattr(data, "sharding", None), jax.NamedSharding):
            return jax.NamedSharding(mesh or data.sharding.mesh, jax.P())
        if not isinstance(data, jax.Array):
            raise InputError("the model is on no device: use jax.device_put(model, device)")
        return data.devices().pop()

    @property
    def platform(self) -> str:
        return first_device(self.device).platform

    @property
    def mesh(self) -> Mesh | None:
        return self.placement.mesh

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(replace(self, edits=())))

    def kernels(self, *, rows: int = 1, cache_dtype: DTypeLike | None = None) -> dict[str, str]:
        """Which kernel serves each operation of a decode step, such as `{"Q4_K": "avx2", ...}`."""
        device, dtype = first_device(self.device), self.cache_dtype if cache_dtype is None else jnp.dtype(cache_dtype)
        kernels = backend("cuda" if "cuda" in device.client.platform_version else device.platform, self.options)
        served: dict[str, set[str]] = defaultdict(set)
        for weight in self._unlike_matrices:
            tokens = rows * self.config.active_experts if len(weight.shape) == 3 else rows
            kernel = kernels and kernels.matmul_kernel(unwrapped(weight), self.options, tokens)
            served[format_of(weight).name].add(kernel or "reference")
        config = self.config
        pairs = 0 if config.rope_base is None else config.rope_pairs
        if any(layer.attention for layer in self.layers):
            kind = AttentionKind(config.head_size, dtype, pairs, self.options)
            served["attention"].add((kernels and kernels.attention_kernel(kind)) or "reference")
        if any(layer.delta for layer in self.layers):
            sizes = config.delta_key_size, config.delta_value_size, config.delta_value_heads // config.delta_key_heads
            kernel = kernels and kernels.delta_kernel(DeltaKind(*sizes, self.options))
            served["delta"].add(kernel or "reference")
        return {operation: ", ".join(sorted(names)) for operation, names in sorted(served.items())}

    @functools.cached_property  # Every generation reports its kernels.
    def _unlike_matrices(self) -> list[Weight]:
        """One of each kind among those that are multiplied by."""
        named = self.weights_with_head.items()
        matrices = [weight for name, weight in named if weight.shape[1:] and not name.endswith(("embedding", "conv"))]
        return list({signature(weight): weight for weight in matrices}.values())

    def to_frame(self) -> Any:
        """A DataFrame with each weight's type, shape and size."""
        return display.data_frame(weight_rows(self.weights), "weight")

    def _repr_html_(self) -> str:
        return model_html(self.config, self.options, self.weights, self.edits)

    def __repr__(self) -> str:
        config, options, edits = self.config, self.options, "".join(f", {edit}" for edit in self.edits)
        return (
            f"Model({config.family}, {config.layers} layers, width {config.width}, "
            f"precision={options.precision!r}, kernels={options.kernels!r}{edits})"
        )


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"a Model is needed, as `load` gives, not {type(model).__name__}")
    if model.placement.mesh and (current := jax.sharding.get_abstract_mesh()).explicit_axes:
        raise InputError(
            f"the mesh that is set has explicit axes {current.explicit_axes}: use jax.set_mesh(model.mesh)"
        )


def _layer(config: Config, index: int, parts: Mapping[str, Mapping[str, Any]]) -> Layer:
    attention = functools.partial(
        Attention,
        scale=(config.query_scalar or config.head_size) ** -0.5 / (index + 1 if config.scores_shrink_by_layer else 1),
        window=config.window if config.kind(index) == "sliding_attention" else None,
    )
    kinds: dict[str, Any] = {"attention": attention, "delta": Delta, "mlp": Mlp, "experts": Experts}
    prefix = f"layers.{index}."
    return Layer(**{name: kind(**parts[prefix + name]) for name, kind in kinds.items() if prefix + name in parts})


def _as_weight(value: PackedArray | ArrayLike) -> Weight:
    if isinstance(value, PackedArray):
        return value
    array = jnp.asarray(value)
    stays = array.ndim >= 2 and array.dtype in (jnp.float16, jnp.bfloat16)
    return array if stays else array.astype(jnp.float32)


def _check_weights(shapes: Mapping[str, tuple[int, ...]], weights: Mapping[str, Weight]) -> None:
    for name, weight in weights.items():
        if name not in shapes:
            hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, shapes, 1))
            raise InputError(f"the model has no weight named {name!r}{hint}")
        if tuple(weight.shape) != shapes[name]:
            raise InputError(f"{name} must have shape {shapes[name]}, not {tuple(weight.shape)}")
    if missing := [name for name in shapes if name not in weights]:
        raise InputError(f"weight {missing[0]} is missing")
