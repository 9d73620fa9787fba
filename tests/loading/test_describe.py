import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

import realizar_jax as rj
from realizar_jax.loading.describe import TensorInfo
from tests.formats.test_apr import EXAMPLE
from tests.tiny_models import write_gguf

WEIGHT = {"w": np.ones((2, 32), np.float32)}


def test_a_gguf_of_another_architecture(tmp_path):
    metadata = {
        "general.architecture": "mamba",
        "few": [1, 2],
        "many": ["a"] * 1000,
        "text": "x" * 201,
        "cap": math.inf,
    }
    description = rj.describe(write_gguf(tmp_path / "m.gguf", metadata, WEIGHT, matrix_type="Q8_0"))
    assert description.config is None
    assert "mamba" in description.reason
    assert description.settings == metadata | {"many": "<1,000 items>", "text": "<201 characters>", "cap": "inf"}
    assert description.tensors == (TensorInfo("w", "Q8_0", (2, 32), 68),)
    assert (description.parameters, description.nbytes) == (64, 68)


def test_an_apr_file_with_no_transformer(tmp_path):
    (tmp_path / "m.apr").write_bytes(EXAMPLE)
    description = rj.describe(tmp_path / "m.apr")
    assert (description.config, description.settings, description.parameters) == (None, {"model_type": "demo"}, 9)
    with pytest.raises(rj.RealizarError) as refusal:
        rj.load(tmp_path / "m.apr")
    assert description.reason == str(refusal.value)


@pytest.mark.parametrize(
    ("config", "reason", "settings"),
    [
        (None, "no config.json", {}),
        ("{", "not a JSON object", {}),
        ('{"model_type": "mamba", "a": {"b": [1]}}', "mamba", {"model_type": "mamba", "a": {"b": [1]}}),
        ('{"a":' + "[" * 400 + "]" * 400 + "}", "model_type", {"a": [[[["<1 items>"]]]]}),
    ],
    ids=["absent", "damaged", "unsupported", "deep"],
)
def test_safetensors_with_no_config_that_runs(tmp_path, config, reason, settings):
    save_file(WEIGHT, tmp_path / "w.safetensors")
    if config:
        (tmp_path / "config.json").write_text(config)
    description = rj.describe(tmp_path / "w.safetensors")
    assert (description.config, description.settings) == (None, settings)
    assert reason in description.reason
    assert description.tensors == (TensorInfo("w", "F32", (2, 32), 256),)


def test_an_override_can_make_a_model_run(edited_folder):
    folder = edited_folder(num_hidden_layers=3)
    assert "lacks tensors" in rj.describe(folder).reason
    description = rj.describe(folder, overrides={"num_hidden_layers": 2})
    assert (description.config.layers, description.reason) == (2, None)
    assert description.settings == json.loads((folder / "config.json").read_text())
