import json
import re

import pytest

SMALL = ("--prompt-tokens", 8, "--new-tokens", 4, "--repeats", 3)


def test_json_gives_medians_and_the_bytes_that_a_token_reads(command, tiny):
    report = json.loads(command("bench", tiny.folder, *SMALL, "--precision", "exact", "--json").out)
    assert report["bytes_per_token"] == 4 * tiny.reference.num_parameters(exclude_embeddings=True)
    assert report["decode_gb_per_second"] == pytest.approx(report["decode_rate"] * report["bytes_per_token"] / 1e9)
    for rate in ("prefill_rate", "decode_rate"):
        _, median, _ = sorted(run[rate] for run in report["runs"])
        assert report[rate] == median > 0


def test_a_preset_needs_no_file(command):
    result = command("bench", "tiny", "--weights", "Q8_0", "--kernels", "reference", *SMALL)
    assert "reference (Q8_0, attention)" in result.out
    assert re.search(r"decode +[\d.]+ tokens/s over 4 tokens, [\d.]+ GB/s", result.out)
