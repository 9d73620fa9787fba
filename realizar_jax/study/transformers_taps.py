"""Where each of our sites lies in a transformers model, found from its family's SafeTensors layout."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from realizar_jax.errors import RealizarError
from realizar_jax.loading import families
from realizar_jax.loading.checkpoint import name_in
from realizar_jax.loading.layout import Place, find_places
from realizar_jax.loading.settings import read_config
from realizar_jax.model.config import Config
from realizar_jax.weights.host import HostWeight


class Tap(NamedTuple):
    module: Any
    side: Literal["input", "output", "rotated", "weights", "expert_hidden"]
    """Its arguments; its results; what it hands to the attention function; or what only its eager form shows."""
    item: int = 0
    """Which of the arguments or results."""
    columns: np.ndarray | None = None
    """The site's share of a fused product."""
    shape: tuple[int, ...] = (-1,)
    """Of one token's values."""
    heads_first: bool = False
    """The heads come before the tokens."""


def find_taps(model: Any) -> dict[str, Tap]:
    """Every site but the logits, in order of computation. A model that we could not load has none."""
    settings = model.config.get_text_config().to_dict() | {"quantization_config": None}
    try:
        config = read_config(settings, type(model).__name__)
    except RealizarError:
        return {}
    modules = _Modules(model, config)
    taps = {"embedding": Tap(modules.layer(0), "input")}
    for index in range(config.layers):
        taps |= {f"layers.{index}.{name}": tap for name, tap in _layer(modules, index)}
    taps["final_norm"] = Tap(modules.holding("final_norm"), "output")
    return {name: tap for name, tap in taps.items() if tap.module is not None}


class _Modules:
    """A transformers model's modules, by the names of our weights. One that is not there is None."""

    def __init__(self, model: Any, config: Config) -> None:
        self.config, layout = config, families.get(config.family).safetensors
        # PEFT and multimodal wrappers put the text model under a longer prefix.
        named, embedding = dict(model.named_modules()), model.get_input_embeddings()
        usual, rest = _parent(name_in(layout, "embedding")).split(".", 1)
        prefix = next(name for name, module in named.items() if module is embedding).removesuffix(rest)
        self.named = {f"{usual}.{name.removeprefix(prefix)}": named[name] for name in named if name.startswith(prefix)}
        places = find_places(layout, config, prefer=lambda place: _parent(place.name()) in self.named)
        self.places = {weight: place for place in places for weight in place.weights}
        self.layers = next(stored.name.partition("{layer}")[0] for stored in layout if "{layer}" in stored.name)

    def layer(self, index: int) -> Any:
        return self.named.get(f"{self.layers}{index}")

    def holding(self, weight: str) -> Any:
        return self.named.get(_parent(self.places[weight].name())) if weight in self.places else None

    def around(self, weight: str) -> Any:
        return self.named.get(_parent(_parent(self.places[weight].name())))

    def product(self, weight: str, shape: tuple[int, ...] = (-1,)) -> Tap:
        fused = weight in self.places and len(self.places[weight].weights) > 1
        columns = _rows(self.places[weight], weight) if fused else None
        return Tap(self.holding(weight), "output", columns=columns, shape=shape)


def _layer(modules: _Modules, index: int) -> Iterator[tuple[str, Tap]]:
    config = modules.config
    first = "delta" if config.kind(index) == "linear_attention" else "attention"
    second = "experts" if config.has_experts(index) else "mlp"

    def half(kind: str, site: str) -> Iterator[tuple[str, Tap]]:
        prefix = f"layers.{index}.{kind}."
        inner, last = _HALVES[kind]
        yield f"{site}.norm", modules.product(prefix + "norm")
        yield from ((f"{site}.{name}", tap) for name, tap in inner(modules, prefix))
        joining = modules.holding(prefix + "post_norm") if config.post_norms else modules.around(prefix + last)
        yield f"{site}.out", Tap(joining, "output")

    yield "input", Tap(modules.layer(index), "input")
    yield from half(first, "attention")
    # A parallel block has no such norm, and never forms this sum.
    yield "middle", Tap(modules.holding(f"layers.{index}.{second}.norm"), "input")
    yield from half(second, "mlp")
    yield "output", Tap(modules.layer(index), "output")


def _attention(modules: _Modules, prefix: str) -> Iterator[tuple[str, Tap]]:
    whole, heads = modules.around(prefix + "out"), (-1, modules.config.head_size)
    yield from ((name, modules.product(prefix + name, heads)) for name in ("q", "k", "v"))
    for name in ("q_norm", "k_norm"):
        yield name, modules.product(prefix + name, heads)._replace(heads_first=modules.config.family == "gemma3_text")
    if modules.config.rope_base is not None:
        yield "q_rope", Tap(whole, "rotated", 0, shape=heads, heads_first=True)
        yield "k_rope", Tap(whole, "rotated", 1, shape=heads, heads_first=True)
    yield "weights", Tap(whole, "weights", 1, shape=(modules.config.heads, -1), heads_first=True)
    yield "heads", Tap(modules.holding(prefix + "out"), "input", shape=heads)


def _delta(modules: _Modules, prefix: str) -> Iterator[tuple[str, Tap]]:
    yield "qkv", modules.product(prefix + "qkv")
    yield "heads", Tap(modules.holding(prefix + "out"), "input", shape=(-1, modules.config.delta_value_size))


def _mlp(modules: _Modules, prefix: str) -> Iterator[tuple[str, Tap]]:
    yield from ((name, modules.product(prefix + name)) for name in ("gate", "up"))
    yield "hidden", Tap(modules.holding(prefix + "down"), "input")


def _experts(modules: _Modules, prefix: str) -> Iterator[tuple[str, Tap]]:
    router, experts = modules.holding(prefix + "router"), modules.holding(prefix + "down")
    yield "router", Tap(router, "output")
    yield "choice", Tap(experts, "input", 1)
    yield "shares", Tap(experts, "input", 2)
    yield "hidden", Tap(experts, "expert_hidden", shape=(-1, modules.config.expert_width))
    yield "shared_hidden", Tap(modules.holding(prefix + "shared_down"), "input")


# For each kind of half: its inner sites, and a weight that lies directly within its module.
_HALVES: dict[str, tuple[Callable[[_Modules, str], Iterator[tuple[str, Tap]]], str]] = {
    "attention": (_attention, "out"),
    "delta": (_delta, "out"),
    "mlp": (_mlp, "down"),
    "experts": (_experts, "router"),
}


def _rows(place: Place, weight: str) -> np.ndarray:
    """Which rows of a fused tensor are this weight's."""
    plain = place.uncoded
    numbers = np.arange(plain.shape[0], dtype=np.float32)[:, None]
    return plain.take(weight, HostWeight.from_values(numbers)).values()[:, 0].astype(np.intp)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
