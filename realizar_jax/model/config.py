"""What a model is, apart from its weights. Hashable, so it is static under `jax.jit`."""

from dataclasses import dataclass

from realizar_jax.errors import InputError

SIZE_FIELDS = ("vocab_size", "width", "layers", "heads", "kv_heads", "head_size", "ffn_width", "context_length")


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
    context_length: int
    norm_epsilon: float
    rope_base: float
    rope_divisors: tuple[float, ...] | None = None
    """One divisor for each rotary frequency, which is how Llama 3 stretches its context."""
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    eos_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in SIZE_FIELDS:
            size = getattr(self, name)
            if type(size) is not int or size < 1:
                raise InputError(f"{name} must be a positive integer, not {size!r}")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads do not divide among {self.kv_heads} key-value heads")
        if self.head_size % 2:
            raise InputError(f"rotary positions need an even head size, not {self.head_size}")
        if self.rope_divisors is not None and len(self.rope_divisors) != self.head_size // 2:
            raise InputError(f"{len(self.rope_divisors)} RoPE divisors for {self.head_size // 2} frequencies")

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's name and shape. Matrices are `[outputs, inputs]`."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {"attention.norm": (self.width,), "mlp.norm": (self.width,)}
        for name, outputs, inputs, biased in (
            ("attention.q", queries, self.width, self.qkv_bias),
            ("attention.k", keys, self.width, self.qkv_bias),
            ("attention.v", keys, self.width, self.qkv_bias),
            ("attention.out", self.width, queries, self.attention_out_bias),
            ("mlp.gate", self.ffn_width, self.width, self.mlp_bias),
            ("mlp.up", self.ffn_width, self.width, self.mlp_bias),
            ("mlp.down", self.width, self.ffn_width, self.mlp_bias),
        ):
            layer[name] = (outputs, inputs)
            if biased:
                layer[f"{name}_bias"] = (outputs,)
        if self.qk_norm:
            layer["attention.q_norm"] = layer["attention.k_norm"] = (self.head_size,)

        shapes: dict[str, tuple[int, ...]] = {"embedding": (self.vocab_size, self.width)}
        shapes |= {f"layers.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()}
        shapes["final_norm"] = (self.width,)
        if not self.tied_embeddings:
            shapes["head"] = (self.vocab_size, self.width)
        return shapes
