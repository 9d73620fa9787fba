"""Small pieces that the kernels share."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from realizar_jax.ops.gpu.hopper.thread import Register, Thread

MULTIPROCESSORS = 132
"""An H100's or H200's. Work is divided for this many; any other number is only slower."""
LARGEST_CLUSTER = 8
LOG2_E = 1.4426950408889634


def total(values: Iterable[Register]) -> Register:
    return functools.reduce(operator.add, values)


def dot(t: Thread, left: list[Register], right: list[Register]) -> Register:
    result = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        result = t.fma(a, b, result)
    return result


def sigmoid(t: Thread, x: Register) -> Register:
    return t.divide(1.0, t.exp2(x * -LOG2_E) + 1.0)


def sum_across(t: Thread, value: Register, threads: int) -> Register:
    """Each run of `threads` neighbours, a power of two, gets the sum of its values."""
    for level in range(threads.bit_length() - 1):
        value = value + t.exchange(value, 1 << level)
    return value


def unpack_halves(t: Thread, words: list[Register]) -> list[Register]:
    return [t.unpack_float16(word, half) for word in words for half in (0, 1)]


def load_words(t: Thread, address: Register, size: int, stride: int = 16, **options: Any) -> list[Register]:
    """`size` bytes, in loads of up to 16 that lie `stride` apart."""
    pieces = range(-(-size // 16))
    return [word for piece in pieces for word in t.load(address + piece * stride, min(size, 16), **options)]


def load_floats(t: Thread, address: Register, count: int, where: Any = None) -> list[Register]:
    return load_words(t, address, 4 * count, floats=True, where=where)
