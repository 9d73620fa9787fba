import gguf
import pytest
import torch
import transformers

from tests.tiny_models import save_tiny


def test_the_first_rule_that_matches_wins(command, tmp_path):
    save_tiny(tmp_path, "llama")
    path = tmp_path / "новая папка" / "m.gguf"
    rules = ["layers.0.attention.v=F16", "layers.*.attention.v = Q5_0", "layers.0.attention.v=F32"]
    options = [word for rule in rules for word in ("--rule", rule)]
    result = command("convert", tmp_path, path, "--weights", "Q8_0", *options, "--override", "rms_norm_eps=0.5")
    reader = gguf.GGUFReader(path)
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    names = ["blk.0.attn_v", "blk.1.attn_v", "blk.0.attn_q", "blk.0.attn_norm"]
    assert [types[f"{name}.weight"] for name in names] == ["F16", "Q5_0", "Q8_0", "F32"]
    assert reader.fields["llama.attention.layer_norm_rms_epsilon"].contents() == 0.5
    assert result.code == 0
    assert str(path) in result.out
    assert "Q5_0 tensors" in result.out
    assert result.out.endswith(f" {path.stat().st_size / 1e3:.1f} kB\n")


def test_through_apr_and_back_to_a_folder(command, tmp_path):
    reference = save_tiny(tmp_path / "first", "llama")
    assert command("convert", tmp_path / "first", tmp_path / "m.apr").code == 0
    assert command("convert", tmp_path / "m.apr", tmp_path / "last").code == 0
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "last").state_dict()
    assert all(torch.equal(saved[name], weight) for name, weight in reference.state_dict().items())


@pytest.mark.parametrize("options", [("--weights", "Q9"), ("--rule", "*=Q9")])
def test_a_refusal_writes_nothing(command, tiny, tmp_path, options):
    result = command("convert", tiny.folder, tmp_path / "m.gguf", *options)
    assert (result.code, result.out, list(tmp_path.iterdir())) == (1, "", [])
    assert "Q9" in result.err
