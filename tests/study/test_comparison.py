import copy
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import realizar_jax as rj
from realizar_jax.formats.saved_logits import FLOOR
from realizar_jax.loading.presets import PRESETS
from realizar_jax.model.unfused import attend_tapped
from realizar_jax.study import comparison
from realizar_jax.study.corpus import in_chunks
from realizar_jax.study.sides import ModelSide
from realizar_jax.study.tallies import scores
from tests.study.saved_logits import save_logits
from tests.tiny_models import reference_logits, tiny_model

IDS = np.random.default_rng(0).integers(2, 96, 100)
ROWS, PROMPT = IDS[:96].reshape(3, 32), IDS[:16]


def kl_between(expected, actual):
    p, q = (scipy.special.softmax(np.float64(logits), -1) for logits in (expected, actual))
    return scipy.stats.entropy(p, q, axis=-1)


def losses(logits, rows):
    return -np.take_along_axis(scipy.special.log_softmax(np.float64(logits[:, :-1]), -1), rows[:, 1:, None], -1)[..., 0]


@pytest.fixture(scope="module")
def changed(twins):
    """The Llama with noise in its first MLP, here and in transformers."""
    model, reference = twins("llama")
    other = copy.deepcopy(reference)
    weight = other.model.layers[0].mlp.down_proj.weight.data
    weight += 0.03 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return model.with_weights({"layers.0.mlp.down": weight.numpy()}), other


@given(st.integers(0, 2**16), st.floats(-4, 1.5))
def test_kl_is_accurate_however_small(seed, power):
    expected, noise = np.random.default_rng(seed).normal(size=(2, 4, 500)).astype(np.float32)
    actual = expected + np.float32(10**power) * noise
    found = scores(expected, actual, np.zeros(4, np.int32), (None, None))
    assert np.asarray(found.kl) == pytest.approx(kl_between(expected, actual), rel=2e-3)
    assert (found.same_top == (expected.argmax(-1) == actual.argmax(-1))).all()


def test_saved_logits_count_what_the_candidate_moves_to_clipped_tokens():
    saved, candidate = np.log([[0.5, 0.5, np.exp(FLOOR)]], dtype="f4"), np.log([[0.45, 0.45, 0.1]], dtype="f4")
    assert scores(saved, candidate, np.zeros(1, int), (FLOOR, None)).kl.item() == pytest.approx(-np.log(0.9), rel=1e-4)


def test_a_banned_token_costs_nothing_unless_the_reference_allows_it():
    banned, free = np.float32([[0, 0, -np.inf]]), np.zeros((1, 3), np.float32)
    pairs = ((banned, banned), (banned, free), (free, banned))
    found = [scores(*pair, np.zeros(1, np.int32), (None, None)).kl.item() for pair in pairs]
    assert found == pytest.approx([0, np.log(1.5), np.inf])


def test_a_corpus_is_scored_as_numpy_scores_transformers(twins, changed):
    model, reference = twins("llama")
    result = rj.compare(model, changed[0], IDS, context=32, logits_only=True)
    expected, actual = (reference_logits(each, ROWS) for each in (reference, changed[1]))
    kl = kl_between(expected, actual)[:, 16:-1]
    assert result.scores.kl == pytest.approx(kl, rel=1e-3)
    figures = (result.mean_kl, result.kl_standard_error, result.kl_percentiles[90], result.max_kl)
    assert figures == pytest.approx((kl.mean(), scipy.stats.sem(kl, None), np.percentile(kl, 90), kl.max()), rel=1e-3)
    assert 0 < result.top_agreement == (expected.argmax(-1) == actual.argmax(-1))[:, 16:-1].mean() < 1
    before, after = (np.exp(losses(logits, ROWS)[:, 16:].mean()) for logits in (expected, actual))
    figures = (result.reference_perplexity, result.candidate_perplexity, result.perplexity_ratio)
    assert figures == pytest.approx((before, after, after / before), rel=1e-5)
    assert (result.sites, result.divergence, len(result.to_frame())) == ({}, None, 0)
    assert result.to_frame("tokens").query("chunk == 2 and position == 20").kl.item() == result.scores.kl[2, 4]


def test_a_list_of_candidates_gives_a_list(twins, changed):
    model, _ = twins("llama")
    same, other = rj.compare(
        model.with_options(precision="fast"), [model, changed[0]], IDS, context=32, logits_only=True
    )
    assert (same.max_kl, same.top_agreement, same.reference.precision) == (0, 1, "exact")
    assert other.mean_kl == rj.compare(model, changed[0], IDS, context=32, logits_only=True).mean_kl


