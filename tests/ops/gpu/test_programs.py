"""The programs of `generate`, compiled to machine code for cards that are not here."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest

from benchmarks.cards import CARDS
from realizar_jax.weights.formats import FORMATS, LinearFormat
from tests.ops.gpu.offline import DEPTH, HEAD_ROWS, MODELS, SQUARE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the CUDA plugin is for Linux")]

WRAPPERS = ("CommandBuffer", "While", "Conditional", "Sequential")
# For each layer, or for a hybrid's pair. XLA's counts include both branches of the attention.
MOST_LAUNCHES = {"sm_90": {"dense": 5, "moe": 11, "hybrid": 11}, "sm_86": {"dense": 36, "moe": 48, "hybrid": 68}}


@pytest.fixture(scope="module", params=CARDS)
def card(request):
    return request.param


def compile_for(card):
    """A program that came from a compile cache would leave no account of itself."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", "tests.ops.gpu.offline", card]
    return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]))


@pytest.fixture(scope="module")
def programs(card, tmp_path_factory, worker_id):
    """The first worker to come compiles for every card, while the others wait."""
    folder = tmp_path_factory.getbasetemp()
    path = (folder if worker_id == "master" else folder.parent) / "gpu_programs.json"
    with filelock.FileLock(path.with_suffix(".lock")), ThreadPoolExecutor() as pool:
        if not path.exists():
            path.write_text(json.dumps(dict(zip(CARDS, pool.map(compile_for, CARDS), strict=True))))
    return json.loads(path.read_text())[card]


def launches(program):
    return sum(count for kind, count in program["kinds"].items() if kind not in WRAPPERS)


def largest_matrix(config):
    """In weights. A stack of experts counts as one."""
    return config.width * max(config.experts * config.expert_width or config.ffn_width, config.heads * config.head_size)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("step", ["decode", "prefill"])
def test_a_step_is_one_graph_that_updates_the_cache_in_place(programs, model, step):
    program = programs[model][step]
    assert program["by_the_host"] == ["CommandBuffer"]
    assert program["aliased"] >= program["cache"]


def test_sampling_stays_within_the_graph(programs):
    program = programs["sampled"]["decode"]
    assert program["by_the_host"] == ["CommandBuffer"]
    assert program["kinds"]["While"] > 1
    assert program["aliased"] >= program["cache"]


@pytest.mark.parametrize("model", MODELS)
def test_a_layer_decodes_in_few_launches(programs, card, model):
    deep, shallow = programs[model]["decode"], programs[model]["shallow"]
    assert 0 < (launches(deep) - launches(shallow)) / (DEPTH - 1) <= MOST_LAUNCHES[card][model]
    assert bool(deep["generated"]) == (card == "sm_90")


@pytest.mark.parametrize("model", MODELS)
def test_decoding_stores_no_matrix_and_nothing_for_each_layer(programs, card, model):
    deep, shallow = programs[model]["decode"], programs[model]["shallow"]
    assert deep["scratch"] < (1 << 20 if card == "sm_90" else largest_matrix(MODELS[model]) / 2)
    assert deep["scratch"] < shallow["scratch"] + (1 << 18)


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_holds_few_unpacked_matrices(programs, model):
    program = programs[model]["prefill"]
    assert program["scratch"] < 4 * 2 * largest_matrix(MODELS[model])


def test_an_output_head_is_not_unpacked_whole(programs):
    assert programs["head"]["scratch"] < HEAD_ROWS * SQUARE / 2


def test_a_long_cache_is_not_widened_whole(programs):
    assert programs["long cache"]["scratch"] < programs["long cache"]["aliased"] / 4


@pytest.mark.parametrize("name", FORMATS)
def test_every_type_is_multiplied_with_nothing_unpacked(programs, card, name):
    """The scratch holds a few copies of the activations. Other launches rearrange those, and mask the result."""
    program, format = programs["types"][name], FORMATS[name]
    assert program["scratch"] <= 8 * 4 * SQUARE
    assert launches(program) <= 3
    assert program["generated"] == (card == "sm_90" and (isinstance(format, LinearFormat) or format.block == 1))
