import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

from tests.study.saved_logits import save_logits
from tests.test_display import Page

HOSTILE = "<script>$\\frac{$\x1b[2J"
TEXT = f"{HOSTILE} ends"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "a text.txt").write_text(TEXT + "\n")
    return path


@pytest.fixture
def altered(tiny, tmp_path):
    """Makes a copy of the model, under a hostile name, with a matrix scaled or left out."""

    def make(factor):
        folder = shutil.copytree(tiny.folder, tmp_path / HOSTILE)
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        weight = tensors.pop(name := "model.layers.1.mlp.up_proj.weight")
        tensors |= {} if factor is None else {name: weight * np.float32(factor)}
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


@pytest.mark.slow
def test_thresholds_set_the_exit_code(command, tiny, altered, text):
    args = ("compare", f"transformers:{tiny.folder}", altered(2), text, "--precision", "exact")
    result = command(*args, "--json")
    report = strict_json(result.out)
    assert (result.code, report["divergence"]["site"], report["failures"]) == (0, "layers.1.mlp.up", [])
    assert (report["reference"]["precision"], report["candidate"]["precision"]) == ("float32", "exact")
    limits = {"--max-kl": "mean_kl", "--max-perplexity-ratio": "perplexity_ratio", "--min-agreement": "top_agreement"}
    assert command(*args, *(part for option, key in limits.items() for part in (option, report[key]))).code == 0
    for option, key in limits.items():
        result = command(*args, option, report[key] + (0.01 if "min" in option else -0.01))
        assert (result.code, result.err.count("failed: ")) == (3, 1)
    result = command(*args, "--fail-on-divergence")
    assert (result.code, result.err.splitlines()[-1]) == (3, "failed: the sides diverge at layers.1.mlp.up")


@pytest.mark.slow
def test_nan_fails_and_still_gives_json_and_a_page(command, tiny, altered, text, tmp_path):
    args = (f"transformers:{tiny.folder}", f"transformers:{altered(np.nan)}", text, "--html", tmp_path / "new/r.html")
    result = command("compare", *args, "--json", "--max-kl", 100)
    report = strict_json(result.out)
    assert (result.code, report["mean_kl"], len(report["failures"])) == (3, "NaN", 2)
    assert "layers.1.mlp.up, from position 0" in Page((tmp_path / "new/r.html").read_text(encoding="utf-8")).text


@pytest.mark.slow
def test_tokens_and_names_stay_text(command, tiny, altered, text, tmp_path):
    args = (f"transformers:{tiny.folder}", altered(2), text, "--precision", "exact", "--html", tmp_path / "r.html")
    out, page = command("compare", *args).out, Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    for shown in (out, page.text):
        assert HOSTILE.replace("\x1b", r"\x1b") in shown
        assert shown.replace("\n", "").isprintable()
    assert page.text.count("<script>") > 1  # Among the tokens too.
    assert "script" not in page.tags
    assert [value[:15] for name, value in page.attributes if name in ("src", "href")] == ["data:image/png;"]


@pytest.mark.slow
def test_saved_logits_need_no_text_and_get_the_sources_bos(command, tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "with bos")
    transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    rows = np.arange(100, 116).reshape(2, 8)
    saved = save_logits(tmp_path / "saved", tiny.reference, np.where(np.arange(8), rows, 1))
    data = saved.read_bytes()
    saved.write_bytes(data[:20] + rows.astype("<i4").tobytes() + data[20 + 4 * rows.size :])
    args = ("compare", saved, folder, "--precision", "exact", "--max-kl", 1e-6)
    assert (command(*args).code, command(*args, "--tokenizer", tiny.folder).code) == (0, 3)
    result = command(*args, "--fail-on-divergence")
    assert (result.code, "no sites to judge" in result.err) == (1, True)


def test_transformers_runs_no_code_and_makes_up_no_weights(command, tiny, altered, text):
    folder = altered(None)
    assert "lacks model.layers.1.mlp.up_proj" in command("compare", f"transformers:{folder}", tiny.folder, text).err
    (folder / "own.py").write_text("raise SystemExit(99)")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    result = command("compare", f"transformers:{folder}", tiny.folder, text, stdin=b"y\n")
    assert (result.code, "transformers cannot load" in result.err) == (1, True)


def test_the_report_cannot_replace_the_text(command, tiny, text):
    result = command("compare", tiny.folder, tiny.folder, text, "--html", text)
    assert (result.code, text.read_text()) == (1, TEXT + "\n")
