"""What a model is, apart from its weights. Hashable, so it is static under `jax.jit`."""

from dataclasses import dataclass
from typing import Literal, get_args

from realizar_jax.errors import InputError
from realizar_jax.model.rope import LongRope, RopeScaling
from realizar_jax.ops.projection import ACTIVATIONS, Activation

SIZE_FIELDS = ("vocab_size", "width", "layers", "heads", "kv_heads", "head_size", "ffn_width", "context_length")
DELTA_FIELDS = ("delta_key_heads", "delta_value_heads", "delta_key_size", "delta_value_size", "delta_taps")

LayerKind = Literal["full_attention", "sliding_attention", "linear_attention"]
type Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Config:
    family: str
    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    """Of the dense MLPs. Zero if every layer has experts."""
    context_length: int
    norm_epsilon: float
    eos_tokens: tuple[int, ...] = ()

    rope_base: float | None
    """None means a learned embedding for each position, in place of rotation."""
    rope_size: int | None = None
    """How many of a head's dimensions turn, if not all."""
    rope_scaling: RopeScaling | None = None
    sliding_rope_base: float | None = None
    """If given, layers with a window turn by this base, with no scaling."""

    layer_kinds: tuple[LayerKind, ...] | None = None
    """None means full attention throughout. Linear attention is Gated DeltaNet."""
    window: int | None = None
    query_scalar: float | None = None
    """Scores are divided by the root of this, if not by that of `head_size`."""
    scores_shrink_by_layer: bool = False
    """Scores are also divided by the layer's number, counted from one."""
    score_cap: float | None = None
    qk_norm: bool = False
    attention_gate: bool = False

    layer_norm: bool = False
    """Layer norms with a bias, in place of RMS norms."""
    post_norms: bool = False
    """A norm on what attention and the MLP give, before it joins the residual."""
    parallel: bool = False
    """The MLP reads the same normed input as attention."""
    activation: Activation = "silu"
    gated_mlp: bool = True

    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    tied_embeddings: bool = False
    scaled_embeddings: bool = False
    """Input embeddings are multiplied by the root of the width."""
    logit_cap: float | None = None

    experts: int = 0
    active_experts: int = 0
    expert_width: int = 0
    shared_expert_width: int = 0
    normalized_routing: bool = False
    """The shares of the chosen experts are scaled to sum to one."""
    dense_layers: tuple[int, ...] = ()
    """The layers that keep a dense MLP in a model with experts."""

    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_size: int = 0
    delta_value_size: int = 0
    delta_taps: int = 0
    """The length of the convolution."""

    def __post_init__(self) -> None:
        self._check_sizes()
        kinds = self.layer_kinds or ()
        if self.layer_kinds is not None and (len(kinds) != self.layers or set(kinds) - set(get_args(LayerKind))):
            raise InputError(
                f"each of {self.layers} layers must have one of the kinds {', '.join(get_args(LayerKind))}"
            )
        if self.activation not in ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}")
        if self.experts and (self.parallel or self.post_norms or self.mlp_bias or not self.gated_mlp):
            raise InputError("experts are gated, and go with no bias, post-norm or parallel block")
        if self.rope_base is not None:
            self._check_rope()

    def _check_sizes(self) -> None:
        kinds, needed = self.layer_kinds or (), list(SIZE_FIELDS)
        if self.experts:
            needed += ["experts", "active_experts", "expert_width"]
            if not self.dense_layers:
                needed.remove("ffn_width")
        needed += ["window"] * ("sliding_attention" in kinds) + list(DELTA_FIELDS) * ("linear_attention" in kinds)
        for name in needed:
            size = getattr(self, name)
            if type(size) is not int or size < 1:
                raise InputError(f"{name} must be a positive integer, not {size!r}")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads do not divide among {self.kv_heads} key-value heads")
        if self.delta_key_heads and self.delta_value_heads % self.delta_key_heads:
            raise InputError(f"{self.delta_value_heads} value heads do not divide among {self.delta_key_heads} keys")
        if self.active_experts > self.experts:
            raise InputError(f"a token cannot use {self.active_experts} experts of {self.experts}")

    def _check_rope(self) -> None:
        size = self.head_size if self.rope_size is None else self.rope_size
        if size % 2 or not 0 < size <= self.head_size:
            raise InputError(f"rotary positions need an even size of at most the head's {self.head_size}, not {size}")
        if isinstance(self.rope_scaling, LongRope):
            for divisors in (self.rope_scaling.short, self.rope_scaling.long):
                if len(divisors) != self.rope_pairs:
                    raise InputError(f"{len(divisors)} RoPE divisors for {self.rope_pairs} frequencies")

    @property
    def rope_pairs(self) -> int:
        return (self.rope_size or self.head_size) // 2

    @property
    def delta_channels(self) -> int:
        return 2 * self.delta_key_heads * self.delta_key_size + self.delta_value_heads * self.delta_value_size

    def kind(self, layer: int) -> LayerKind:
        return self.layer_kinds[layer] if self.layer_kinds else "full_attention"

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.dense_layers

    def weight_shapes(self) -> Shapes:
        """Every weight's name and shape. Matrices are `[outputs, inputs]`, and experts are stacks of them."""
        shapes: Shapes = {"embedding": (self.vocab_size, self.width)}
        if self.rope_base is None:
            shapes["position_embedding"] = (self.context_length, self.width)
        for index in range(self.layers):
            parts = (
                ("delta", self._delta())
                if self.kind(index) == "linear_attention"
                else ("attention", self._attention()),
                ("experts", self._experts()) if self.has_experts(index) else ("mlp", self._mlp()),
            )
            shapes |= {f"layers.{index}.{part}.{name}": shape for part, own in parts for name, shape in own.items()}
        shapes |= self._norm("final_norm")
        if not self.tied_embeddings:
            shapes["head"] = (self.vocab_size, self.width)
        if self.head_bias:
            shapes["head_bias"] = (self.vocab_size,)
        return shapes

    def _norm(self, name: str = "norm") -> Shapes:
        return dict.fromkeys((name, f"{name}_bias") if self.layer_norm else (name,), (self.width,))

    def _post_norm(self) -> Shapes:
        return {"post_norm": (self.width,)} if self.post_norms else {}

    def _attention(self) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        heights = {"q": queries, "k": keys, "v": keys} | ({"gate": queries} if self.attention_gate else {})
        head_norms = dict.fromkeys(("q_norm", "k_norm") if self.qk_norm else (), (self.head_size,))
        inward = _matrices(heights, self.width, self.qkv_bias)
        outward = _matrices({"out": self.width}, queries, self.attention_out_bias)
        return self._norm() | inward | head_norms | outward | self._post_norm()

    def _delta(self) -> Shapes:
        heads, values = self.delta_value_heads, self.delta_value_heads * self.delta_value_size
        inward = _matrices({"qkv": self.delta_channels, "gate": values, "alpha": heads, "beta": heads}, self.width)
        rule = {"conv": (self.delta_channels, self.delta_taps), "decay": (heads,), "dt_bias": (heads,)}
        outward = {"out_norm": (self.delta_value_size,), "out": (self.width, values)}
        return self._norm() | inward | rule | outward | self._post_norm()

    def _mlp(self) -> Shapes:
        heights = dict.fromkeys(("gate", "up") if self.gated_mlp else ("up",), self.ffn_width)
        inward = _matrices(heights, self.width, self.mlp_bias)
        outward = _matrices({"down": self.width}, self.ffn_width, self.mlp_bias)
        return ({} if self.parallel else self._norm()) | inward | outward | self._post_norm()

    def _experts(self) -> Shapes:
        inward, shared = (self.experts, self.expert_width, self.width), self.shared_expert_width
        shapes = self._norm() | {"router": (self.experts, self.width), "gate": inward, "up": inward}
        shapes["down"] = (self.experts, self.width, self.expert_width)
        if shared:
            shapes |= _matrices({"shared_router": 1, "shared_gate": shared, "shared_up": shared}, self.width)
            shapes["shared_down"] = (self.width, shared)
        return shapes


def _matrices(heights: dict[str, int], inputs: int, biased: bool = False) -> Shapes:
    shapes: Shapes = {}
    for name, outputs in heights.items():
        shapes[name] = (outputs, inputs)
        if biased:
            shapes[f"{name}_bias"] = (outputs,)
    return shapes
