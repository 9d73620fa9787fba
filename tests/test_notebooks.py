from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent.parent / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.name)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_notebook
def test_is_saved_after_one_clean_run(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [out for cell in cells for out in cell.outputs if "traceback" in out or out.get("name") == "stderr"]


@each_notebook
def test_runs(path, tmp_path):
    saved = nbformat.read(path, as_version=4)
    shown = [cell.id for cell in code_cells(saved) if cell.outputs]
    ran = nbclient.execute(saved, cwd=tmp_path, timeout=600)
    assert set(shown) <= {cell.id for cell in code_cells(ran) if cell.outputs}
