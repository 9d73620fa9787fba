"""Files from llama-quantize, in the default precision."""

import subprocess
import sys

import pytest
import torch

import realizar_jax as rj
from benchmarks import accuracy, machine
from benchmarks.model_files import GPT2, SMOLLM2, hub_folder, real_gguf, smollm2_gguf
from benchmarks.rows import LARGE, ours
from benchmarks.turns import Engines

pytestmark = pytest.mark.llamacpp

# What llama-perplexity prints for SmolLM2 on the first 8 chunks of 512 tokens of WikiText-2's test set.
LLAMACPP_PERPLEXITY = 16.7427
LLAMACPP_KL = {"Q8_0": 0.0035, "Q4_K_M": 0.0500}


@pytest.fixture(scope="module")
def mean_kl(wikitext):
    return accuracy.compare(wikitext)


def test_the_scored_tokens_are_llama_perplexitys(wikitext):
    tokens = accuracy.chunks(wikitext)
    logits, targets = accuracy.float32_logits(wikitext, SMOLLM2), tokens[:, accuracy.SCORED.start + 1 :]
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits).flatten(0, 1), torch.tensor(targets).flatten())
    assert loss.exp().item() == pytest.approx(LLAMACPP_PERPLEXITY, rel=2e-4)


@pytest.mark.parametrize("recipe", LLAMACPP_KL)
def test_llamacpp_loses_as_much_on_these_files_as_was_recorded(recipe, mean_kl):
    assert mean_kl[recipe]["llama.cpp"] == pytest.approx(LLAMACPP_KL[recipe], rel=0.1)


@pytest.mark.parametrize("way", ["prefill", "decode"])
@pytest.mark.parametrize("recipe", LLAMACPP_KL)
def test_we_lose_no_more_than_llamacpp(recipe, way, mean_kl):
    assert mean_kl[recipe][way] <= 1.1 * LLAMACPP_KL[recipe]


def test_we_lose_no_more_than_llamacpp_on_gpt2_in_k_quants(wikitext):
    assert {tensor.type for tensor in rj.describe(real_gguf(GPT2, "Q4_K_M")).tensors} == {"F32", "Q4_K", "Q6_K"}
    (found,) = accuracy.compare(wikitext, GPT2, ["Q4_K_M"]).values()
    print(found)
    assert max(found["prefill"], found["decode"]) <= 1.1 * found["llama.cpp"]


@pytest.mark.parametrize("repository", [SMOLLM2, GPT2])
def test_our_q4_k_m_has_the_types_of_llama_quantize_and_loses_no_more(repository, wikitext, tmp_path):
    paths = rj.convert(hub_folder(repository), tmp_path / "m.gguf", weights="Q4_K_M"), real_gguf(repository, "Q4_K_M")
    our_types, their_types = ({tensor.name: tensor.type for tensor in rj.describe(path).tensors} for path in paths)
    assert our_types == their_types
    ours, theirs = accuracy.llamacpp_kl(wikitext, real_gguf(repository, "F32"), paths)
    print(ours, theirs)
    assert ours <= 1.05 * theirs


def test_the_command_answers_on_generated_kernels():
    path = smollm2_gguf("Q4_K_M")
    command = [sys.executable, "-m", "realizar_jax", "run", path, "What is the capital of France?"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert "tokens/s" in done.stderr
    assert "reference" not in done.stderr
    model = rj.load(path)
    for reported in (model.platform, *model.kernels().values()):
        assert reported in done.stderr


def test_loading_and_generating_take_little_more_memory_than_the_file():
    with Engines(machine.cores()) as engines:
        turn = engines.turn(ours(LARGE, "answer", prompt=512, tokens=128), warm_up=True)
    assert turn.peak_bytes <= 1.15 * LARGE.file().stat().st_size + 600e6
