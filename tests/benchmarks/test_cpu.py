import json
import sys

import pytest

from benchmarks import cpu
from benchmarks.engines import LLAMACPP, OURS, TRANSFORMERS
from benchmarks.model_files import random_gguf
from tests.tiny_models import save_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")


@pytest.fixture
def run_toy(tmp_path, monkeypatch, capsys):
    """Runs the command beside one peer, and gives the case's rows from the JSON file."""

    def run(peer, path):
        monkeypatch.setattr(cpu, "CASES", {"toy": dict.fromkeys((OURS, peer), lambda: path)})
        figures = tmp_path / "figures.json"
        cpu.main(["--prompt=8", "--decode=4", "--rounds=1", "--repeats=2", "--threads=1", f"--json={figures}"])
        case, printed = json.loads(figures.read_text())["cases"]["toy"], capsys.readouterr().out
        assert f"{peer}: prefill {case['ratios'][peer]['prefill_rate']:.2f}x" in printed
        assert [row["engine"] for row in case["rows"]] == [OURS, peer, peer]
        for row in case["rows"]:
            assert len(row["prefill_rate"]["samples"]) == len(row["decode_rate"]["samples"]) == 2
            assert f"{row['decode_rate']['median']:.1f} (" in printed
        return case["rows"]

    return run


@pytest.mark.slow
def test_beside_transformers(run_toy, tmp_path):
    # Every token is an end token, so an engine that stopped at one would fall short.
    parameters = save_tiny(tmp_path / "tiny", "llama", eos_token_id=list(range(96))).num_parameters()
    rows = run_toy(TRANSFORMERS, tmp_path / "tiny")
    assert [row["weight_bytes"] for row in rows[1:]] == [4 * parameters, 2 * parameters]


@pytest.mark.llamacpp
def test_beside_llamacpp(run_toy):
    ours, *theirs = run_toy(LLAMACPP, random_gguf("tiny", "Q4_K_M"))
    assert [row["weight_bytes"] for row in theirs] == pytest.approx([ours["weight_bytes"]] * 2, rel=0.1)


@pytest.mark.parametrize("option", ["--rounds=0", "--threads=100000", "--cases=gpt-9", "--kl=missing.txt"])
def test_bad_options_are_refused_before_any_work(option, capsys):
    with pytest.raises(SystemExit):
        cpu.main([option])
    assert option.partition("=")[2] in capsys.readouterr().err.splitlines()[-1]
