import json
import re

from tests.tiny_models import gguf_contents, tiny_model, write_gguf


def test_json_lists_what_transformers_saved(command, tiny):
    report = json.loads(command("info", tiny.folder, "--json").out)
    assert report["parameters"] == tiny.reference.num_parameters() == report["nbytes"] / 4
    assert report["config"]["kv_heads"] == tiny.reference.config.num_key_value_heads
    shapes = {name: list(weight.shape) for name, weight in tiny.reference.named_parameters()}
    assert {tensor["name"]: tensor["shape"] for tensor in report["tensors"]} == shapes


def test_a_gguf_file_is_summarised_by_type(command, tmp_path):
    reference = tiny_model("qwen3")
    path = write_gguf(tmp_path / "[bold]\x1b.gguf", *gguf_contents(reference), matrix_type="Q8_0")
    fields = dict(re.split(r"  +", line, maxsplit=1) for line in command("info", path).out.splitlines())
    assert fields["files"].endswith(r"[bold]\x1b.gguf")
    assert (fields["family"], fields["parameters"]) == ("qwen3", f"{reference.num_parameters():,}")
    assert fields["Q8_0 tensors"].startswith(f"{sum(weight.ndim == 2 for weight in reference.parameters())}, ")
