import itertools

import numpy as np

from realizar_jax.generation.driver import Driver, pace_of
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.request import make_request


def start(model):
    return Driver(make_request(model, [[5, 9], [7]], max_new_tokens=200, sampler=None, key=None, eos=()))


def test_an_interrupted_generation_has_run_only_a_little_ahead(model):
    driver = start(model)
    pieces = driver.pieces()
    read = sum(piece.tokens.shape[1] for piece in itertools.islice(pieces, 3))
    pieces.close()
    assert read < driver.cache.position[1] <= read + pace_of(model.device.platform).steps


def test_a_stopped_row_takes_no_more_steps_and_the_other_goes_on(model):
    driver = start(model)
    pieces = driver.pieces(streaming=True)
    first = next(pieces)
    driver.stop(0)
    tokens = np.hstack([piece.tokens for piece in (first, *pieces)])
    assert (tokens >= 0).sum(-1).tolist() == [2, 200]
    assert driver.cache.position.tolist() == [3, 200]


def test_the_clock_leaves_out_compilation(model, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("realizar_jax.generation.programs.time", type("Time", (), {"perf_counter": lambda: now[0]}))

    def slow_to_trace(x):
        now[0] += 60
        return x + 1

    programs = Programs(model.device)
    assert [programs.run(slow_to_trace, np.int32(x)) for x in (1, 2)] == [2, 3]
    assert (programs.clock(), programs.compile_seconds) == (0, 60)
