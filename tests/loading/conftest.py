import json

import pytest

from tests.tiny_models import gguf_contents, save_tiny, tiny_model, write_gguf


@pytest.fixture
def edited_folder(tmp_path):
    """Saves a tiny Llama, then sets keys of its config.json."""

    def save(**changes):
        save_tiny(tmp_path, "llama")
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return save


@pytest.fixture
def edited_gguf(tmp_path):
    """Writes a tiny Llama as GGUF with other metadata and tensors. None removes one."""

    def write(metadata=None, tensors=None, **options):
        contents = [
            {key: value for key, value in (original | (changes or {})).items() if value is not None}
            for original, changes in zip(gguf_contents(tiny_model("llama")), (metadata, tensors), strict=True)
        ]
        return write_gguf(tmp_path / "edited.gguf", *contents, **options)

    return write
