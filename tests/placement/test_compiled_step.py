"""What XLA makes of a decode step on a mesh. The models are outlines, so real shapes take no memory."""

import collections
import math
import re
from dataclasses import replace

import jax
import pytest

import realizar_jax as rj
from benchmarks.outlines import compiled_steps, outlined_model
from realizar_jax.loading.presets import PRESETS
from realizar_jax.placement.devices import resolve_where
from realizar_jax.placement.layouts import outline_bytes

pytestmark = pytest.mark.mesh

HYBRID = ("linear_attention", "full_attention")
TWO_LAYERS = {
    "dense": replace(PRESETS["qwen2.5-1.5b"], layers=2),
    "moe": replace(PRESETS["qwen3-30b-a3b"], layers=2),
    "hybrid": replace(PRESETS["qwen3.5-35b-a3b"], layers=2, layer_kinds=HYBRID),
}
EXCHANGE = re.compile(r" = (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def exchanges(program):
    """For each kind, the number of values in each array that is exchanged."""
    found = collections.defaultdict(list)
    for types, kind in EXCHANGE.findall(program.as_text()):
        found[kind] += [math.prod(map(int, re.findall(r"\d+", dims))) for dims in re.findall(r"\[([\d,]*)\]", types)]
    return found


@pytest.mark.parametrize(
    ("kind", "weights", "parts"),
    [("dense", "Q4_K_M", 8), ("dense", "BF16", 4), ("moe", "Q4_K_M", 4), ("hybrid", "Q4_K_M", 8)],
)
def test_a_layer_has_two_sums_and_no_weight_is_gathered(kind, weights, parts):
    config = TWO_LAYERS[kind]
    model = outlined_model(config, weights, resolve_where(None, {"model": parts}))
    program = compiled_steps(model, rows=1, length=256, names=["decode"])["decode"]
    # One more sum for the embedding, and the logits.
    assert exchanges(program) == {"all-reduce": [config.width] * 5, "all-gather": [config.vocab_size]}
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < 3e6
    assert program.as_text().count("realizar_project_") >= 9


def test_rows_stay_on_their_devices_through_a_draw():
    model = outlined_model(TWO_LAYERS["dense"], "Q4_K_M", resolve_where(None, {"data": 4}))
    program = compiled_steps(model, rows=8, length=256, names=["decode"], sampler=rj.Sampler(top_p=0.9))["decode"]
    assert 0 < max(map(max, exchanges(program).values())) <= 8 * 256


@pytest.mark.parametrize("parts", [4, 8])
@pytest.mark.parametrize("preset", ["qwen2.5-1.5b", "llama-2-7b"])
def test_each_device_holds_little_more_than_its_share(preset, parts):
    one, many = (
        outlined_model(PRESETS[preset], "Q4_K_M", resolve_where(None, mesh)) for mesh in (None, {"model": parts})
    )
    step = jax.jit(lambda model: model.final_norm, keep_unused=True).lower(many).compile()
    held = step.memory_analysis().argument_size_in_bytes
    assert outline_bytes(one) / parts <= held <= 1.2 * outline_bytes(one) / parts
    assert rj.plan(preset, weights="Q4_K_M", mesh={"model": parts}, memory_budget=1e11).weights == held
