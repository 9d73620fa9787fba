from dataclasses import replace

import pytest

from benchmarks import rows
from benchmarks.engines import LIMITS, OURS, Turn
from benchmarks.row import Effort, Model, Target
from benchmarks.turns import Engines

MODEL = Model("whole", "Q8_0", lambda: "whole.gguf")


@pytest.fixture
def measure(monkeypatch):
    """Measures on engines with fixed rates, and gives the peers that stayed in and all the timed turns."""

    def run(model, rates, count=1, rounds=2):
        turns = []

        def turn(self, side, setting="", repeats=1, *, warm_up=False):
            turns.extend([(side.model.name, setting or OURS)] * bool(repeats))
            return Turn([rates.get(setting, 1)] * repeats, 0, 0)

        monkeypatch.setattr(Engines, "turn", turn)
        engines, row = Engines([0]), rows.prefill(model, 8, Target(), Effort(rounds))
        peers = [engines.measure(row)[1] for _ in range(count)][-1]
        return [peer.setting for peer in peers], turns

    return run


def test_sides_alternate_and_swap_places(measure):
    peers, turns = measure(MODEL, {"flash on": 10, "flash off": 9})
    assert peers == ["flash on", "flash off"]
    assert [who for _, who in turns] == [*peers, OURS, OURS, *peers]


def test_a_hopeless_setting_drops_out_after_three_rounds(measure):
    peers, turns = measure(MODEL, {"flash on": 5, "flash off": 9}, rounds=5)
    assert (peers, turns.count(("whole", "flash on"))) == (["flash off"], 3)


@pytest.mark.parametrize("better", ["flash on", "flash off"])
def test_one_trial_on_one_layer_picks_the_better_setting(measure, better):
    model = replace(MODEL, one_layer=replace(MODEL, name="layer"))
    peers, turns = measure(model, {"flash on": 9, "flash off": 9, better: 10}, count=2)
    assert peers == [better]
    assert {who for name, who in turns if name == "whole"} == {better, OURS}
    assert turns.count(("layer", better)) == 3


def test_a_limit_is_the_median_of_its_best_way_and_not_a_lucky_sample(monkeypatch):
    reads = {1: iter([30, 90, 30] * 2), 2: iter([40] * 6), 16: iter([35] * 6)}

    def turn(self, side, setting="", repeats=1, *, warm_up=False):
        is_read = side.engine == LIMITS and "streams" in side.arguments
        return Turn([next(reads[side.arguments["streams"]]) if is_read else 7], 0, 0)

    monkeypatch.setattr(Engines, "turn", turn)
    limits = Engines([0]).measure(rows.decode(MODEL, 8, Target(), Effort(3)), with_limits=True)[2]
    assert limits == {"bandwidth": 40, "int8": 7, "float32": 7}
