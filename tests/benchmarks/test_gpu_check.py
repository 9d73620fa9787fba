import json
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import realizar_jax as rj
from benchmarks.gpu_check import parity
from benchmarks.gpu_check.__main__ import PARTS, main
from benchmarks.gpu_check.sizes import FULL
from realizar_jax.loading.presets import PRESETS
from realizar_jax.weights.formats import FORMATS

pytestmark = pytest.mark.slow


def run_toy(tmp_path, *arguments):
    output = tmp_path / "new folder" / "results.jsonl"
    status = main(["--toy", "--device", "cpu", "--output", str(output), *arguments])
    return status, [json.loads(line) for line in output.read_text().splitlines()]


def test_every_part_runs_at_toy_size(tmp_path):
    status, rows = run_toy(tmp_path)
    assert status == 0
    assert {row["part"] for row in rows} == {"machine", *PARTS}
    rates = [value for row in rows for name, value in row.items() if name.endswith(("_rate", "_per_second"))]
    assert len(rates) == 16
    assert all(rate > 0 for rate in rates)


def test_a_wrong_result_fails_the_check(tmp_path, monkeypatch, capsys):
    right = parity._logits

    def wrong_decode(model, tokens, mask):
        results = right(model, tokens, mask)
        return results | {"decode": results["decode"] * (1.1 if model.options.kernels == "auto" else 1)}

    monkeypatch.setattr(parity, "_logits", wrong_decode)
    monkeypatch.setattr(rj, "score", lambda *arguments, right=rj.score, **options: right(*arguments, **options) + 0.1)
    monkeypatch.setattr(parity, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    status, rows = run_toy(tmp_path, "--parts", "parity")
    assert status == 1
    assert [row["kernels"] for row in rows[1:] if row["passed"]] == ["xla"]
    assert "3 parity checks failed" in capsys.readouterr().err


def test_the_full_check_covers_every_family_and_type():
    families, weights = map(set, zip(*FULL.parity, strict=True))
    assert (families, weights) == ({config.family for config in PRESETS.values()}, {*FORMATS, "Q4_K_M"})


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is a GPU")
def test_a_missing_gpu_is_named(capsys):
    with pytest.raises(SystemExit):
        main([])
    assert "finds no gpu device" in capsys.readouterr().err
