"""Which type each tensor of a model gets: the choices of `llama-quantize` when it has no importance matrix."""

import math
from collections import Counter
from collections.abc import Mapping

from realizar_jax.errors import InputError
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.quantizers import QUANTIZED_TYPES

type Shape = tuple[int, ...]

_MIXTURES = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
RECIPES = (*_MIXTURES, "F16", "BF16", "F32")
CHOICES = tuple(dict.fromkeys((*RECIPES, *QUANTIZED_TYPES)))

_LEFT_ALONE = ("_norm.weight", "ffn_gate_inp.weight", "position_embd.weight", "ssm_conv1d.weight")
_SMALLER_BLOCKS = {
    **dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL"),
    **dict.fromkeys(("Q2_0", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
# llama.cpp's `general.file_type` for a file that is mostly of one type.
_FILE_TYPES = {
    "F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q8_0": 7, "Q5_0": 8, "Q5_1": 9, "Q2_K": 10, "Q3_K": 12, "Q4_K": 14,
    "Q5_K": 16, "Q6_K": 18, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ3_XXS": 23, "IQ1_S": 24, "IQ4_NL": 25, "IQ3_S": 26,
    "IQ2_S": 28, "IQ4_XS": 30, "IQ1_M": 31, "BF16": 32, "TQ1_0": 36, "TQ2_0": 37, "MXFP4": 38, "NVFP4": 39,
    "Q1_0": 40, "Q2_0": 41,
}  # fmt: skip
_MEDIUM_FILE_TYPES = {"Q4_K": 15, "Q5_K": 17}


def is_quantizable(gguf_name: str, shape: Shape) -> bool:
    """Vectors, norms, routers, learned positions and convolutions stay in float32."""
    return math.prod(shape[:-1]) > 1 and gguf_name.endswith("weight") and not gguf_name.endswith(_LEFT_ALONE)


def fitting_type(type_name: str, columns: int) -> str:
    """The type itself if a row is a whole number of its blocks, or else one with smaller blocks, or else F16."""
    choices = (type_name, _SMALLER_BLOCKS.get(type_name, type_name), "F16")
    return next(choice for choice in choices if columns % FORMATS[choice].block == 0)


def recipe_types(
    recipe: str,
    shapes: Mapping[str, Shape],
    *,
    layers: int,
    heads: int,
    kv_heads: int,
    experts: int,
    architecture: str,
    pure: bool = False,
) -> dict[str, str]:
    """The type of every tensor in `shapes`, by its GGUF name.

    With `pure`, or for a type that is no recipe, all matrices get one type as far as their rows allow.
    """
    recipe = recipe.upper()
    if recipe not in RECIPES and recipe not in FORMATS:
        raise InputError(f"there is no recipe or type {recipe!r}: choose from {', '.join(CHOICES)}")
    base = recipe if recipe in FORMATS else recipe[:-2]
    types = {name: base for name, shape in shapes.items() if is_quantizable(name, shape)}
    if recipe in _MIXTURES and not pure:
        is_70b = layers == 80 and (architecture == "qwen2" or (architecture == "llama" and heads != kv_heads))
        types |= _raised_types(recipe, list(types), layers, experts, is_70b)
    return {name: fitting_type(types.get(name, "F32"), shape[-1]) for name, shape in shapes.items()}


def _raised_types(recipe: str, names: list[str], layers: int, experts: int, is_70b: bool) -> dict[str, str]:
    """The matrices that get more bits than the rest. Later rules override earlier ones."""

    def layer(name: str) -> int:
        return int(name.split(".")[1])

    def named(*parts: str) -> list[str]:
        return sorted((name for name in names if any(part in name for part in parts)), key=layer)

    values, downs = named(".attn_v.", ".attn_qkv."), named(".ffn_down")
    raised = {}
    if recipe != "Q8_0":
        raised["output.weight" if "output.weight" in names else "token_embd.weight"] = "Q6_K"
    if recipe.startswith("Q4_K") and is_70b:
        raised |= dict.fromkeys(values, "Q5_K")
    if recipe.endswith("_M"):
        raised |= {name: "Q6_K" for index, name in enumerate(values) if _is_sensitive(index, len(values))}
        raised |= {name: "Q6_K" for name in downs if _is_sensitive(layer(name), layers)}
    if recipe == "Q4_K_S":
        raised |= dict.fromkeys(values[:4] + [name for name in downs if layer(name) < layers // 8], "Q5_K")
    if experts == 8:
        raised |= dict.fromkeys(values + named(".attn_k."), "Q8_0")
        if recipe.startswith("Q4_K"):
            raised |= dict.fromkeys(named(".attn_output."), "Q5_K")
    return raised


def _is_sensitive(layer: int, layers: int) -> bool:
    """The first and last eighths of the layers, and every third between them."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def file_type(tensors: Mapping[str, tuple[str, Shape]]) -> int:
    """A `general.file_type` for tensors of these GGUF names, types and shapes. It is only a label."""
    weights = Counter({"F32": 0})
    for name, (type_name, shape) in tensors.items():
        # The embedding says little of the recipe, and may outweigh the layers of a small model.
        if name.startswith("blk.") and is_quantizable(name, shape):
            weights[type_name] += math.prod(shape)
    commonest = weights.most_common(1)[0][0]
    intended = next((name for name in weights if _SMALLER_BLOCKS.get(name) == commonest), commonest)
    return (_FILE_TYPES | _MEDIUM_FILE_TYPES if "Q6_K" in weights else _FILE_TYPES)[intended]
