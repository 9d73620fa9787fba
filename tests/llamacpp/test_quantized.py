"""Files from llama-quantize, in the default precision."""

import subprocess
import sys

import pytest
import torch

import realizar_jax as rj
from benchmarks import accuracy, machine
from benchmarks.engines import OURS, Workload, measure
from benchmarks.model_files import random_gguf, smollm2_gguf

pytestmark = pytest.mark.llamacpp

# What llama-perplexity prints for SmolLM2 on the first 8 chunks of 512 tokens of WikiText-2's test set.
LLAMACPP_PERPLEXITY = 16.7427
LLAMACPP_KL = {"Q8_0": 0.0035, "Q4_K_M": 0.0500}


@pytest.fixture(scope="module")
def mean_kl(wikitext):
    return accuracy.compare(wikitext)


def test_the_scored_tokens_are_llama_perplexitys(wikitext):
    tokens = accuracy.chunks(wikitext)
    logits, targets = accuracy.float32_logits(tokens), tokens[:, accuracy.SCORED.start + 1 :]
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits).flatten(0, 1), torch.tensor(targets).flatten())
    assert loss.exp().item() == pytest.approx(LLAMACPP_PERPLEXITY, rel=2e-4)


@pytest.mark.parametrize("recipe", LLAMACPP_KL)
def test_llamacpp_loses_as_much_on_these_files_as_was_recorded(recipe, mean_kl):
    assert mean_kl[recipe]["llama.cpp"] == pytest.approx(LLAMACPP_KL[recipe], rel=0.1)


@pytest.mark.parametrize("way", ["prefill", "decode"])
@pytest.mark.parametrize("recipe", LLAMACPP_KL)
def test_we_lose_no_more_than_llamacpp(recipe, way, mean_kl):
    assert mean_kl[recipe][way] <= 1.1 * LLAMACPP_KL[recipe]


def test_the_command_answers_on_generated_kernels():
    path = smollm2_gguf("Q4_K_M")
    command = [sys.executable, "-m", "realizar_jax", "run", path, "What is the capital of France?"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert "tokens/s" in done.stderr
    assert "reference" not in done.stderr
    model = rj.load(path)
    for reported in (model.device.platform, *model.kernels().values()):
        assert reported in done.stderr


def test_loading_and_generating_take_little_more_memory_than_the_file():
    path = random_gguf("qwen2.5-1.5b", "Q4_K_M")
    run = measure(OURS, "fast", path, Workload(prompt_tokens=512, new_tokens=128, repeats=1, cores=machine.cores()))
    assert run.peak_bytes <= 1.15 * path.stat().st_size + 600e6
