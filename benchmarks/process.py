"""Run commands, and see how soon one speaks and how much memory it takes."""

import json
import os
import resource
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


def run(*command: object) -> str:
    """The command's standard output. If it fails, the end of all that it wrote goes into the error."""
    words = [str(word) for word in command]
    env = os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),  # pip may supply cmake.
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=env)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} ended with {done.returncode}:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


class Observed(NamedTuple):
    lines: list[str]
    first_line_seconds: float
    """From the start of the process."""
    peak_bytes: int
    """Resident, with the pages of mapped files."""


def observe(command: Sequence[object], cores: Sequence[int]) -> Observed:
    """Linux starts a child's peak memory at its parent's, so this file stands in between as a small process."""
    return Observed(*json.loads(run(sys.executable, "-m", "benchmarks.process", json.dumps(cores), *command)))


def _main(cores: str, *command: str) -> int:
    os.sched_setaffinity(0, json.loads(cores))
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        first = child.stdout.readline()
        seconds = time.perf_counter() - start
        lines = (first + child.stdout.read()).splitlines()
    print(json.dumps(Observed(lines, seconds, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)))
    return child.returncode


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
