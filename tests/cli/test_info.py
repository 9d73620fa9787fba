import json
import re

import jax
import numpy as np

from tests.tiny_models import gguf_contents, save_tiny, tiny_model, write_gguf


def table(result):
    assert (result.code, result.err) == (0, "")
    return dict(re.split(r"  +", line, maxsplit=1) for line in result.out.splitlines() if line)


def test_json_lists_what_transformers_saved(command, tiny):
    report = json.loads(command("info", tiny.folder, "--json").out)
    assert report["parameters"] == tiny.reference.num_parameters() == report["nbytes"] / 4
    assert report["device"].startswith(f"{jax.default_backend()}:0")
    assert report["config"]["kv_heads"] == tiny.reference.config.num_key_value_heads
    shapes = {name: list(weight.shape) for name, weight in tiny.reference.named_parameters()}
    assert {tensor["name"]: tensor["shape"] for tensor in report["tensors"]} == shapes


def test_a_gguf_file_is_summarised_by_type_and_by_name(command, tmp_path):
    reference = tiny_model("qwen3")
    types = {"blk.1.ffn_up.weight": "F16"}
    path = write_gguf(tmp_path / "[bold]\x1b.gguf", *gguf_contents(reference), matrix_type="Q8_0", types=types)
    fields = table(command("info", path))
    assert fields["files"].endswith(r"[bold]\x1b.gguf")
    assert (fields["family"], fields["parameters"]) == ("qwen3", f"{reference.num_parameters():,}")
    assert fields["Q8_0 tensors"].startswith(f"{sum(weight.ndim == 2 for weight in reference.parameters()) - 1}, ")
    assert fields["blk.*.ffn_gate.weight"] == "2 x Q8_0 [160, 64], 21.8 kB"
    assert fields["blk.*.ffn_up.weight"].startswith("Q8_0 [160, 64], F16 [160, 64]")


def test_the_table_leaves_out_defaults_and_json_does_not(command, tmp_path):
    save_tiny(tmp_path, "qwen3-window")
    overrides = ["--override", 'rope_scaling={"rope_type": "linear", "factor": 2}', "--override", "hidden_act=silu"]
    fields = table(command("info", tmp_path, *overrides))
    assert (fields["layer_kinds"], fields["window"]) == ("full_attention, sliding_attention", "9")
    assert fields["rope_scaling"] == "Linear(factor=2.0)"
    assert "experts" not in fields
    config = json.loads(command("info", tmp_path, "--json", *overrides).out)["config"]
    assert (config["experts"], config["rope_scaling"]) == (0, {"kind": "Linear", "factor": 2})


def test_a_model_that_cannot_be_run_shows_its_own_settings(command, tmp_path):
    metadata = {"general.architecture": "mamba", "name\x1b": "two\nlines", "tokens": ["a"] * 99, "cap": float("nan")}
    path = write_gguf(tmp_path / "m.gguf", metadata, {"w": np.ones(3, np.float32)})
    fields = table(command("info", path))
    assert "mamba" in fields["cannot be run"]
    assert (fields[r"name\x1b"], fields["tokens"]) == (r"two\nlines", "<99 items>")
    assert fields["w"].startswith("F32 [3]")
    report = json.loads(command("info", path, "--json").out)
    assert (report["config"], report["reason"], report["settings"]["cap"]) == (None, fields["cannot be run"], "nan")


def test_a_file_with_no_tensors(command, tmp_path):
    assert (
        table(command("info", write_gguf(tmp_path / "m", {"general.architecture": "llama"}, {})))["parameters"] == "0"
    )
