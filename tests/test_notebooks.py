import os
from pathlib import Path

import nbclient
import nbformat
import pytest

from benchmarks import llamacpp

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent.parent / "notebooks"
PATHS = sorted(FOLDER.glob("*.ipynb"))
NEED_LLAMACPP = {"03_parity.ipynb"}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_is_saved_after_one_clean_run(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [out for cell in cells for out in cell.outputs if "traceback" in out or out.get("name") == "stderr"]


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.llamacpp] * (path.name in NEED_LLAMACPP), id=path.name) for path in PATHS],
)
def test_runs(path, tmp_path, monkeypatch):
    if path.name in NEED_LLAMACPP:
        monkeypatch.setenv("PATH", str(llamacpp.tool("llama-perplexity").parent), prepend=os.pathsep)
    saved = nbformat.read(path, as_version=4)
    shown = [cell.id for cell in code_cells(saved) if cell.outputs]
    ran = nbclient.execute(saved, cwd=tmp_path, timeout=600)
    assert set(shown) <= {cell.id for cell in code_cells(ran) if cell.outputs}
