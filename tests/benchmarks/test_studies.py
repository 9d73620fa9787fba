"""Each case at a toy size. No figure is held to a target."""

import pytest

from benchmarks import studies
from benchmarks.model_files import smollm2_gguf
from realizar_jax import convert
from tests.tiny_models import save_tiny

pytestmark = pytest.mark.llamacpp


def assert_ratios(rows, count):
    assert len({row["Case"] for row in rows}) == count
    for row in rows:
        ours, other = float(row["Ours"]), float(row["Its figure"])
        assert (ours - 0.05) / (other + 0.05) - 0.005 <= float(row["Ratio"]) <= (ours + 0.05) / (other - 0.05) + 0.005


def test_capture_and_steering_are_timed_beside_transformers(tmp_path):
    save_tiny(tmp_path, "llama")
    path = convert(tmp_path, tmp_path / "m.gguf", weights="Q8_0", tokenizer=False)
    rows = studies.capture(path, prefill=200, new_tokens=4, repeats=1)
    assert_ratios(rows + studies.hooks(path, tmp_path, rounds=1, new_tokens=4, strengths=2), 5)


def test_perplexity_is_timed_beside_llama_perplexity():
    rows = studies.perplexity(smollm2_gguf("Q8_0"), rounds=1, context=64, chunks=2)
    assert_ratios(rows, 2)
    assert float(rows[0]["Its figure"]) > float(rows[1]["Its figure"])  # The same runs, less their start-up.


def test_start_up_ends_where_the_first_chunk_begins():
    log = "0.00.395.604 I perplexity: tokenizing\n1.02.396.895 I perplexity: calculating perplexity over 2 chunks\n"
    assert studies.start_up_seconds(log) == pytest.approx(62.396)


def test_the_memory_of_a_comparison_is_measured():
    assert_ratios(studies.compare_memory(many=2048, few=1024, layers=1, vocabulary=256), 1)
