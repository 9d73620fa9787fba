"""On the CPU kernels, a token's logits have the same bits however it arrives."""

from dataclasses import replace

import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS

pytestmark = [pytest.mark.slow, pytest.mark.optimised]

TOKENS = np.random.default_rng(2).integers(0, 512, (3, 150))
DELTA = {"delta_key_heads": 2, "delta_value_heads": 4, "delta_key_size": 16, "delta_value_size": 16, "delta_taps": 4}
EXPERTS = {"experts": 8, "active_experts": 3, "expert_width": 64, "ffn_width": 0, "shared_expert_width": 64}
KINDS = {
    "plain": {},
    "layer norms": {"layer_norm": True, "activation": "gelu", "gated_mlp": False, "parallel": True, "rope_base": None},
    "windows and caps": {
        "layer_kinds": ("sliding_attention", "full_attention"),
        "window": 9,
        "post_norms": True,
        "score_cap": 5.0,
        "logit_cap": 9.0,
    },
    "hybrid with experts": {
        "family": "qwen3_next",
        "qk_norm": True,
        "layer_kinds": ("linear_attention", "full_attention"),
        "attention_gate": True,
        **DELTA,
        **EXPERTS,
    },
}


@pytest.mark.parametrize(
    ("kind", "precision", "cache"),
    [
        *((kind, "fast", {}) for kind in KINDS),
        ("plain", "exact", {}),
        ("plain", "fast", {"dtype": "int8", "window": 20, "sinks": 2}),
    ],
    ids=str,
)
def test_alone_or_in_a_padded_batch_and_in_chunks_of_any_size(kind, precision, cache):
    model = rj.random_model(replace(PRESETS["tiny"], **KINDS[kind]), precision=precision, device="cpu")
    if "reference" in model.kernels().values():
        pytest.skip("there are no kernels for this processor")
    mask = np.arange(150) >= [[0], [3], [140]]
    together = np.asarray(rj.forward(model, TOKENS, rj.init_cache(model, 3, 150, **cache), mask=mask).logits)[1, 3:]
    for chunk in (1, 21):
        own = rj.init_cache(model, 1, 256, **cache)
        for start in range(0, 147, chunk):
            out = rj.forward(model, TOKENS[1:2, 3 + start :][:, :chunk], own)
            np.testing.assert_array_equal(out.logits[0], together[start : start + chunk])
            own = out.cache


def test_log_probabilities_too():
    model = rj.random_model(replace(PRESETS["tiny"], vocab_size=50_000), device="cpu")
    prompts = [TOKENS[row % 3, : 3 + row].tolist() for row in range(8)]
    if "reference" in model.kernels().values():
        pytest.skip("there are no kernels for this processor")
    together, alone = (rj.generate(model, batch, max_new_tokens=8, eos=()) for batch in (prompts, prompts[5:6]))
    np.testing.assert_array_equal(alone.logprobs[0], together.logprobs[5])
