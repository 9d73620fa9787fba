from dataclasses import replace

import gguf
import pytest

from benchmarks import costs
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.saving import write
from realizar_jax.loading.synthetic import random_weights

TINY = PRESETS["tiny"]
EXPERTS = replace(PRESETS["qwen3-30b-a3b"], vocab_size=256, width=256, layers=1, experts=16, expert_width=256)


@pytest.mark.parametrize("config", [TINY, replace(TINY, tied_embeddings=True), EXPERTS], ids=["untied", "tied", "moe"])
def test_a_token_reads_the_tensors_that_it_multiplies(config, tmp_path):
    path = write(random_weights(config, "Q4_K_M"), tmp_path / "m.gguf")
    tensors = gguf.GGUFReader(path).tensors
    shares = {tensor.name: 8 / 16 if "_exps" in tensor.name else 1 for tensor in tensors}
    shares["token_embd.weight"] = "output.weight" not in shares
    cost = costs.decode(costs.weights_in(path), tokens=0)
    assert cost.bytes == sum(shares[tensor.name] * tensor.n_bytes for tensor in tensors)
    assert cost.operations == 2 * sum(shares[tensor.name] * tensor.n_elements for tensor in tensors)


def test_sequences_share_the_weights_and_not_the_cache():
    weights = random_weights(PRESETS["qwen2.5-1.5b"], "Q4_K_M")
    alone = costs.decode(weights, tokens=0).bytes
    # llama.cpp reports 224 MiB of cache for 8,192 tokens of this shape.
    assert costs.decode(weights, tokens=128, sequences=4, depth=8192 - 64).bytes == alone / 4 + 224 * 2**20


def test_a_prefill_multiplies_one_token_by_the_last_mlp_and_the_head():
    weights, once = random_weights(TINY, "Q8_0"), 2 * (3 * 256 * 512 + 256 + 512 * 256)
    step = costs.decode(weights, tokens=0)
    assert costs.prefill(weights, 100) == pytest.approx((step.bytes / 100, step.operations - 0.99 * once))
