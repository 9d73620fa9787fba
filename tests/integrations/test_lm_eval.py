"""The adapter against the harness's own `HFLM`, on the same checkpoint."""

import json
import math
import random
import string
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import realizar_jax as rj
from realizar_jax.integrations.lm_eval import RealizarLM
from tests.tiny_models import reference_logits, save_tiny

pytestmark = pytest.mark.slow

MAX_LENGTH = 200
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content TRIM }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"


def save_checkpoint(folder, variant="llama", trim="", **options):
    """With a tokenizer of single characters that adds BOS."""
    characters = ["<unk>", "<s>", "</s>", *string.ascii_letters, *string.digits, *" \n", *string.punctuation][:96]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, [], unk_token="<unk>")
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = tokenizers.decoders.Fuse()
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    tokenizer.chat_template = TEMPLATE.replace("TRIM", trim)
    tokenizer.save_pretrained(folder)
    return save_tiny(folder, variant, **options), tokenizer


def both(folder, *arguments, **options):
    model, tokenizer = save_checkpoint(folder, *arguments, **options)
    theirs = HFLM(model, tokenizer=tokenizer, max_length=MAX_LENGTH, logits_cache=False)
    return RealizarLM(folder, precision="exact", max_length=MAX_LENGTH), theirs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoint")


@pytest.fixture(scope="module")
def pair(folder):
    return both(folder)


def ask(lm, kind, arguments):
    return getattr(lm, kind)([Instance(kind, {}, each, index) for index, each in enumerate(arguments)])


def text(length, seed=0):
    return "".join(random.Random(f"{length} {seed}").choices(string.ascii_lowercase + " ", k=length))


