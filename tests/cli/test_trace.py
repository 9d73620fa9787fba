import json

import pytest

import realizar_jax as rj
from tests.tiny_models import reference_logits

pytestmark = pytest.mark.slow


def test_the_table_and_the_json_describe_the_same_logits_as_transformers(command, tiny):
    expected = reference_logits(tiny.reference, [rj.load_tokenizer(tiny.folder).encode("One, two")])
    arguments = ("trace", tiny.folder, "One, two", "--precision", "exact", "--site", "logits", "--site", "*.0.output")
    report = json.loads(command(*arguments, "--json").out)
    assert [row["site"] for row in report["sites"]] == ["layers.0.output", "logits"]
    assert report["first_non_finite"] is None and report["precision"] == "exact"
    found = [report["sites"][1][name] for name in ("min", "max", "std", "values")]
    assert found == pytest.approx([expected.min(), expected.max(), expected.std(), expected.size], rel=1e-4)
    assert f"{expected.size:,}" in command(*arguments).out.splitlines()[2]


def test_an_unknown_site_is_an_error(command, tiny):
    result = command("trace", tiny.folder, "One", "--site", "logit")
    assert result.code == 1 and "did you mean 'logits'" in result.err
