import pytest

import realizar_jax as rj
from benchmarks import training
from tests.tiny_models import save_tiny


@pytest.mark.slow
def test_both_engines_train_the_same_model(tmp_path):
    save_tiny(tmp_path / "dense", "qwen3", num_hidden_layers=1)
    packed = rj.convert(tmp_path / "dense", tmp_path / "tiny.gguf", weights="Q8_0")
    (row,) = training.lora_steps([packed], tmp_path / "dense", [(2, 16)], rounds=1, steps=1)
    assert row["Case"] == "tiny, 2 x 16 tokens"
    ours, theirs = map(float, row["First loss"].split(" against "))
    assert ours == pytest.approx(theirs, abs=0.02)