def test_a_prompt_is_scored_whole_and_each_layer_alone(twins, changed):
    model, reference = twins("llama")
    result = rj.compare(model, changed[0], PROMPT)
    with torch.no_grad():
        expected, actual = (
            each(torch.tensor(PROMPT[None]), output_hidden_states=True) for each in (reference, changed[1])
        )
    assert result.scores.kl == pytest.approx(kl_between(expected.logits, actual.logits), rel=1e-3)
    assert result.reference_perplexity == pytest.approx(np.exp(losses(expected.logits, PROMPT[None]).mean()), rel=1e-5)
    for site, index in (("layers.0.output", 1), ("final_norm", 2)):
        before, after = expected.hidden_states[index][0].numpy(), actual.hidden_states[index][0].numpy()
        sizes = (before**2).sum(-1)
        error = np.sqrt((((after - before) ** 2).sum(-1) / np.maximum(sizes, np.median(sizes))).mean())
        assert result.sites[site].accumulated == pytest.approx(error, rel=1e-4)
    frame = result.to_frame()
    assert frame.index[frame.alone > 1e-6].tolist() == ["layers.0.mlp.out", "layers.0.output"]
    assert frame.query("layer == 1").accumulated.min() > 0.01
    assert json.loads(json.dumps(result.to_dict()))["divergence"]["site"] == "layers.0.mlp.out"
    assert np.isnan(result.to_frame("tokens").candidate_loss).tolist() == [False] * 15 + [True]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["prefill", "decode"])
def test_pieces_and_transformers_give_the_same_report(twins, changed, path):
    model, reference = twins("llama")
    ours, theirs = (
        rj.compare(*pair, IDS, context=32, path=path) for pair in ((model, changed[0]), (reference, changed[1]))
    )
    assert ours.scores.kl == pytest.approx(theirs.scores.kl, rel=1e-3)
    columns = ["accumulated", "alone", "gain"]
    assert ours.to_frame()[columns].to_numpy() == pytest.approx(theirs.to_frame()[columns].to_numpy(), abs=2e-5)
    assert (ours.path, theirs.candidate.precision) == (path, "float32")


@pytest.mark.slow
def test_a_fault_of_the_decode_path_shows_there(twins, monkeypatch):
    def wrong_for_one_token(call, taps, layout):
        mixed, *cache = attend_tapped(call, taps, layout)
        return mixed * (2 if mixed.shape[1] == 1 and taps.edits("attention.v") else 1), *cache

    # The edit marks one layer, and keeps its faulty programs from the other tests.
    model = twins("llama")[0]
    faulty = model.with_edits(rj.edits.apply("layers.1.attention.v", lambda v: v))
    monkeypatch.setattr(rj.blocks, "attend_tapped", wrong_for_one_token)
    found = rj.compare(model, faulty, IDS, context=32, path="decode").divergence
    assert (found.site, found.chunk, found.position) == ("layers.1.attention.heads", 0, 16)


@pytest.mark.slow
def test_an_edit_counts_from_the_end_of_a_chunk(twins):
    model, _ = twins("llama")
    edited = model.with_edits(rj.edits.add("layers.1.input", np.ones(64), positions=-3))
    found = rj.compare(model, edited, IDS, context=32).divergence
    assert (found.site, found.position, found.token) == ("layers.1.input", 29, IDS[29])
    assert rj.compare(edited, edited, IDS, context=32).divergence is None


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["phi", "qwen3-next"])
def test_other_families_agree_with_transformers_and_survive_quantising(twins, variant):
    model, reference = twins(variant)
    exact, quantised = rj.compare(reference, [model, rj.quantize(model, "Q4_0").with_options(precision="fast")], ROWS)
    assert (exact.divergence, quantised.divergence) == (None, None)
    assert exact.max_kl < 1e-8 < 1e-3 < quantised.mean_kl
    assert len(exact.sites) >= len([name for name in rj.sites(model) if not name.endswith(("weights", "middle"))])
    assert quantised.plot().axes


