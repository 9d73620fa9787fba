"""How much compiles, and when."""

import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.generation.compile_cache import CheckedCache
from realizar_jax.loading.presets import PRESETS
from realizar_jax.ops.cache_folder import cache_folder

pytestmark = pytest.mark.slow


def unseen_model(context_length):
    return rj.random_model(replace(PRESETS["tiny"], layers=1, context_length=context_length), device="cpu")


@pytest.mark.parametrize("as_one_list", [False, True])
def test_a_hundred_prompts_of_random_lengths_add_at_most_ten_programs(compilations, as_one_list):
    model, rng = unseen_model(8192 + as_one_list), np.random.default_rng(0)
    prompts = [rng.integers(0, 512, length).tolist() for length in [*rng.integers(1, 2049, 97), 1, 100, 2048]]
    options = {"max_new_tokens": 16, "sampler": rj.Sampler(top_p=0.9, repetition_penalty=1.1), "key": jax.random.key(0)}
    rj.generate(model, [[1, 2, 3]], **options)
    compilations.clear()
    for batch in [prompts] if as_one_list else [[prompt] for prompt in prompts]:
        rj.generate(model, batch, **options)
    assert 0 < len(compilations) <= 10


@pytest.mark.parametrize(("batch", "options"), [(1, {}), (3, {"slots": 3, "samples": 2, "sampler": rj.Sampler(0)})])
def test_nothing_compiles_after_a_warmup(compilations, batch, options):
    model = unseen_model(4000 + batch)
    assert rj.warmup(model, batch=batch, prompt_length=300, max_new_tokens=20, **options) > 4
    compilations.clear()
    for length, limit in ((1, 1), (33, 20), (129, 3), (240, 20), (300, 20)):
        rj.generate(model, [[1] * length, [2] * 9, [3] * length][:batch], max_new_tokens=limit, **options)
    assert compilations == []


def test_importing_and_generating_change_no_setting_of_jax():
    script = """
import jax
before = dict(jax.config.values)
from realizar_jax import *
import realizar_jax.cli
generate(random_model("tiny"), [[1]], max_new_tokens=2)
print([name for name, value in before.items() if jax.config.values[name] != value])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_the_command_compiles_nothing_the_second_time(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    (cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(cache_folder() / "kernels")
    script = """
import jax, realizar_jax.__main__ as command
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_misses") and print("miss"))
command.start()
"""
    command = [
        sys.executable,
        "-c",
        script,
        "bench",
        "tiny",
        "--prompt-tokens",
        "4",
        "--new-tokens",
        "2",
        "--repeats",
        "1",
    ]
    env = os.environ | {"REALIZAR_CACHE": str(tmp_path)}
    first, second = (subprocess.run(command, env=env, capture_output=True, text=True, check=True) for _ in range(2))
    assert ("miss" in first.stdout, "miss" in second.stdout) == (True, False)
    assert second.stderr == "Warming up\nRun 1 of 1\n"

    entries = sorted((tmp_path / "xla").iterdir())
    entries[0].write_bytes(entries[0].read_bytes()[:100])
    entries[1].write_bytes(entries[1].read_bytes().replace(b"x", b"y", 1))
    damaged = {path: path.read_bytes() for path in entries[:2]}
    third = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert (third.stdout.count("miss"), third.stderr) == (2, second.stderr)
    assert all(path.read_bytes() != content for path, content in damaged.items())


def test_the_cache_on_disk_drops_what_has_gone_unused_for_longest(tmp_path):
    cache = CheckedCache(tmp_path, most_bytes=2500)
    for age, key in enumerate("ab"):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    cache.get("a")
    cache.put("c", bytes(1000))
    assert [cache.get(key) for key in "abc"] == [bytes(1000), None, bytes(1000)]
