"""Compiles the programs of `generate` for a card that is not here, and prints what XLA made of each as JSON.

Each card gets a process: `python -m tests.ops.gpu.offline sm_86`. It needs JAX's CUDA plugin and ptxas.
"""

import collections
import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import realizar_jax as rj
from benchmarks.cards import absent_cards
from realizar_jax.generation import programs
from realizar_jax.generation.choosing import begin
from realizar_jax.generation.loop import State, advance
from realizar_jax.generation.reader import _read_piece
from realizar_jax.generation.request import make_request
from realizar_jax.generation.steps import Last
from realizar_jax.loading.presets import PRESETS
from realizar_jax.ops import Options, Project, attend, project
from realizar_jax.weights.formats import FORMATS, BlockFormat
from realizar_jax.weights.planes import PlaneArray
from tests.ops.calls import attention
from tests.ops.gpu.layouts import as_on_a_gpu

PROMPT, CACHE, SQUARE, HEAD_ROWS, DEPTH = 128, 4096, 4096, 151936, 3
MODELS = {
    "dense": replace(PRESETS["mistral-7b"], layers=1, layer_kinds=None, window=None, vocab_size=512),
    "moe": replace(PRESETS["qwen3-30b-a3b"], layers=1, experts=32, vocab_size=512),
    "hybrid": replace(
        PRESETS["qwen3.5-4b"], layers=2, layer_kinds=("linear_attention", "full_attention"), vocab_size=512
    ),
}
"""One layer of each kind. A deeper model repeats them."""


def compiled_for(device, function, *args, **static):
    """The sizes of the program, how often it launches each kind of work, and what the host does of that itself."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(programs._WHOLE_GRAPHS, xla_dump_to=folder),
        jax.default_device(device),
    ):
        compiled = programs.Programs(device).compile(function, *args, **static)
        thunks = next(Path(folder).glob("*thunk_sequence_after_thunk_passes*")).read_text()
    memory = compiled.memory_analysis()
    return {
        "scratch": memory.temp_size_in_bytes,
        "aliased": memory.alias_size_in_bytes,
        "generated": compiled.as_text().count('custom_call_target="mosaic_gpu'),
        "kinds": collections.Counter(re.findall(r"^\s*\d+: k(\w+)", thunks, re.MULTILINE)),
        "by_the_host": re.findall(r"^\d+: k(\w+)", thunks, re.MULTILINE),
    }


def repeated(model, times):
    config, weights = model.config, dict(model.weights)
    for name, weight in model.weights.items():
        if layer := re.fullmatch(r"layers\.(\d+)(.*)", name):
            weights |= {f"layers.{int(layer[1]) + n * config.layers}{layer[2]}": weight for n in range(times)}
    kinds = config.layer_kinds and config.layer_kinds * times
    return rj.Model.from_weights(
        replace(config, layers=config.layers * times, layer_kinds=kinds), weights, model.options
    )


def steps(device, model, names, rows=1, sampler=None):
    key, shape = sampler and jax.random.key(0), (rows, PROMPT)
    rules = make_request(model, np.full(rows, PROMPT), max_new_tokens=9, sampler=sampler, key=key).rules
    cache = jax.eval_shape(lambda: rj.init_cache(model, rows, CACHE))
    piece = model, np.zeros(shape, np.int32), np.ones(shape, bool), cache, Last.unread(model, rows), ()
    begun, _ = jax.eval_shape(begin, model, jax.eval_shape(_read_piece, *piece)[0], rules)
    compile = {
        "decode": lambda: compiled_for(device, advance, model, None, State(cache, begun, None), rules, None, width=8),
        "prefill": lambda: compiled_for(device, _read_piece, *piece),
    }
    cache_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache.layers))
    return {name: compile[name]() | {"cache": cache_bytes} for name in names}


def one_product(device, format, rows=SQUARE, tokens=1):
    shape = (rows, SQUARE)
    if isinstance(format, BlockFormat):
        weight = PlaneArray(PlaneArray.storage(format, shape), format.name, shape)
    else:
        weight = jax.ShapeDtypeStruct(shape, format.dtype)
    x, real = np.ones((1, tokens, SQUARE), np.float32), np.ones((1, tokens), bool)
    return compiled_for(device, project, Project(x=x, weights=(weight,), biases=(None,), real=real, options=Options()))


def long_cache(device):
    """Of bytes, which XLA must widen."""
    call = attention([0] * 8, 1, 32, 8, 128, 1)
    codes, scales = (jax.ShapeDtypeStruct((8, 8, 32768, size), kind) for size, kind in ((128, "int8"), (4, "bfloat16")))

    def step(call, cache):
        return attend(call.with_cache(cache))

    return compiled_for(device, step, replace(call, keys=None, values=None), (codes, codes, scales, scales))


def main(card):
    with as_on_a_gpu():
        models = {name: rj.random_model(config, device="cpu") for name, config in MODELS.items()}
    with absent_cards(card) as (device,):
        found = {
            name: steps(device, repeated(model, DEPTH), ["decode", "prefill"])
            | {"shallow": steps(device, model, ["decode"])["decode"]}
            for name, model in models.items()
        }
        found["sampled"] = steps(device, models["dense"], ["decode"], rows=8, sampler=rj.Sampler(top_p=0.9))
        found["types"] = {name: one_product(device, format) for name, format in FORMATS.items()}
        found["head"] = one_product(device, FORMATS["Q6_K"], rows=HEAD_ROWS, tokens=40)
        found["long cache"] = long_cache(device)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
