"""What transformers generates."""

import numpy as np
import torch

from tests.tiny_models import reference_logits


def reference_greedy(reference, prompt, count, **more):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return reference.generate(ids, attention_mask=torch.ones_like(ids), **options, **more)[0, len(prompt) :].tolist()


def reference_logprobs(reference, prompt, tokens):
    logits = reference_logits(reference, [prompt + tokens])[0, len(prompt) - 1 : -1]
    return torch.tensor(logits).log_softmax(-1)[range(len(tokens)), tokens].numpy()


def assert_greedy(out, reference, prompts):
    for row, (prompt, length) in enumerate(zip(prompts, out.lengths.tolist(), strict=True)):
        tokens, logprobs = out.tokens.tolist()[row][:length], np.asarray(out.logprobs)[row, :length]
        assert tokens
        assert tokens == reference_greedy(reference, prompt, len(tokens))
        np.testing.assert_allclose(logprobs, reference_logprobs(reference, prompt, tokens), atol=1e-4)


def assert_same(out, expected):
    for field in ("tokens", "lengths", "finish", "top_tokens"):
        np.testing.assert_array_equal(getattr(out, field), getattr(expected, field))
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-5)
