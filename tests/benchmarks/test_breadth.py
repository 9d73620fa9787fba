import json

import gguf
import pytest

import realizar_jax as rj
from benchmarks import breadth
from realizar_jax.loading.presets import PRESETS


def test_every_family_and_type_has_a_row():
    types = {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16"}
    assert {family.model_type for family in rj.families.registered()} | types <= set(breadth.CASES)
    assert all(config.family == name for name, (config, weights) in breadth.CASES.items() if weights == "Q4_K_M")


@pytest.mark.llamacpp
def test_a_case_is_timed_beside_llamacpp(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(breadth.CASES, "tiny", (PRESETS["tiny"], "Q5_K"))
    breadth.main(["--cases", "tiny", "--prompt", "8", "--decode", "4", "--json", str(tmp_path / "rows.json")])
    ratios = json.loads((tmp_path / "rows.json").read_text())["cases"]["tiny"]["ratios"]["llama.cpp"]
    assert f"{ratios['decode_rate']:.2f}" in capsys.readouterr().out.splitlines()[-1]
