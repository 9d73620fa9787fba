"""Two real processes on this machine's loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import realizar_jax as rj
from tests.placement import host
from tests.tiny_models import relative_error, save_tiny

pytestmark = pytest.mark.mesh

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def two_hosts(*command, devices):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    environment |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_COORDINATOR_BIND_ADDRESS": address}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
    hosts = [subprocess.Popen([sys.executable, *map(str, command), address, "2", index], **pipes) for index in "01"]
    try:
        yield hosts
    finally:
        for each in hosts:
            each.kill()
            each.communicate()


def outputs(hosts):
    found = [each.communicate(timeout=300)[0] for each in hosts]
    assert [each.returncode for each in hosts] == [0, 0], "\n".join(found)
    return found


@pytest.mark.parametrize("variants", [("llama", "qwen3-moe"), ("qwen3.5",)], ids=" ".join)
def test_logits_and_tokens_match_one_device(variants, tmp_path):
    for variant in variants:
        save_tiny(tmp_path / variant, variant)
        rj.convert(tmp_path / variant, tmp_path / f"{variant}.gguf", weights="Q8_0")
    sources = sorted(tmp_path.iterdir())
    with two_hosts("-m", host.__name__, "results", tmp_path, devices=2) as hosts:
        expected = [host.results(rj.load(source, precision="exact")) for source in sources]
        outputs(hosts)
    for source, (logits, tokens) in zip(sources, expected, strict=True):
        for index in "01":
            found = np.load(f"{source}.{index}.npz")
            assert relative_error(found["logits"], logits) < 1e-5
            np.testing.assert_array_equal(found["tokens"], tokens)


def test_each_host_gets_the_whole_of_what_is_split(tmp_path):
    with two_hosts("-m", host.__name__, "keep", tmp_path, devices=1) as hosts:
        outputs(hosts)
    first, second = ((tmp_path / index / "adapter_model.safetensors").read_bytes() for index in "01")
    assert first == second


def test_the_example_in_the_manual(smollm2, tmp_path):
    save_tiny(folder := tmp_path / "model", "llama", vocab_size=49152, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((smollm2 / name).read_bytes())
    page = (ROOT / "docs/placement.md").read_text(encoding="utf-8")
    (script := tmp_path / "hosts.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    (corpus := tmp_path / "corpus.txt").write_text(text := " ".join(map(str, range(130))))
    with two_hosts(script, folder, corpus, devices=2) as hosts:
        model, tokenizer = rj.load(folder), rj.load_tokenizer(folder)
        scored = rj.perplexity(model, text, tokenizer=tokenizer, context=128)
        answers = rj.complete(model, tokenizer, ["The sky is", "Two and two make"], max_new_tokens=8)
        value, texts = outputs(hosts)[0].splitlines()[-2:]
    assert len(scored.by_chunk) == 3  # The last has no mate.
    assert float(value) == pytest.approx(scored.value, rel=1e-3)
    assert texts == str([answer.text for answer in answers])


def test_a_host_that_dies_ends_the_other_with_an_error(tmp_path):
    with two_hosts("-m", host.__name__, "die", tmp_path, devices=1) as (first, second):
        said = first.communicate(timeout=120)[0]
        assert second.wait() == -9
    assert "generating" in said and first.returncode != 0
    assert re.search(r"(?i)connection (closed|reset)|heartbeat", said)
