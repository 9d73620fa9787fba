"""How fast the cores can read memory, which is the limit on decoding one sequence."""

import os
import sys
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.process import observe

_BUFFER_BYTES = 2**31  # Far more than any processor's cache holds.
_ROW = 4096


def measure_bandwidth(cores: Sequence[int]) -> float:
    """Bytes a second."""
    return float(observe([sys.executable, "-m", "benchmarks.bandwidth"], cores).lines[0])


def _fastest_read() -> float:
    import torch

    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    # NumPy asks for huge pages, and torch's reductions are threaded.
    matrix = torch.from_numpy(np.ones((_BUFFER_BYTES // (4 * _ROW), _ROW), np.float32))
    vector = torch.ones(_ROW)
    # One stream of addresses a core may not fill the bus, so some of these read several at once.
    reads = (matrix.sum, lambda: matrix.sum(0), lambda: matrix @ vector, lambda: vector @ matrix.view(_ROW, -1))
    shares, pool = np.array_split(matrix.numpy().view(np.uint32).ravel(), threads), ThreadPoolExecutor(threads)
    reads = (lambda: list(pool.map(np.max, shares)), *reads)
    return matrix.nbytes / min(min(timeit.repeat(read, number=1, repeat=5)) for read in reads)


if __name__ == "__main__":
    print(_fastest_read())
