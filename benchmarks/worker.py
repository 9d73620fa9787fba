"""A Python engine in a process of its own, which keeps its model and waits between turns."""

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.engines import Call, Meter, Turn
from benchmarks.process import environment


class Worker:
    def __init__(self, engine: str, cores: Sequence[int]) -> None:
        self._started, self._errors = time.perf_counter(), tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        command = [sys.executable, "-m", __name__, engine, json.dumps(cores)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self.process = subprocess.Popen(command, **pipes, text=True, env=environment())

    def turn(self, work: str, call: Call, arguments: Mapping[str, Any]) -> Turn:
        """A work is prepared, and warmed up, the first time that it is asked for."""
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([work, call, arguments]), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            self._errors.seek(0)
            raise RuntimeError(f"{work} ended with {self.process.wait()}:\n{self._errors.read()[-4000:]}")
        seconds, status = time.perf_counter() - self._started, Path(f"/proc/{self.process.pid}/status").read_text()
        return Turn(json.loads(reply), 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]), seconds)

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._errors.close()


def _serve(engine: str, cores: str) -> None:
    os.sched_setaffinity(0, json.loads(cores))
    replies, sys.stdout = sys.stdout, sys.stderr
    # The test extra's CUDA plugin loads 300 MB of libraries even for the CPU, which is no part of an engine's memory.
    sys.modules["jax_plugins"] = None
    works = importlib.import_module(f"benchmarks.engines.{engine}")
    meters: dict[str, Meter] = {}
    for request in sys.stdin:
        work, fields, arguments = json.loads(request)
        call = Call(*fields)
        if (key := json.dumps([work, call.path, call.setting, arguments])) not in meters:
            meters[key] = getattr(works, work)(call, **arguments)
            if call.warm_up:
                meters[key]()
        print(json.dumps([meters[key]() for _ in range(call.repeats)]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
