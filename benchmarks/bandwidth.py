"""How fast the cores can read memory, which is the limit on decoding one sequence."""

import os
import sys
import timeit
from collections.abc import Sequence

import numpy as np

from benchmarks.process import observe

_BUFFER_BYTES = 2**31  # Far more than any processor's cache holds.
_ROW = 4096


def measure_bandwidth(cores: Sequence[int]) -> float:
    """Bytes a second."""
    return float(observe([sys.executable, "-m", "benchmarks.bandwidth"], cores).lines[0])


def _fastest_read() -> float:
    import torch

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    # NumPy asks for huge pages, and torch's reductions are threaded.
    matrix = torch.from_numpy(np.ones((_BUFFER_BYTES // (4 * _ROW), _ROW), np.float32))
    vector = torch.ones(_ROW)
    # One stream of addresses a core may not fill the bus, so some of these read several at once.
    reads = (matrix.sum, lambda: matrix.sum(0), lambda: matrix @ vector, lambda: vector @ matrix.view(_ROW, -1))
    return matrix.nbytes / min(min(timeit.repeat(read, number=1, repeat=5)) for read in reads)


if __name__ == "__main__":
    print(_fastest_read())
