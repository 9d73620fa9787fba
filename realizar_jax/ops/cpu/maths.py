"""Functions of vectors that several kernels need."""

import math

from realizar_jax.ops.cpu.emit import F16, F32, I16, I32, Value

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
_ROUNDER_BITS = 0x4B400000
_LN2_HIGH = 0.693359375  # Short enough that its product with an exponent is exact.


def nearest_integer(x: Value) -> Value:
    return (x + _ROUNDER).view(I32) - _ROUNDER_BITS


def exp(x: Value) -> Value:
    """Within about two float32 steps. Gives zero below -87, and stops growing at 88."""
    bounded = x.maximum(-87).minimum(88)
    exponent = nearest_integer(bounded * math.log2(math.e))
    rest = exponent.to(F32).fma(_LN2_HIGH - math.log(2), exponent.to(F32).fma(-_LN2_HIGH, bounded))
    series = x.code.value(1 / math.factorial(6), x.type)
    for power in reversed(range(6)):
        series = series.fma(rest, 1 / math.factorial(power))
    return (x < -87).select(x.code.value(0, x.type), series * ((exponent + 127) << 23).view(F32))


def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


def inverse_rms(squares: Value, count: Value, epsilon: float) -> Value:
    return 1 / (squares.sum() / count.to(F32) + epsilon).intrinsic("sqrt")


def load_floats(address: Value, dtype: str, lanes: int) -> Value:
    """Read any of the three float types as float32."""
    if dtype == "bfloat16":
        return (address.load(I16, lanes).to(I32) << 16).view(F32)
    return address.load(F16 if dtype == "float16" else F32, lanes).to(F32)


def narrow(x: Value, dtype: str) -> Value:
    """Round to the nearest value of `dtype`, ready to store."""
    if dtype == "bfloat16":
        bits = x.view(I32)
        return x.equals(x).select((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to(I16)
    return x.to(F16 if dtype == "float16" else F32)
