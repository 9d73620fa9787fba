"""Plans, against what is then really allocated."""

import ast
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import realizar_jax as rj
from benchmarks import plans
from benchmarks.shapes import shortened
from realizar_jax.formats.tensor import Tensor
from realizar_jax.generation import room
from realizar_jax.generation.request import make_request
from realizar_jax.loading import uploading
from realizar_jax.loading.presets import PRESETS
from realizar_jax.loading.saving import write
from realizar_jax.loading.synthetic import random_weights
from realizar_jax.placement.devices import free_host_bytes
from tests.tiny_models import save_tiny

WIDE_HEADS = replace(PRESETS["tiny"], layers=1, kv_heads=8, head_size=512)
PROMPTS = [[3 + row, 4] for row in range(12)]


def plan_7b(**options):
    return rj.plan("llama-2-7b", **{"weights": "Q4_K_M", "device": "gpu"} | options)


@pytest.mark.parametrize(("variant", "suffix"), [("gemma3", ""), ("qwen3.5-moe", ".gguf"), ("llama", ".apr")])
def test_weights_and_cache_are_counted_from_the_header(variant, suffix, tmp_path, monkeypatch):
    save_tiny(source := tmp_path / "model", variant)
    if suffix:
        rj.convert(source, source := source.with_suffix(suffix), weights="Q8_0")
    model = rj.load(source, device="cpu")
    monkeypatch.setattr(Tensor, "raw", None)
    plan, cache = (
        rj.plan(source, batch=3, context=200, cache_dtype="int8", device="cpu"),
        rj.init_cache(model, 3, 256, dtype="int8"),
    )
    assert (plan.mode, plan.weights) == ("resident", model.nbytes)
    assert plan.cache == cache.nbytes - cache.position.nbytes - cache.peak.nbytes


def test_a_known_size():
    """Llama 2 7B keeps 2 x 32 x 4,096 float16 values for each token."""
    plan = plan_7b(batch=4, context=4096, memory_budget=80e9)
    assert plan.cache == 4 * 4096 * (2**19 + 4) and plan.runtime == 0


@given(st.integers(5 * 10**8, 3 * 10**10), st.integers(1, 9), st.integers(1, 4096))
def test_the_longest_context_and_largest_batch_just_fit(budget, batch, context):
    plan = plan_7b(batch=batch, context=context, memory_budget=budget)
    assert (plan.total <= budget) == (plan.mode != "too large") == (plan.largest_batch >= batch)
    assert (plan.mode != "too large") == (plan.longest_context >= context)

    def fits(batch, context):
        other = plan_7b(batch=batch, context=context, memory_budget=budget)
        return other.mode != "too large" and other.weights >= plan.weights

    if plan.mode != "too large":
        assert fits(plan.largest_batch, context) and not fits(plan.largest_batch + 1, context)
        assert fits(batch, plan.longest_context)
        assert plan.longest_context == 4096 or not fits(batch, plan.longest_context + 1)


def test_with_no_budget_a_model_is_streamed_only_if_it_must_be(monkeypatch):
    least, found = plan_7b(context=256, device="cpu", memory_budget=80e9).total, []
    for free in (least + 10, least - 10):
        monkeypatch.setattr(uploading, "free_bytes", lambda _, free=free: free / 0.9)
        found.append(((plan := plan_7b(device="cpu")).mode, plan.context))
    assert found == [("resident", 256), ("streamed", 2048)]


