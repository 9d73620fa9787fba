"""The examples in the manual run, in the order that each page gives them."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/model.md",
        "docs/generation.md",
        "docs/sampling.md",
        "docs/caches.md",
        "docs/families.md",
        "docs/saving.md",
        "docs/sites.md",
        "docs/comparing.md",
        "docs/training.md",
        "docs/evaluation.md",
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
