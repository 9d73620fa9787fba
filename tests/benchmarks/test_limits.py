import numpy as np
import pytest

from benchmarks.engines import limits
from realizar_jax.ops.cpu.library import instruction_set

pytestmark = pytest.mark.skipif(instruction_set() is None, reason="the kernels do not run here")


@pytest.mark.parametrize(("kind", "a_lane"), [("int8", 4), ("float32", 1)])
def test_every_product_that_is_counted_is_done(kind, a_lane):
    isa = instruction_set()
    assert limits.products(kind, 1000) == 1000 * 32 * (isa.registers - 4) * isa.lanes * a_lane


def test_every_byte_that_is_counted_is_read():
    numbers, size = np.arange(8192, dtype=np.int32), 4096
    starts = [stream * (size + 320) // 4 for stream in range(4)]
    expected = sum(numbers[start : start + size // 4].sum() for start in starts)
    assert limits.loop(limits.write_read, 4, 1024)(numbers.ctypes.data, size) == expected
