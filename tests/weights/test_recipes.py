import re
import subprocess

import gguf
import numpy as np
import pytest

from benchmarks import llamacpp
from realizar_jax.errors import InputError
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.recipes import RECIPES, file_type, fitting_type, is_quantizable, recipe_types

TYPES = [name for name in FORMATS if name in gguf.GGMLQuantizationType.__members__]
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
FUSED = ("attn_qkv", "attn_output")
DELTA = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_conv1d", "ssm_out")
DENSE = ("ffn_gate", "ffn_up", "ffn_down")
EXPERTS = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
SHARED = (*EXPERTS, "ffn_gate_inp_shexp", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")


def model(architecture, layer_kinds, mlp=DENSE, *, layers=20, width=256, experts=0, kv_heads=2, extra=("output",)):
    """Tensor shapes, and the rest of what `recipe_types` takes. Only a row's length matters, so rows are few."""
    shapes = {f"{name}.weight": (4, width) for name in ("token_embd", *extra)}
    for layer in range(layers):
        shapes[f"blk.{layer}.attn_norm.weight"] = shapes[f"blk.{layer}.attn_output.bias"] = (width,)
        for name in (*layer_kinds[layer % len(layer_kinds)], *mlp):
            rows = (experts, 4) if name.endswith("exps") else (1,) if name == "ffn_gate_inp_shexp" else (4,)
            shapes[f"blk.{layer}.{name}.weight"] = (*rows, 512 if "down" in name else width)
    # The file's order must not matter.
    shapes = dict(sorted(shapes.items()))
    return shapes, {
        "architecture": architecture,
        "layers": layers,
        "heads": 4,
        "kv_heads": kv_heads,
        "experts": experts,
    }


HYBRID = [DELTA, DELTA, DELTA, ATTENTION]
MODELS = {
    "llama": model("llama", [ATTENTION]),
    "llama, tied, rows of 32s": model("llama", [ATTENTION], layers=30, width=576, extra=()),
    "llama, odd rows": model("llama", [ATTENTION], layers=3, width=72),
    "llama 65B": model("llama", [ATTENTION], layers=80, kv_heads=4),
    "llama 70B": model("llama", [ATTENTION], layers=80),
    "mixtral": model("llama", [ATTENTION], EXPERTS, experts=8),
    "mixtral, 4 experts": model("llama", [ATTENTION], EXPERTS, experts=4),
    "qwen2 72B": model("qwen2", [ATTENTION], layers=80, kv_heads=4),
    "qwen3": model("qwen3", [ATTENTION], layers=80, extra=()),
    "qwen3moe": model("qwen3moe", [ATTENTION], EXPERTS, experts=16),
    "qwen3next": model("qwen3next", [("attn_qkv", "ssm_ba", "ssm_conv1d")] * 3 + [ATTENTION], SHARED, experts=16),
    "qwen35": model("qwen35", HYBRID, extra=()),
    "qwen35moe": model("qwen35moe", HYBRID, SHARED, experts=8),
    "gpt2": model("gpt2", [FUSED], DENSE[1:], layers=12, extra=("position_embd",)),
    "phi2": model("phi2", [FUSED], DENSE[1:]),
    "phi3": model("phi3", [FUSED], DENSE[1:]),
    **{name: model(name, [ATTENTION], layers=18, extra=()) for name in ("gemma", "gemma2", "gemma3")},
}


def write_zeros(path, shapes, *, architecture, layers, heads, kv_heads, experts):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_sections([8, 12, 12, 0])
    for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count"):
        writer.add_uint32(f"{architecture}.ssm.{key}", 4)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(512)
    for name, shape in shapes.items():
        writer.add_tensor(name, np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def types_by_llamacpp(path, recipe, *options):
    command = [llamacpp.tool("llama-quantize"), "--dry-run", *options, path, recipe]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+),.*?(?:\((\w+)\))?$", log, re.MULTILINE)
    return {name: (after or before).upper() for name, before, after in rows}


@pytest.mark.llamacpp
@pytest.mark.parametrize("name", MODELS)
def test_recipes_choose_as_llamacpp_does(name, tmp_path):
    shapes, sizes = MODELS[name]
    path = tmp_path / "model.gguf"
    write_zeros(path, shapes, **sizes)
    for recipe in RECIPES:
        assert recipe_types(recipe, shapes, **sizes) == types_by_llamacpp(path, recipe), recipe
    for recipe in ("Q4_0", "Q5_K_M"):
        assert recipe_types(recipe, shapes, **sizes, pure=True) == types_by_llamacpp(path, recipe, "--pure"), recipe


def test_q4_k_m_of_smollm2():
    """The counts of types in llama-quantize's file, less the norms."""
    shapes, sizes = MODELS["llama, tied, rows of 32s"]
    types = [kind for kind in recipe_types("q4_k_m", shapes, **sizes).values() if kind != "F32"]
    assert {kind: types.count(kind) for kind in types} == {"Q5_0": 166, "Q8_0": 15, "Q4_K": 16, "Q6_K": 14}


@pytest.mark.parametrize("type_name", TYPES)
def test_a_pure_type_goes_to_every_matrix(type_name):
    shapes, sizes = MODELS["gpt2"]
    types = recipe_types(type_name, shapes, **sizes, pure=type_name in RECIPES)
    assert types == {name: "F32" if re.search("norm|bias|position", name) else type_name for name in shapes}
    assert file_type({name: (types[name], shapes[name]) for name in shapes}) in [
        label for label in gguf.LlamaFileType if f"_{type_name}" in label.name
    ]


@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize("columns", [1, 48, 96, 576, 768])
def test_a_fitting_type_fits(type_name, columns):
    def fits(name):
        return columns % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0] == 0

    fitting = fitting_type(type_name, columns)
    assert fits(fitting)
    assert (fitting == type_name) == fits(type_name)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("blk.0.ffn_up_exps.weight", (4, 8, 256), True),
        ("blk.0.ffn_gate_inp.weight", (4, 256), False),
        ("blk.0.ffn_gate_inp_shexp.weight", (1, 256), False),
        ("blk.0.ssm_conv1d.weight", (256, 4), False),
        ("rope_freqs.weight", (32,), False),
    ],
)
def test_what_is_quantised(name, shape, expected):
    assert is_quantizable(name, shape) == expected


@pytest.mark.parametrize("name", ["llama", "llama, tied, rows of 32s", "mixtral", "gpt2"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_tensors_get_its_label(name, recipe):
    shapes, sizes = MODELS[name]
    types = recipe_types(recipe, shapes, **sizes)
    label = gguf.LlamaFileType(file_type({name: (types[name], shapes[name]) for name in shapes}))
    assert label.name.partition("_")[2] == recipe


def test_an_unknown_recipe_is_refused():
    shapes, sizes = MODELS["llama"]
    with pytest.raises(InputError, match=r"Q4_K_XL.*Q4_K_M"):
        recipe_types("Q4_K_XL", shapes, **sizes)
