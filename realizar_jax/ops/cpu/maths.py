"""Functions of vectors that several kernels need."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from realizar_jax.ops.cpu.emit import F16, F32, I16, I32, Value
from realizar_jax.ops.projection import Activation

_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.
ROUNDER_BITS = 0x4B400000
_LN2_HIGH = 0.693359375  # Short enough that its product with an exponent is exact.


def nearest_integer(x: Value) -> Value:
    return (x + _ROUNDER).view(I32) - ROUNDER_BITS


def largest_magnitude(x: Value) -> Value:
    """Compared as integers, NaN is the largest, so it is never lost."""
    return (x.view(I32) & 0x7FFFFFFF).fold(Value.maximum).view(F32)


def transposed(rows: list[Value]) -> list[Value]:
    """A square of floats. Shuffles within 128 bits are the cheap ones, so those squares of four are turned first."""
    lanes = len(rows)
    fours = [turned_squares(rows[first : first + 4], 1) for first in range(0, lanes, 4)]
    columns = [turned_squares([four[column] for four in fours], 4) for column in range(4)]
    return [columns[index % 4][index // 4] for index in range(lanes)]


def turned_squares(rows: list[Value], unit: int) -> list[Value]:
    """Squares that lie side by side in these rows, each transposed. An entry is `unit` lanes."""
    lanes, span, half = rows[0].lanes, len(rows) * unit, len(rows) // 2
    low = [
        lane - lane % span + lane % span // (2 * unit) * unit + lane % unit + lane // unit % 2 * lanes
        for lane in range(lanes)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.shuffle([lane + skip for lane in low], b) for a, b in pairs for skip in (0, span // 2)]
    return rows


def exp_of_negative(x: Value) -> Value:
    """Cheaper than `exp`, and off by at most 1e-7. Gives exactly one at zero, and zero from -88 down."""
    slope = np.polynomial.Chebyshev.interpolate(lambda rest: np.expm1(rest * math.log(2)) / rest, 5, [-0.5, 0.5])
    bounded = x.maximum(-88)
    exponent = bounded.fma(math.log2(math.e), _ROUNDER + 127)
    rest = bounded.fma(math.log2(math.e), _ROUNDER + 127 - exponent)
    coefficients = map(float, slope.convert(kind=np.polynomial.Polynomial))
    return _polynomial(rest, [1, *coefficients]) * (exponent.view(I32) << 23).view(F32)


def exp(x: Value) -> Value:
    """Within about two float32 steps. Gives zero below -87, and stops growing at 88."""
    power, rest, slope = _exp_parts(x)
    return (x < -87).select(x.code.value(0, x.type), slope.fma(rest, 1) * power)


def tanh(x: Value) -> Value:
    """From `exp(2x) - 1` with the one never added, so that small values keep their digits."""
    power, rest, slope = _exp_parts(x + x)
    growth = (slope * rest).fma(power, power - 1)
    return growth / (growth + 2)


def softplus(x: Value) -> Value:
    """`log(1 + y)` is `2 * atanh(y / (2 + y))`, whose series is short for a `y` of at most one."""
    y = exp(-x.intrinsic("fabs"))
    ratio = y / (2 + y)
    return ratio.fma(_polynomial(ratio * ratio, [2 / power for power in range(1, 16, 2)]), x.maximum(0))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


def gelu_tanh(x: Value) -> Value:
    return x / (1 + exp((x * x).fma(0.044715, 1) * x * -math.sqrt(8 / math.pi)))


def gelu(x: Value) -> Value:
    """The normal distribution's tail is `exp(-x * x / 2)` times a smooth function of `t = 3 / (3 + |x|)`."""

    def smooth(t: float) -> float:
        z = (3 / t - 3) / math.sqrt(2)
        return math.erfc(z) * math.exp(z * z) / (2 * t)

    # Below this range of t the tail is zero in float32.
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), 9, domain=[0.18, 1])
    t = 3 / (3 + x.intrinsic("fabs"))
    tail = exp(x * x * -0.5) * t * _polynomial(t, list(map(float, fitted.convert(kind=np.polynomial.Polynomial))))
    return x * (x < 0).select(tail, 1 - tail)


ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}


def _exp_parts(x: Value) -> tuple[Value, Value, Value]:
    """`exp(x)` is `power * (1 + rest * slope)`."""
    bounded = x.maximum(-87).minimum(88)
    exponent = nearest_integer(bounded * math.log2(math.e))
    rest = exponent.to(F32).fma(_LN2_HIGH - math.log(2), exponent.to(F32).fma(-_LN2_HIGH, bounded))
    slope = _polynomial(rest, [1 / math.factorial(order) for order in range(1, 7)])
    return ((exponent + 127) << 23).view(F32), rest, slope


def _polynomial(x: Value, lowest_first: Sequence[float]) -> Value:
    total = x.code.value(lowest_first[-1], x.type)
    for coefficient in reversed(lowest_first[:-1]):
        total = total.fma(x, coefficient)
    return total


def inverse_rms(squares: Value, count: Value, epsilon: float) -> Value:
    return 1 / (squares.sum() / count.to(F32) + epsilon).intrinsic("sqrt")


def load_floats(address: Value, dtype: str, lanes: int) -> Value:
    """Read any of the three float types as float32."""
    return address.load(F32, lanes) if dtype == "float32" else widen(address.load(I16, lanes), dtype)


def widen(bits: Value, dtype: str) -> Value:
    """Either type of 16 bits as float32."""
    return (bits.to(I32) << 16).view(F32) if dtype == "bfloat16" else bits.view(F16).to(F32)


def narrow(x: Value, dtype: str) -> Value:
    """Round to the nearest value of `dtype`, ready to store."""
    if dtype == "bfloat16":
        bits = x.view(I32)
        return x.equals(x).select((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to(I16)
    return x.to(F16 if dtype == "float16" else F32)
