"""The running softmax of each of some queries."""

from dataclasses import dataclass

import numpy as np

from realizar_jax.ops.cpu.emit import CACHE_LINE, F32, Value, vector

LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Softmaxes:
    """Over the keys so far: the largest score, a vector that sums `exp(score - peak)`, and that times the values."""

    address: Value
    size: int
    lanes: int

    @staticmethod
    def row_bytes(size: int) -> int:
        return 4 * size + 2 * CACHE_LINE

    def mixed(self, row: Value) -> Value:
        return self.address + row * self.row_bytes(self.size)

    def totals(self, row: Value) -> Value:
        return self.mixed(row) + 4 * self.size

    def peak(self, row: Value) -> Value:
        return self.totals(row) + CACHE_LINE

    def clear(self, rows: Value) -> None:
        code = rows.code
        with code.loop(rows) as row:
            self.mixed(row).store(code.value(0, vector(F32, self.size + self.lanes)))
            self.peak(row).store(code.value(LOWEST, F32))
