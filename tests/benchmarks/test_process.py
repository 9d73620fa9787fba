import sys

import numpy as np
import pytest

from benchmarks import machine
from benchmarks.process import observe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")


def observe_python(code):
    return observe([sys.executable, "-c", code], machine.cores()[-1:])


def test_peak_memory_is_the_commands_own_and_counts_what_it_has_freed():
    held_here = np.ones(400_000_000, np.uint8)
    assert 200e6 < observe_python("len(b'x' * 200_000_000)").peak_bytes < 260e6 < held_here.nbytes


def test_the_command_is_held_to_its_cores():
    assert observe_python("import os; print(*os.sched_getaffinity(0))").lines == [str(machine.cores()[-1])]


def test_a_failure_shows_what_the_command_wrote():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        observe_python("1 / 0")


def test_the_first_character_is_timed_before_its_line_ends():
    seen = observe_python("import time; print('a', end='', flush=True); time.sleep(0.5); print('b')")
    assert seen.lines == ["ab"]
    assert seen.seconds - seen.first_seconds > 0.1