@pytest.mark.slow
def test_sides_may_differ_in_device_kernels_and_adapter():
    script = """
import jax, realizar_jax as rj
jax.config.update("jax_num_cpu_devices", 2)
one, two = (rj.random_model("tiny", weights="F32", precision="exact", device=device) for device in jax.devices("cpu"))
adapter = rj.lora.init(two, jax.random.key(0), targets="layers.1.mlp.up")
two = rj.lora.attach(two, jax.tree.map(lambda factor: factor + 0.01, adapter)).with_options(kernels="reference")
print(rj.compare(one, two, range(8)))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "first divergence  layers.1.mlp.up, " in printed
    assert "with an adapter" in printed


@pytest.mark.slow
def test_saved_logits_stand_on_either_side(twins, changed, tmp_path):
    model, reference = twins("llama")
    saved = save_logits(tmp_path / "base logits", reference, ROWS)
    expected, actual = (reference_logits(each, ROWS)[:, 16:-1] for each in (reference, changed[1]))
    result = rj.compare(saved, changed[0])
    assert result.scores.kl == pytest.approx(kl_between(expected, actual), rel=5e-3)
    assert result.reference_perplexity == pytest.approx(rj.perplexity(model, IDS, context=32).value, rel=1e-4)
    assert "no sites" in repr(result)
    turned = rj.compare(changed[1], str(saved), IDS, chunks=2)
    assert turned.scores.kl == pytest.approx(kl_between(actual, expected)[:2], rel=5e-3)
    for options, cause in [({"tokens": IDS[::-1]}, "other tokens"), ({"context": 16}, "context of 32, not 16")]:
        with pytest.raises(rj.InputError, match=cause):
            rj.compare(saved, model, **options)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:12], "stopped early"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "too long"),
        (lambda data: data[:12] + b"\xff" * 4 + data[16:], "vocabulary of -1"),
        (lambda data: data[:20] + b"\x7f" * 4 + data[24:], "outside its vocabulary"),
        (lambda data: data[:-500] + bytes(500), "chunk 2, probabilities do not sum to one"),
    ],
)
def test_damaged_saved_logits_are_refused(tmp_path, damage, cause):
    sound = save_logits(tmp_path / "sound", tiny_model("llama", vocab_size=97), ROWS)
    (damaged := tmp_path / "damaged").write_bytes(damage(sound.read_bytes()))
    with pytest.raises(rj.FileError, match=cause):
        rj.compare(sound, damaged)


def test_unlike_sides_get_logits_only_or_an_error(twins):
    _, reference = twins("llama")
    result = rj.compare(reference, tiny_model("llama", num_hidden_layers=1), PROMPT)
    assert (result.sites, result.mean_kl > 0.1, "only logits" in repr(result)) == ({}, True, True)
    for fields, cause in [({"vocab_size": 128}, "vocabularies differ"), ({"intermediate_size": 32}, "logits only")]:
        with pytest.raises(rj.InputError, match=cause):
            rj.compare(reference, tiny_model("llama", **fields), PROMPT)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"candidate": None}, "a side is a Model"),
        ({"tokens": None}, "no text or tokens"),
        ({"tokens": [5, 96]}, "outside the vocabulary"),
        ({"tokens": [[1, 2], [3]]}, "differ in length"),
        ({"path": "both"}, "path must be"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"chunks": 2}, "one chunk of 512"),
    ],
)
def test_bad_input_is_named(twins, options, cause):
    model, _ = twins("llama")
    with pytest.raises(rj.InputError, match=cause):
        rj.compare(**{"reference": model, "candidate": model, "tokens": PROMPT} | options)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_tokens(tmp_path):
    """Keeping the logits of 90,000 tokens would take 35 MB, and one number for each site and token 23 MB."""
    tiny_model("llama").save_pretrained(tmp_path)
    script = f"""
import re, numpy as np, realizar_jax as rj
model = rj.load({str(tmp_path)!r})
for count in (10_000, 100_000):
    result = rj.compare(model, model, np.arange(count) % 96)
    print(result.corpus.rows.size, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    few, first_peak, many, second_peak = map(int, printed.split())
    print(printed)
    assert (few, many) == (9_728, 99_840)
    assert second_peak - first_peak < 15_000  # kB


def test_a_7b_model_is_read_in_small_pieces():
    side = ModelSide(SimpleNamespace(config=PRESETS["llama-2-7b"]))
    spans = comparison._spans([side], side.sites, in_chunks(np.zeros(4096, int), 4096, None, None))
    token_bytes = 4 * 32 * (12 * 4096 + 3 * 11008)
    assert [position for span in spans for position in span] == list(range(4096))
    assert max(map(len, spans)) * token_bytes < 300e6
