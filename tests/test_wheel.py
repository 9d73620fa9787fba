"""The package as a stranger gets it: from a wheel, outside the checkout, with no extra and no compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from benchmarks.model_files import SMOLLM2

pytestmark = pytest.mark.slow

CHECKS = """
import importlib.resources, importlib.util, realizar_jax as rj
assert importlib.resources.files(rj).joinpath("py.typed").is_file()
assert not any(map(importlib.util.find_spec, ("torch", "transformers", "matplotlib")))
traced = rj.trace(rj.random_model("tiny"), [1, 2], sites="logits")
assert "realizar-jax[study]" in traced._repr_html_()
"""


def test_the_wheel_answers_offline_with_a_home_that_cannot_be_written(smollm2, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    uv = sys.executable, "-m", "uv"
    run(*uv, "build", "--wheel", "--out-dir", ".", Path(__file__).parents[1], check=True)
    run(*uv, "venv", "--python", sys.executable, "env", check=True)
    run(*uv, "pip", "install", "--python", "env", "--no-build", *tmp_path.glob("*.whl"), check=True)

    bare = {"PATH": "", "HOME": f"{os.devnull}/home", "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    answer = run("env/bin/realizar-jax", "run", SMOLLM2, "What is the capital of France?", env=bare)
    assert "Paris" in answer.stdout, answer.stderr
    assert "Warning" not in answer.stderr and "reference" not in answer.stderr
    checked = run("env/bin/python", "-c", CHECKS, env=bare)
    assert checked.returncode == 0, checked.stderr