def assert_same_likelihoods(ours, theirs, arguments):
    found, expected = (np.array(ask(lm, "loglikelihood", arguments)) for lm in (ours, theirs))
    np.testing.assert_allclose(found[:, 0], expected[:, 0], rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(found[:, 1], expected[:, 1])
    return found


def test_likelihoods_match_for_shared_empty_and_truncated_contexts(pair):
    contexts = ["", "<s>own start", "a space ", *(text(length) for length in (1, 5, 30, 31, 32, 127, 128, 199, 400))]
    arguments = [(context, text(length, 1)) for context in contexts for length in (1, 2, 9, 150)]
    starts = [context + "x" for context in contexts]
    greedy = ask(pair[1], "generate_until", [(start, {"max_gen_toks": 3}) for start in starts])
    arguments += [(start, ending + extra) for start, ending in zip(starts, greedy, strict=True) for extra in ("x", "")]
    found = assert_same_likelihoods(*pair, [each for each in arguments if each[1]] + [arguments[5], ("a", text(200))])
    assert found[:, 1].sum() >= 6


@pytest.mark.parametrize("variant", ["phi3-longrope", "qwen3.5"])
def test_a_shared_context_keeps_recurrent_state_and_long_rotations_apart(tmp_path, variant):
    arguments = [(text(length), text(ending, 1)) for length in (8, 25) for ending in (3, 7, 8, 30)]
    assert_same_likelihoods(*both(tmp_path, variant), arguments)


def test_rolling_likelihoods_match(pair):
    found, expected = (ask(lm, "loglikelihood_rolling", [(text(n),) for n in (1, 198, 199, 200, 530)]) for lm in pair)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_generations_match(pair):
    settings = [{"max_gen_toks": 24}, {"max_gen_toks": 24, "until": [*"aeiouAEIOU012", "\n\n"]}]
    settings += [{"max_gen_toks": 24, "do_sample": False, "temperature": 0.7, "repetition_penalty": 1.5}]
    arguments = [(text(length), each) for length in (3, 20, 120, 400) for each in settings]
    found, expected = (ask(lm, "generate_until", arguments) for lm in pair)
    assert found == expected
    assert found[0::3] != found[1::3] and found[0::3] != found[2::3]


def test_samples_follow_the_task_and_the_seed(pair):
    ours, theirs = pair
    arguments = [("abc", {"max_gen_toks": 1, "do_sample": True, "temperature": 0.5, "top_k": 2})] * 4
    again = [RealizarLM(ours.model, ours.tokenizer, seed=seed) for seed in (1, 1, 2)]
    first, same, other = ([t for _ in range(100) for t in ask(lm, "generate_until", arguments)] for lm in again)
    assert first == same != other

    logits = reference_logits(theirs.model, [theirs.tok_encode("abc")])[0, -1]
    second, best = logits.argsort()[-2:].tolist()
    share, counts = 1 / (1 + math.exp((logits[second] - logits[best]) / 0.5)), Counter(first)
    assert set(counts) == {theirs.tok_decode([best]), theirs.tok_decode([second])}
    assert abs(counts[theirs.tok_decode([best])] / 400 - share) < 4 * math.sqrt(share * (1 - share) / 400)


@pytest.mark.parametrize("trim", ["", "| trim"])
@pytest.mark.parametrize("prompted", [True, False])
def test_chats_are_written_alike(tmp_path, trim, prompted):
    chat = [{"role": "user", "content": "Why? "}, {"role": "assistant", "content": "Because "}]
    ours, theirs = both(tmp_path, trim=trim)
    assert ours.apply_chat_template(chat, prompted) == theirs.apply_chat_template(chat, prompted)


def test_edits_count_from_the_end_of_each_context(pair):
    ours, theirs = pair
    arguments, expected = [(text(length), "abc") for length in (70, 127, 128, 140)], []
    for context, ending in arguments:
        keep = (torch.arange(len(context) + len(ending)) != len(context))[:, None]  # BOS comes first.
        with theirs.model.model.norm.register_forward_hook(lambda _, __, output, keep=keep: output * keep):
            expected += ask(theirs, "loglikelihood", [(context, ending)])
    edited = RealizarLM(ours.model.with_edits(rj.edits.ablate("final_norm", positions=-1)), ours.tokenizer)
    np.testing.assert_allclose(np.array(ask(edited, "loglikelihood", arguments))[:, 0], np.array(expected)[:, 0], 1e-5)


def test_the_command_scores_a_task_as_transformers_does(pair, folder, tmp_path, monkeypatch):
    # Or `datasets` reports each load to its makers, even that of a local file.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    questions = [
        {"question": text(20, n), "choices": [text(k, n) for k in (2, 3, 4)], "label": n % 3} for n in range(9)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "letters",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
    }
    (tmp_path / "letters.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "realizar_jax.integrations.lm_eval", "--model", "realizar-jax", "--tasks"]
    command += [tmp_path / "letters.yaml", "--model_args", f"pretrained={folder},precision=exact"]
    subprocess.run([*command, "--apply_chat_template", "--output_path", tmp_path / "out"], check=True)
    (saved,) = (json.loads(path.read_text()) for path in tmp_path.glob("out/*/results*.json"))

    manager = TaskManager(include_defaults=False)
    expected = simple_evaluate(pair[1], tasks=[task], task_manager=manager, apply_chat_template=True)
    for metric in ("acc,none", "brier_score,none"):
        assert saved["results"]["letters"][metric] == pytest.approx(expected["results"]["letters"][metric], abs=1e-4)
    assert saved["config"]["model_precision"] == "exact"


def test_what_cannot_be_served_is_refused(pair):
    ours = pair[0]
    with pytest.raises(rj.UnsupportedError, match="num_beams"):
        ask(ours, "generate_until", [("a", {"max_gen_toks": 4, "num_beams": 4})])
    with pytest.raises(rj.InputError, match="leaves no room"):
        ask(ours, "generate_until", [("a", {"max_gen_toks": MAX_LENGTH})])
    with pytest.raises(rj.InputError, match="over max_length"):
        ask(ours, "loglikelihood", [("a", text(MAX_LENGTH + 1))])
    with pytest.raises(rj.InputError, match="holds no tokenizer"):
        RealizarLM(ours.model)
    with pytest.raises(rj.InputError, match="loaded already"):
        RealizarLM(ours.model, ours.tokenizer, precision="fast")
