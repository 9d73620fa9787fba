"""Which arithmetic a product uses."""

from collections.abc import Sequence

from realizar_jax.ops.cpu.arithmetic import GROUP, Arithmetic, Bfloat16Arithmetic, FloatArithmetic, Method
from realizar_jax.ops.cpu.byte_arithmetic import DotArithmetic, PairArithmetic, WinogradArithmetic, WordArithmetic
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.options import Rounding
from realizar_jax.weights.formats import BlockFormat, Format

_TOKENS_AS_WORDS = range(3, 25)  # Fewer are as quick in pairs, with each level's sign moved to its activation.


def method_for(isa: InstructionSet, rounding: Rounding, formats: Sequence[Format], tokens: int) -> Method:
    def fills_a_byte(format: Format) -> bool:
        assert isinstance(format, BlockFormat)
        return (
            format.signed and not format.has_minimum and (format.level_bits, format.group, format.zero) == (8, GROUP, 0)
        )

    if rounding != "int8" or isa.has_byte_dot or tokens < _TOKENS_AS_WORDS.start or not all(map(fills_a_byte, formats)):
        return rounding
    return "int8 as words" if tokens in _TOKENS_AS_WORDS else "int8 by Winograd"


def arithmetic_for(isa: InstructionSet, method: Method) -> Arithmetic:
    if method in ("int8 as words", "int8 by Winograd"):
        return (WordArithmetic if method == "int8 as words" else WinogradArithmetic)(isa, method)
    if method == "int8":
        return (DotArithmetic if isa.has_byte_dot else PairArithmetic)(isa, method)
    paired = method == "bfloat16" and isa.has_bfloat16_dot
    return (Bfloat16Arithmetic if paired else FloatArithmetic)(isa, method)
