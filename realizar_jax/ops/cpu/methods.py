"""Which arithmetic a product uses."""

from collections.abc import Sequence

from realizar_jax.ops.cpu.arithmetic import GROUP, Arithmetic, Bfloat16Arithmetic, FloatArithmetic, Method
from realizar_jax.ops.cpu.byte_arithmetic import DotArithmetic, PairArithmetic, WordArithmetic
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.options import Rounding
from realizar_jax.weights.formats import BlockFormat, Format


def method_for(isa: InstructionSet, rounding: Rounding, formats: Sequence[Format], tokens: int) -> Method:
    def fills_a_byte(format: Format) -> bool:
        assert isinstance(format, BlockFormat)
        return (
            format.signed and not format.has_minimum and (format.level_bits, format.group, format.zero) == (8, GROUP, 0)
        )

    suits = rounding == "int8" and not isa.has_byte_dot and tokens > 2 * isa.byte_tile
    return "int8 as words" if suits and all(map(fills_a_byte, formats)) else rounding


def arithmetic_for(isa: InstructionSet, method: Method) -> Arithmetic:
    if method == "int8 as words":
        return WordArithmetic(isa, method)
    if method == "int8":
        return (DotArithmetic if isa.has_byte_dot else PairArithmetic)(isa, method)
    paired = method == "bfloat16" and isa.has_bfloat16_dot
    return (Bfloat16Arithmetic if paired else FloatArithmetic)(isa, method)
