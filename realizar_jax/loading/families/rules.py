"""Rules that several families share: which layers have a window, recurrent state or a dense MLP."""

from collections.abc import Callable, Mapping
from typing import Any

from realizar_jax.loading.families.family import Rule, Settings
from realizar_jax.loading.fields import Fields
from realizar_jax.model.config import Config, LayerKind

type Pattern = Callable[[Fields, int], bool]
"""Whether the layer of this index differs from full attention."""


def every_layer(fields: Fields, layer: int) -> bool:
    return True


def all_but_every(key: str, period: int) -> Pattern:
    return lambda fields, layer: (layer + 1) % fields.size(key, period) > 0


def layer_kinds(kind: LayerKind, pattern: Pattern, *, listed: bool, switch: str | None = None) -> Rule:
    """The layers of a kind follow `pattern`, unless the family lets `layer_types` list them.

    A window also needs the key `switch` to be true, where one is named.
    """

    def read(fields: Fields, values: Mapping[str, Any]) -> dict[str, Any]:
        sliding, layers = kind == "sliding_attention", values["layers"]
        window = fields.size("sliding_window", 0, least=0) if sliding and (not switch or fields.flag(switch)) else 0
        kinds = fields.get("layer_types") if listed else None
        if kinds is None:
            kinds = [
                kind if (window or not sliding) and pattern(fields, i) else "full_attention" for i in range(layers)
            ]
        elif not isinstance(kinds, list) or len(kinds) != layers:
            raise fields.malformed("layer_types", f"a list of {layers} names")
        elif any(each not in (kind, "full_attention") for each in kinds):
            raise fields.unsupported("layer_types", kind, "full_attention")
        return {"layer_kinds": tuple(kinds), "window": window or None} if kind in kinds else {}

    def write(config: Config) -> Settings:
        settings: Settings = {"layer_types": list(map(config.kind, range(config.layers)))} if listed else {}
        if kind == "sliding_attention":
            settings["sliding_window"] = config.window
        return settings | ({switch: config.window is not None} if switch else {})

    return Rule(read, write)


WINDOW_IN_EVERY_LAYER = layer_kinds("sliding_attention", every_layer, listed=False)


def _read_dense_layers(fields: Fields, values: Mapping[str, Any]) -> dict[str, Any]:
    listed, step = fields.integers("mlp_only_layers"), fields.size("decoder_sparse_step", 1)
    return {"dense_layers": tuple(i for i in range(values["layers"]) if i in listed or (i + 1) % step)}


DENSE_LAYERS = Rule(_read_dense_layers, lambda config: {"mlp_only_layers": list(config.dense_layers)})
