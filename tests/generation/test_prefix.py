import numpy as np
import pytest
import tokenizers

import realizar_jax as rj
from tests.generation.references import reference_greedy

pytestmark = pytest.mark.slow

LONG = np.random.default_rng(0).integers(0, 96, 400).tolist()


@pytest.fixture(scope="module")
def letters():
    """One letter for each id."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({chr(0x4E00 + token): token for token in range(96)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return rj.Tokenizer(backend)


def tokens_read(twins, letters, prompts):
    """Checks each answer against transformers."""
    (model, reference), earlier, counts = twins, rj.PrefixCache(), []
    for prompt in prompts:
        done = rj.complete(model, letters, letters.decode(prompt), max_new_tokens=5, eos=(), cache=earlier)
        assert done.tokens == reference_greedy(reference, prompt, 5)
        counts.append(done.stats.prompt_tokens)
    return counts


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("llama", [5, 1, 1, 200, 4, 112, 1]),
        ("gemma2", [5, 1, 1, 200, 4, 112, 21]),
        ("qwen3.5", [5, 4, 4, 200, 14, 122, 21]),
    ],
)
def test_only_what_is_new_is_read(twins, letters, variant, expected):
    prompts = [
        [1, 2, 3, 4, 5],
        [1, 2, 3, 9],
        [1, 2, 3, 9],
        LONG[:200],
        [*LONG[:194], 1, 1, 1, 1],
        LONG[:306],
        [*LONG[:20], 1],
    ]
    assert tokens_read(twins(variant, max_position_embeddings=1024), letters, prompts) == expected


def test_an_answer_is_reused_in_the_next_turn(twins, letters):
    pair = twins("qwen3.5", max_position_embeddings=1024)
    turn = [*LONG[:30], *reference_greedy(pair[1], LONG[:30], 5), 7, 8]
    assert tokens_read(pair, letters, [LONG[:30], turn]) == [30, 3]


def test_longrope_reads_again_when_it_changes_its_divisors(twins, letters):
    assert tokens_read(twins("phi3-longrope"), letters, [LONG[:10], LONG[:20], LONG[:40], LONG[:50]]) == [
        10,
        10,
        40,
        10,
    ]


def test_another_model_reuses_nothing(twins, letters):
    earlier, text = rj.PrefixCache(), letters.decode(LONG[:9])
    for seed in (0, 1):
        assert (
            rj.complete(
                twins("llama", seed=seed)[0], letters, text, max_new_tokens=2, cache=earlier
            ).stats.prompt_tokens
            == 9
        )


def test_text_after_a_cache_gets_no_second_bos(tiny, letters):
    (model, reference), backend = tiny, tokenizers.Tokenizer.from_str(letters.to_json())
    backend.post_processor = tokenizers.processors.TemplateProcessing("b $A", special_tokens=[("b", 1)])
    _, cache = rj.prefill(model, [[1, 5]], rj.init_cache(model, 1, 256))
    done = rj.complete(model, rj.Tokenizer(backend), letters.decode([6]), max_new_tokens=5, eos=(), cache=cache)
    assert done.tokens == reference_greedy(reference, [1, 5, 6], 5)
    with pytest.raises(rj.InputError, match="pass a PrefixCache"):
        rj.complete(model, letters, [{"role": "user", "content": "a"}], cache=cache)
