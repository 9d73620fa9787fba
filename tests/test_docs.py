"""The examples in the manual run, in the order that each page gives them."""

import re
from pathlib import Path

import pytest

import realizar_jax as rj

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
        "docs/moving.md",
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_api_page_has_every_public_name():
    assert set(rj.__all__) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text(encoding="utf-8")))


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (path or page.name)).read_text(encoding="utf-8"))
            assert anchor in ("", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)), page
