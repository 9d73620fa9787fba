import json

import pytest

import realizar_jax as rj


@pytest.mark.parametrize(("size", "budget"), [("24GB", 24e9), ("1.5 GiB", 1.5 * 2**30), ("8e9", 8e9), ("900m", 9e8)])
def test_the_plan_is_that_of_the_call(command, size, budget):
    where = "--device", "gpu", "--mesh", "data=2,model=4", "--memory-budget", size
    found = json.loads(command("plan", "llama-2-7b", "--batch", 4, *where, "--json").out)
    mesh = {"data": 2, "model": 4}
    expected = rj.plan("llama-2-7b", weights="Q4_K_M", batch=4, device="gpu", mesh=mesh, memory_budget=budget)
    assert (found["budget"], found["total"], found["mode"]) == (budget, expected.total, expected.mode)


def test_a_file_is_planned_in_words(command, tiny):
    assert command("plan", tiny.folder, "--context", 100).out.split()[:6] == [
        "mode",
        "resident",
        "for",
        "1",
        "x",
        "100",
    ]


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [("--memory-budget", "lots", "such as 1.5GB"), ("--mesh", "4", "a name, ="), ("--memory-budget", "1MB", "1.0 MB")],
)
def test_run_names_a_bad_placement(command, tiny, option, value, words):
    ended = command("run", tiny.folder, "Hi", option, value)
    assert ended.code == 1 and words in ended.err
