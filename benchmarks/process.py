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


def environment() -> dict[str, str]:
    """Finds this checkout, and the programs that pip has installed beside this Python."""
    return os.environ | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }


def run(*command: object) -> str:
    """The command's standard output. If it fails, the end of all that it wrote goes into the error."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=environment())
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} ended with {done.returncode}:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


class Observed(NamedTuple):
    lines: list[str]
    first_seconds: float
    """From the start of the process to its first character."""
    seconds: float
    peak_bytes: int
    """Resident, with the pages of mapped files."""


def observe(command: Sequence[object], cores: Sequence[int]) -> Observed:
    """Linux starts a child's peak memory at its parent's, so this file stands in between as a small process."""
    return Observed(*json.loads(run(sys.executable, "-m", "benchmarks.process", json.dumps(cores), *command)))


def _main(cores: str, *command: str) -> int:
    os.sched_setaffinity(0, json.loads(cores))
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        first = child.stdout.read(1)
        first_seconds = time.perf_counter() - start
        lines = (first + child.stdout.read()).splitlines()
    seconds, peak = time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(json.dumps(Observed(lines, first_seconds, seconds, peak)))
    return child.returncode


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