def test_a_larger_budget_never_leaves_less_room():
    contexts = [plan_7b(memory_budget=budget).context for budget in np.arange(1e9, 7e9, 2e8)]
    assert contexts == sorted(contexts) and contexts[0] < contexts[-1] == 2048


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory_budget": "8 gallons"}, "number of bytes"),
        ({"memory_budget": float("nan")}, "number of bytes"),
        ({"memory_budget": 8}, "number of bytes"),
        ({"context": 5000}, "context of 4096"),
        ({"batch": 0}, "batch must be"),
        ({"mesh": {"tensor": 2}}, "axes named 'data' and 'model'"),
        ({"mesh": {"model": 0}}, "model axis must be"),
        ({"mesh": {"model": 64}, "memory_budget": None, "device": "cpu"}, "needs 64 devices"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(rj.InputError, match=words):
        plan_7b(**{"memory_budget": 8e9} | options)


def test_free_memory_is_within_a_containers_limit(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 5000\nshmem 200\n")
    (tmp_path / "memory.max").write_text("9000\n")
    assert free_host_bytes(tmp_path) == 7800
    (tmp_path / "memory.max").write_text("max\n")
    assert free_host_bytes(tmp_path) > 9000


@pytest.fixture(scope="module")
def roomy():
    return rj.random_model(WIDE_HEADS, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("room_for", "slots"), [(1, 1), (6, 4)])
def test_a_list_runs_in_as_many_slots_as_the_budget_has_room_for(roomy, room_for, slots, monkeypatch):
    budget = rj.plan(WIDE_HEADS, batch=room_for, context=256, device="cpu").total
    model, rows = rj.random_model(WIDE_HEADS, device="cpu", memory_budget=budget), []
    monkeypatch.setattr(rj.Model, "kernels", lambda _, **asked: rows.append(asked.get("rows")) or {})
    found, expected = (rj.generate(each, PROMPTS, max_new_tokens=3, eos=()) for each in (model, roomy))
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    assert list(filter(None, rows)) == [slots, 12]
    with pytest.raises(rj.MemoryBudgetError, match=r"12 x 256 tokens need .* budget is .*room_for=\(12, 256\)"):
        rj.generate(model, np.array(PROMPTS), max_new_tokens=3)


@pytest.mark.parametrize("options", [{"slots": 2}, {"slots": 1, "dtype": "float32"}], ids=str)
def test_the_room_that_a_refusal_advises_is_enough(options):
    def request(room_for):
        budget = rj.plan(WIDE_HEADS, batch=room_for[0], context=room_for[1], device="cpu").total
        model = rj.random_model(WIDE_HEADS, device="cpu", memory_budget=budget, room_for=room_for)
        return make_request(model, np.full(3, 1500), max_new_tokens=2, **options)

    with pytest.raises(rj.MemoryBudgetError) as refusal:
        request((options["slots"], 1536))
    assert request(ast.literal_eval(str(refusal.value).partition("room_for=")[2])).cache_length >= 1536


@pytest.mark.slow
def test_a_conversations_cache_grows_only_as_far_as_the_budget_allows(smollm2):
    config, kept = replace(WIDE_HEADS, vocab_size=49152, context_length=8192), rj.PrefixCache()
    budget, tokenizer = rj.plan(config, context=768, device="cpu").total, rj.load_tokenizer(smollm2)
    model = rj.random_model(config, device="cpu", memory_budget=budget)
    turns = [rj.complete(model, tokenizer, " a" * count, max_new_tokens=1, cache=kept) for count in (520, 530)]
    assert [turn.stats.prompt_tokens for turn in turns] == [520, 10]


def test_little_free_memory_shortens_the_cache_and_refuses_nothing(roomy, monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda _: 1)
    assert rj.generate(roomy, [[5]], max_new_tokens=600, eos=range(512)).cache.length == 768


def test_place_keeps_edits_adapters_and_options(roomy):
    adapter = jax.tree.map(lambda factor: factor + 0.1, rj.lora.init(roomy, jax.random.key(0), rank=2))
    model = rj.lora.attach(roomy, adapter).with_edits(rj.edits.scale("embedding", 2.0)).with_options(precision="exact")
    moved = rj.place(model, "cpu")
    assert jax.tree.structure(moved) == jax.tree.structure(model)
    jax.tree.map(np.testing.assert_array_equal, moved, model)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory from /proc")
@pytest.mark.parametrize(
    ("config", "batch", "context", "streams"),
    [
        (replace(PRESETS["tiny"], layers=8, kv_heads=8, head_size=128), 16, 512, False),
        (shortened("qwen3-0.6b", 4, 151936), 48, 32, False),
        (shortened("llama-2-7b", 4, 32000), 1, 256, True),
    ],
    ids=["cache", "logits", "streamed weights"],
)
def test_a_plan_is_within_a_tenth_of_the_peak(config, batch, context, streams, tmp_path):
    path = write(random_weights(config, "Q4_K_M"), tmp_path / "model.gguf")
    least = rj.plan(path, batch=batch, context=context, device="cpu", memory_budget=1e6).total
    found = plans.measure(path, batch, context, device="cpu", memory_budget=least if streams else None)
    assert found["mode"] == ("streamed" if streams else "resident")
    assert found["planned"] == pytest.approx(found["peak"], rel=0.1)
