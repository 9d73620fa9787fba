import sys

import pytest

import realizar_jax as rj
from benchmarks import machine
from benchmarks.engines import Call, command, llamacpp, ours, transformers
from tests.tiny_models import save_tiny


@pytest.mark.slow
def test_both_engines_train_the_same_model(tmp_path):
    save_tiny(tmp_path / "dense", "qwen3", num_hidden_layers=1)
    packed = rj.convert(tmp_path / "dense", tmp_path / "tiny.gguf", weights="Q8_0")
    first_loss = transformers.trainer(tmp_path / "dense", 2, 16)()
    assert ours.trainer(packed, 2, 16)() == pytest.approx(first_loss, abs=0.02)


def test_start_up_ends_where_the_first_chunk_begins():
    log = "0.00.395.604 I perplexity: tokenizing\n1.02.396.895 I perplexity: calculating perplexity over 2 chunks\n"
    assert llamacpp.start_up_seconds(log) == pytest.approx(62.396)


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")
def test_commands_keep_their_bytecode_whatever_the_environment_says(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("REALIZAR_PEERS", str(tmp_path))
    command._observe(Call("", "", 1, False, machine.cores()), sys.executable, "-c", "import realizar_jax")
    assert list(tmp_path.rglob("realizar_jax/__init__*.pyc"))
