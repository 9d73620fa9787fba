"""The whole command at a toy size. No figure is held to a target."""

import json
import sys
from dataclasses import replace

import pytest

import realizar_jax as rj
from benchmarks import __main__ as command
from benchmarks import rows
from benchmarks.engines import TRANSFORMERS
from benchmarks.report import cells
from benchmarks.results import Report
from benchmarks.row import Effort, Model, Table
from benchmarks.rows import OTHER_GROUPS, USUAL_GROUPS, all_rows
from tests.tiny_models import save_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")

LARGEST = {"tokens": 4, "prompt": 4, "depth": 8, "sequences": 2, "strengths": 2, "room": 256, "batch": 2}
LARGEST |= {"context": 64, "chunks": 2, "count": 3, "longest": 4}


@pytest.fixture
def toy_rows(tmp_path, smollm2):
    """One row for each way in which the real ones use the engines, on a toy with SmolLM2's tokenizer."""
    save_tiny(tmp_path / "dense", "llama", num_hidden_layers=1, vocab_size=49152, max_position_embeddings=1024)
    packed = rj.convert(tmp_path / "dense", tmp_path / "toy.gguf", weights="Q8_0", tokenizer=smollm2)
    toy = Model(rows.LARGE.name, rows.LARGE.weights, lambda: packed)

    def small(side):
        if side.work == "compare":
            return replace(side, model=rows.shape("tiny", "Q8_0", layers=1), arguments={"tokens": 1024})
        sizes = {name: min(value, LARGEST[name]) for name, value in side.arguments.items() if name in LARGEST}
        model = replace(rows.CHECKPOINT, file=lambda: tmp_path / "dense") if side.engine == TRANSFORMERS else toy
        trial = side.trial and small(side.trial)
        return replace(
            side,
            model=model,
            arguments=side.arguments | sizes,
            settings=side.settings[: 1 + (side.engine != TRANSFORMERS)],
            trial=trial,
        )

    chosen, covered = [], set()
    for row in all_rows(seed=0):
        uses = {row.table, row.measure, *((side.engine, side.work, *side.arguments) for side in (row.ours, *row.peers))}
        if uses - covered:
            chosen.append(replace(row, ours=small(row.ours), peers=list(map(small, row.peers)), effort=Effort(1)))
        covered |= uses
    return chosen


@pytest.mark.llamacpp
def test_every_kind_of_row_runs_and_can_be_shown_again(toy_rows, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "all_rows", lambda seed: toy_rows)
    samples, plot = tmp_path / "new" / "samples.json", tmp_path / "roofline.svg"
    command.main(["--rows", *USUAL_GROUPS, *OTHER_GROUPS, "--threads=1", "--json", str(samples)])
    printed, report = capsys.readouterr().out, Report.from_json(json.loads(samples.read_text()))

    assert [(result.title, result.error) for result in report.results] == [(row.title, None) for row in toy_rows]
    assert all(f"## {table.value}" in printed for table in Table)
    assert all(cells(result)["Ratio"] in printed for result in report.results)
    assert command.main(["--show", str(samples), "--plot", str(plot)]) == 0
    assert capsys.readouterr().out == printed
    assert ">llama.cpp</text>" in plot.read_text()


def test_a_failed_row_is_reported_and_the_next_still_runs(tmp_path, monkeypatch, capsys):
    def missing():
        raise RuntimeError("no such model")

    row = rows.prefill(Model("lost", "Q8_0", missing), 8, rows.OTHER_PREFILL, Effort(1))
    monkeypatch.setattr(command, "all_rows", lambda seed: [row, row])
    assert command.main(["--json", str(tmp_path / "samples.json")]) == 1
    printed = capsys.readouterr()
    assert printed.out.count("**failed**") == printed.err.count("no such model") == 2


def test_a_plot_with_no_points_is_refused(tmp_path, capsys):
    samples, plot = tmp_path / "samples.json", tmp_path / "roofline.svg"
    samples.write_text(json.dumps(Report(machine="toy", versions={}, seed=0).to_json()))
    with pytest.raises(SystemExit):
        command.main(["--show", str(samples), "--plot", str(plot)])
    assert "no row has" in capsys.readouterr().err
    assert not plot.exists()


def listed(capsys, *options):
    command.main(["--list", *options])
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[2:]]


def test_rows_are_chosen_by_group_model_type_and_work(capsys):
    found = listed(capsys, "--rows", "prefill", "decode", "--types", "IQ2_S")
    assert [(group, weights) for group, _, _, weights in found] == [("prefill", "IQ2_S"), ("decode", "IQ2_S")]
    found = listed(capsys, "--models", "1.5B", "--work", "of 512")
    assert [weights for *_, weights in found] == ["Q4_K_M", "Q8_0"]


def test_unseen_rows_run_by_default_and_not_while_tuning(capsys):
    assert {line[0] for line in listed(capsys)} == set(USUAL_GROUPS)
    assert "unseen" not in {line[0] for line in listed(capsys, "--work", "prefill")}


@pytest.mark.parametrize(
    "option", ["--rounds=0", "--threads=100000", "--rows=gpt-9", "--models=gpt-9", "--kl=none.txt", "--show=none.json"]
)
def test_bad_options_are_refused_before_any_work(option, capsys):
    with pytest.raises(SystemExit):
        command.main([option])
    assert option.partition("=")[2] in capsys.readouterr().err.splitlines()[-1]
