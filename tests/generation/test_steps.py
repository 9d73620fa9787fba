import jax
import numpy as np
import pytest

import realizar_jax as rj
from tests.tiny_models import reference_logits, relative_error

PROMPTS = [[5, 9], list(range(10, 30))]


def last_logits(reference, prompts):
    return np.stack([reference_logits(reference, [prompt])[0, -1] for prompt in prompts])


@pytest.mark.parametrize("chunk", [7, 512])
def test_prefill_matches_transformers(tiny, chunk):
    model, reference = tiny
    logits, cache = rj.prefill(model, PROMPTS, rj.init_cache(model, 2, 24), chunk=chunk)
    assert relative_error(logits, last_logits(reference, PROMPTS)) < 1e-4
    assert cache.position.tolist() == [2, 20]


def test_a_users_step_with_a_donated_cache_and_a_paused_row(tiny):
    model, reference = tiny
    step = jax.jit(rj.decode_step, donate_argnames="cache")
    _, cache = rj.prefill(model, PROMPTS, rj.init_cache(model, 2, 24))
    _, cache = step(model, np.array([3, -1]), cache, mask=np.array([True, False]))
    logits, cache = step(model, np.array([4, 6]), cache, mask=np.array([True, True]))
    assert relative_error(logits, last_logits(reference, [[*PROMPTS[0], 3, 4], [*PROMPTS[1], 6]])) < 1e-4


def test_bad_input_is_refused(model):
    cache = rj.init_cache(model, 2, 19)
    with pytest.raises(rj.InputError, match="20 tokens do not fit"):
        rj.prefill(model, PROMPTS, cache)
    with pytest.raises(rj.InputError, match="chunk"):
        rj.prefill(model, PROMPTS, cache, chunk=0)
    with pytest.raises(rj.InputError, match=r"shape \[batch\]"):
        rj.decode_step(model, [[1], [2]], cache)
