import signal
import subprocess
import sys

import numpy as np

from realizar_jax.generation.driver import Driver
from realizar_jax.generation.programs import Programs
from realizar_jax.generation.request import make_request
from realizar_jax.generation.results import Finish

ENDLESS = """
import signal, realizar_jax as rj
from realizar_jax.generation.driver import Driver
signal.signal(signal.SIGINT, signal.default_int_handler)
model, deliver = rj.random_model("tiny"), Driver._deliver
Driver._deliver = lambda *args: (print("running", flush=True), deliver(*args))[1]
try:
    rj.generate(model, [[1]], max_new_tokens=2**24, cache=rj.init_cache(model, 1, window=16))
except KeyboardInterrupt:
    print("then", rj.generate(model, [[1]], max_new_tokens=3, cache=rj.init_cache(model, 1, window=16)).lengths)
"""


def test_ctrl_c_stops_a_generation_that_would_take_hours_and_the_model_still_works():
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert [child.stdout.readline() for _ in range(9)] == ["running\n"] * 9
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=300)[0].endswith("then [3]\n")
        finally:
            child.kill()


def test_a_stopped_row_takes_no_more_steps_and_the_other_goes_on(model):
    driver = Driver(
        make_request(model, np.array([2, 1]), max_new_tokens=200, eos=()), [np.int32([5, 9]), np.int32([7])]
    )
    lengths = [0, 0]
    for piece in driver.pieces(streaming=True):
        driver.stop(0)
        lengths[piece.row] += len(piece.choices.tokens)
    assert lengths == [2, 200]
    assert driver.cache.position.tolist() == [3, 200]


def test_a_stream_gives_the_rows_turns_however_many_steps_a_call_takes(model, monkeypatch):
    monkeypatch.setattr("realizar_jax.generation.driver._SECONDS_A_STREAMING_CALL", 1e6)
    request = make_request(model, np.array([2, 1]), max_new_tokens=[20, 30], eos=())
    pieces = Driver(request, [np.int32([5, 9]), np.int32([7])]).pieces(streaming=True)
    assert [(piece.row, len(piece.choices.tokens), piece.finish) for piece in pieces] == [
        (row, 1, Finish.LENGTH if length == limit else Finish.RUNNING)
        for length in range(1, 31)
        for row, limit in enumerate((20, 30))
        if length <= limit
    ]


def test_the_clock_leaves_out_compilation(model, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("realizar_jax.generation.programs.time", type("Time", (), {"perf_counter": lambda: now[0]}))

    def slow_to_trace(x):
        now[0] += 60
        return x + 1

    programs = Programs(model.device)
    assert [programs.run(slow_to_trace, np.int32(x)) for x in (1, 2)] == [2, 3]
    assert (programs.clock(), programs.compile_seconds) == (0, 60)
