"""Whole models with a GPU's layouts and XLA code, run on the CPU, against transformers."""

import numpy as np
import pytest
import torch

import realizar_jax as rj
from realizar_jax.weights.planes import PlaneArray
from tests.ops.gpu.layouts import as_on_a_gpu
from tests.tiny_models import (
    assert_matches_every_way,
    packed_gguf,
    reference_logits,
    save_tiny,
)

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 21))


@pytest.fixture(scope="module", autouse=True)
def gpu_code():
    with as_on_a_gpu():
        yield


@pytest.mark.parametrize("variant", ["gpt2", "phi", "gemma2", "mixtral", "qwen3.5-moe"])
def test_dense_weights_match(tmp_path, variant):
    reference = save_tiny(tmp_path, variant)
    model = rj.load(tmp_path, precision="exact")
    assert set(model.kernels().values()) == {"xla"}
    assert_matches_every_way(model, reference, TOKENS)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "MXFP4"])
def test_a_packed_file_matches_its_dequantised_weights(tmp_path, kind):
    path, reference = packed_gguf(tmp_path / "m.gguf", kind)
    model = rj.load(path, precision="exact")
    assert isinstance(model.weights["layers.1.mlp.down"], PlaneArray)
    assert_matches_every_way(model, reference, TOKENS)


def test_packed_experts_generate_what_transformers_scores(tmp_path):
    kind = type(save_tiny(tmp_path, "qwen3.5-moe"))
    model = rj.quantize(rj.load(tmp_path, precision="exact"), "Q8_0")
    rj.save(rj.dequantize(model), tmp_path / "dense")
    reference = kind.from_pretrained(tmp_path / "dense", dtype=torch.float32, attn_implementation="eager")
    assert isinstance(model.weights["layers.1.experts.up"], PlaneArray)
    result = rj.generate(model, TOKENS, max_new_tokens=6, eos=())
    logits = reference_logits(reference, np.hstack([TOKENS, result.tokens]))[:, TOKENS.shape[1] - 1 : -1]
    np.testing.assert_array_equal(result.tokens, logits.argmax(-1))
    np.testing.assert_allclose(result.logprobs, torch.tensor(logits).log_softmax(-1).amax(-1), atol=1e-4)
