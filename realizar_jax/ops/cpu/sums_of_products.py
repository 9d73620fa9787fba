"""The inner loop of a float32 matrix product."""

from collections.abc import Callable

from realizar_jax.ops.cpu.emit import F32, Value, Variable, vector
from realizar_jax.ops.cpu.isa import InstructionSet


def sums_of_products(
    isa: InstructionSet,
    count: Value,
    rows: int,
    number: Callable[[int, Value], Value],
    width: int,
    vectors: Callable[[Value], Value],
) -> list[list[Value]]:
    """For each row, the sum over `k` of the float at `number(row, k)` times the `width` floats at `vectors(k)`.

    The sums must all fit in registers, and are given a register at a time.
    """
    code, parts = count.code, range(0, width, isa.lanes)
    sums = [[Variable(code.value(0, vector(F32, isa.lanes))) for _ in parts] for _ in range(rows)]
    with code.loop(count) as k:
        loaded = [(vectors(k) + 4 * part).load(F32, isa.lanes) for part in parts]
        for row, totals in enumerate(sums):
            factor = number(row, k).load(F32).splat(isa.lanes)
            for values, total in zip(loaded, totals, strict=True):
                total.value = values.fma(factor, total.value)
    return [[total.value for total in totals] for totals in sums]


def add_to(address: Value, registers: list[Value]) -> None:
    for index, values in enumerate(registers):
        place = address + 4 * values.lanes * index
        place.store(place.load(F32, values.lanes) + values)
