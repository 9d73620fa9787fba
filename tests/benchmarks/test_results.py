import math
from dataclasses import replace

import pytest

from benchmarks.costs import Cost
from benchmarks.report import cells, render
from benchmarks.results import Report, Result
from benchmarks.row import Measure, Table, Target

LIMITS = {"bandwidth": 1000, "int8": 1, "float32": 1}
RESULT = Result(
    **{
        "table": Table.TARGETS,
        "group": "decode",
        "title": "Decode",
        "model": "toy",
        "weights": "Q8_0",
        "arguments": {},
    },
    measure=Measure.RATE,
    target=Target(2),
    cost=Cost(bytes=20, operations=1),
    ours=[[10, 40], [40, 40, 1000]],
    peers={"slow": [[10], [10]], "fast": [[25], [15]]},
    seconds=1,
    limits=LIMITS,
)


def test_the_ratio_is_of_medians_and_against_the_best_peer():
    assert (RESULT.figure, RESULT.peer, RESULT.ratio) == (40, "fast", 2)
    assert replace(RESULT, measure=Measure.START).ratio == 4


def test_the_uncertainty_is_that_of_each_rounds_own_ratio():
    assert RESULT.uncertainty == pytest.approx(math.log(40 / 15) / 2)
    assert replace(RESULT, ours=[[2], [6]], peers={"drifting alike": [[1], [3]]}).uncertainty == 0


@pytest.mark.parametrize(
    ("target", "measure", "holds"),
    [
        (Target(2), Measure.RATE, True),
        (Target(2.001), Measure.RATE, False),
        (Target(share=0.8), Measure.RATE, True),
        (Target(share=0.81), Measure.RATE, False),
        (Target(3, share=0.8), Measure.RATE, True),
        (Target(2, share=0.9), Measure.RATE, True),
        (Target(3, share=0.9), Measure.RATE, False),
        (Target(4), Measure.START, True),
        (Target(3.9), Measure.START, False),
        (Target(), Measure.RATE, None),
    ],
)
def test_a_target_holds_by_its_ratio_or_by_its_share(target, measure, holds):
    assert replace(RESULT, target=target, measure=measure).holds is holds


def test_a_row_that_failed_does_not_hold():
    assert replace(RESULT, error="crashed").holds is False


def test_a_near_miss_is_not_rounded_to_its_target():
    assert cells(replace(RESULT, ours=[[39.99]] * 2))["Ratio"].startswith("**1.99")
    assert cells(replace(RESULT, ours=[[40.01]] * 2, measure=Measure.START))["Ratio"].startswith("**4.01")


def test_a_disturbed_row_says_so():
    assert cells(RESULT)["Holds"] == "yes"
    assert cells(replace(RESULT, share_of_other_work=0.2))["Holds"] == "yes; other work took 20%"


def report_of(*results):
    return render(Report(machine="toy", versions={}, seed=0, results=list(results)))


def test_a_share_is_of_the_bandwidth_beside_its_row():
    assert "| 50% " in report_of(replace(RESULT, target=Target(share=0.8), limits=LIMITS | {"bandwidth": 1600}), RESULT)


def test_the_summary_of_types_names_the_worst_and_fails_with_it():
    speeds = {"Q4_0": 100, "IQ2_S": 10, "Q8_0": 40}
    results = [replace(RESULT, table=Table.TYPES, weights=name, ours=[[rate]] * 2) for name, rate in speeds.items()]
    (line,) = (line for line in report_of(*results).splitlines() if "3 weight types" in line)
    assert all(part in line for part in ("median **2.00", "worst **0.50", "(IQ2_S)", "**no**: 2 of 3"))
