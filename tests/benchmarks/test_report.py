import pytest

from benchmarks.engines import LLAMACPP, OURS, Run, Workload
from benchmarks.report import summarise


def run(prefill, decode, *, cold=1.0, peak=100):
    return Run(prefill_seconds=prefill, decode_seconds=decode, cold_seconds=cold, peak_bytes=peak, weight_bytes=1000)


@pytest.fixture
def summary():
    runs = {
        (OURS, "fast"): [run([1.0, 2.0], [1.0, 8.0], cold=5.0, peak=300), run([4.0], [2.0], cold=7.0, peak=300)],
        (LLAMACPP, "flash on"): [run([3.0], [8.0], cold=2.0, peak=200)],
        (LLAMACPP, "flash off"): [run([6.0], [4.0], cold=3.0, peak=150)],
    }
    return summarise(runs, Workload(prompt_tokens=60, new_tokens=16, repeats=1, cores=[0]), bandwidth=32_000)


def test_figures_pool_the_rounds(summary):
    ours = summary["rows"][0]
    assert ours["prefill_rate"] == {"median": 30, "min": 15, "max": 60, "samples": [60, 30, 15]}
    assert ours["decode_rate"]["median"] == 8
    assert ours["warm_first_token_seconds"]["median"] == 2
    assert (ours["decode_bytes_per_second"], ours["share_of_bandwidth"]) == (8000, 0.25)


def test_each_ratio_is_against_the_setting_that_is_best_for_that_figure(summary):
    expected = {"prefill_rate": 1.5, "decode_rate": 2, "peak_bytes": 2, "cold_first_token_seconds": 3}
    assert summary["ratios"] == {LLAMACPP: expected}
