import io
import json
import shutil
from types import SimpleNamespace

import pytest

from realizar_jax.cli import main
from tests.tiny_models import save_tiny


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, and gives its exit code and output."""

    def call(*args, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)) if isinstance(stdin, bytes) else stdin)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)

    return call


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, smollm2):
    """A random Llama with SmolLM2's tokenizer and template: its folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("模型 [red]")
    reference = save_tiny(folder, "llama", vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm2 / name, folder / name)
    return SimpleNamespace(folder=folder, reference=reference)


@pytest.fixture
def base_model(tiny, tmp_path):
    """The folder of that model without its chat template."""
    folder = shutil.copytree(tiny.folder, tmp_path / "base")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))
    return folder
