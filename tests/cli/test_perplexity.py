import json

import numpy as np
import pytest
import transformers

from tests.study.test_perplexities import expected_losses

TEXT = "Café <|im_end|> opens\r\nat nine, and closes when the last of the guests has gone home to bed"


def test_it_matches_transformers_on_a_file_as_windows_saves_it(command, tiny, tmp_path):
    ids = transformers.AutoTokenizer.from_pretrained(tiny.folder).encode(TEXT, split_special_tokens=True)
    (path := tmp_path / "a text.txt").write_bytes(f"{TEXT}\n".encode("utf-8-sig"))
    args = ("--context", len(ids), "--precision", "exact")
    report = json.loads(command("perplexity", tiny.folder, path, *args, "--json").out)
    expected = np.exp(expected_losses(tiny.reference, np.array([ids])).mean())
    assert (report["perplexity"], report["precision"]) == (pytest.approx(expected, rel=1e-4), "exact")
    assert f"{report['perplexity']:.4f} ± " in command("perplexity", tiny.folder, "-", *args, stdin=TEXT.encode()).out
    assert f"{len(ids)} tokens do not fill" in command("perplexity", tiny.folder, path, "--context", len(ids) + 1).err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"", "no tokens"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        ("Hello".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_text_is_named(command, tiny, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = command("perplexity", tiny.folder, tmp_path / "text")
    assert (result.code, result.out) == (1, "")
    assert cause in result.err
