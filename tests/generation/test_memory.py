import re
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS

pytestmark = pytest.mark.slow

STREAM = """
import dataclasses, pathlib, re, realizar_jax as rj
from realizar_jax.loading.presets import PRESETS
def peak(): return 1024 * int(re.search(r"VmRSS:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
model = rj.random_model(dataclasses.replace(PRESETS["tiny"], layers=1, ffn_width=32, kv_heads=8), device="cpu")
cache, peaks = rj.init_cache(model, 1, window=32, sinks=4), []
for count in (2_000, 98_000):
    cache = rj.generate(model, [[1]], max_new_tokens=count, cache=cache).cache
    peaks.append(peak())
print(cache.position.item(), peaks[1] - peaks[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")
def test_a_ring_stays_flat_over_100_000_tokens():
    position, grown = map(
        int, subprocess.run([sys.executable, "-c", STREAM], capture_output=True, check=True).stdout.split()
    )
    assert position == 100_000
    assert grown < 10e6  # A tenth of what the keys and values of all would take.


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_scratch_memory_of_a_prefill_does_not_grow_with_the_prompt(kernels):
    model = rj.random_model(replace(PRESETS["tiny"], context_length=2**16), kernels=kernels, device="cpu")

    def scratch(length):
        cache = jax.eval_shape(lambda: rj.init_cache(model, 1, length))
        program = jax.jit(rj.prefill, donate_argnames="cache").lower(model, np.zeros((1, length), np.int32), cache)
        return program.compile().memory_analysis().temp_size_in_bytes - sum(
            x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)
        )

    assert scratch(2**16) < scratch(2048) + 2**20


@pytest.mark.parametrize("variant", ["qwen3", "qwen3.5"])
def test_a_mapped_generation_does_not_copy_its_cache_at_every_step(twins, variant):
    def steered(model, strength):
        edit = rj.edits.add("layers.0.output", np.arange(64.0), strength=strength)
        return rj.generate(model, np.array([[5, 6, 7]]), max_new_tokens=5, eos=(), edits=edit).logprobs

    model, strengths = twins(variant)[0], np.linspace(-0.1, 0.1, 7, dtype=np.float32)
    program = jax.jit(jax.vmap(steered, (None, 0))).lower(model, strengths).compile()
    in_loops = program.as_text().partition("\nENTRY")[0]
    shapes = {",".join(map(str, layer[1].shape[1:])) for layer in rj.init_cache(model, 1, 256).layers}
    assert all(f"{shape}]" in in_loops for shape in shapes)
    assert not any(re.search(rf"  %copy\S* = f32\[7,1,{shape}\]", in_loops) for shape in shapes)
    np.testing.assert_allclose(program(model, strengths), [steered(model, each) for each in strengths], atol=1e-5)
