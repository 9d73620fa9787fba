"""Every site of every family against what transformers computes at the same point."""

import functools

import jax
import numpy as np
import pytest

import realizar_jax as rj
from realizar_jax.study.from_transformers import run, site_names
from tests.tiny_models import VARIANTS, gguf_contents, relative_error, tiny_model, write_gguf

# Longer than every window. LongRoPE's short divisors reach this far, and transformers' cache cannot outlive them.
TOKENS, PREFILL = np.random.default_rng(0).integers(0, 96, (2, 32)), 28
# Each of these programs runs a few times on a tiny model, so optimising its machine code would take most of the time.
capture_all = jax.jit(
    functools.partial(rj.forward, capture="*"), compiler_options={"xla_backend_optimization_level": 0}
)


def assert_sites_match(model, reference, tokens=TOKENS):
    # A parallel block never forms the sum of its input and its attention.
    unseen = rj.sites(model, "layers.*.middle") if model.config.parallel else []
    names = [name for name in rj.sites(model) if name not in unseen]
    assert site_names(reference) == names

    def check(captured, expected, span):
        for name in names:
            found, wanted = np.asarray(captured[name]), expected[name][:, span]
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
            assert relative_error(found, wanted) < 1e-4, name

    check(capture_all(model, tokens).captured, run(reference, tokens, names), slice(None))
    if tokens is TOKENS:
        expected = run(reference, tokens, names, stepwise_from=PREFILL)
        cache = rj.init_cache(model, *tokens.shape)
        for position in range(tokens.shape[1]):
            out = capture_all(model, tokens[:, position : position + 1], cache)
            check(out.captured, expected, slice(position, position + 1))
            cache = out.cache


@pytest.mark.parametrize(
    "variant", [name if name == "qwen3" else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]
)
def test_by_prefill_and_by_decode(twins, variant):
    assert_sites_match(*twins(variant))


@pytest.mark.slow
def test_past_the_short_divisors_of_longrope(twins):
    assert_sites_match(*twins("phi3-longrope"), np.tile(TOKENS, 2))


@pytest.mark.slow
def test_from_a_gguf_whose_queries_and_keys_are_permuted(tmp_path):
    reference = tiny_model("llama-biased")
    path = write_gguf(tmp_path / "m.gguf", *gguf_contents(reference))
    assert_sites_match(rj.load(path, precision="exact"), reference)
