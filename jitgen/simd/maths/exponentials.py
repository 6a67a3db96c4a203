"""exp, log and the activations built on them, on float32 lanes.

Each keeps a small relative error over its whole range, and NaN stays NaN.
"""

import math

from jitgen.dtypes import F32, S32
from jitgen.simd.vectors import Vec

# The high part has few bits, so that its product with any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_SQRT_HALF_BITS = 0x3F3504F3
_SMALLEST_NORMAL = 2.0**-126

# exp(r) = 1 + r + r^2 P(r): a minimax fit of the relative error on |r| <= ln(2) / 2.
_EXP_P = (0.49999994, 0.166665196, 0.0416684076, 0.00836890284, 0.00138142367)
# The normal distribution's tail is exp(-x^2 / 2) t P(t) with t = 3 / (3 + x), fitted on [0, 15].
_TAIL_P = (
    *(0.132957906, 0.133519545, 0.11284256, 0.118154421, -0.049014762),
    *(0.212355956, -0.265278369, 0.126590058, -0.0221273024),
)
_TAIL_LIMIT = 15.0


def exp(x: Vec) -> Vec:
    return _exp_of_sum(x.v.clamp(x, -105, 89))


def log(x: Vec) -> Vec:
    v = x.v
    subnormal = x < _SMALLEST_NORMAL
    # Split x into 2^exponent * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    bits = v.where(subnormal, x * 2**23, x).view(S32) - _SQRT_HALF_BITS
    exponent = v.unary("CVTDQ2PS", bits.v.op("PSRAD", bits, None, 23)) - v.where(subnormal, 23, 0)
    f = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).view(F32) - 1
    # log(1 + f) = 2 atanh(s) = f - s (f - rest), where `rest` is the series after its first term.
    s = f / (f + 2)
    square = s * s
    rest = square * v.polynomial(square, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    small = f - v.fma(s, f - rest, exponent * -_LN2_LOW)
    result = v.where(x < math.inf, v.fma(exponent, _LN2_HIGH, small), x)
    return v.where(x <= 0, v.where(x < 0, math.nan, -math.inf), result)


def sigmoid(x: Vec) -> Vec:
    decay = exp(x | -0.0)
    return x.v.where(x < 0, decay, 1) / (decay + 1)


def swish(x: Vec, alpha: float = 1.0) -> Vec:
    """`x * sigmoid(alpha * x)`."""
    if not alpha:
        return x * 0.5
    v, gate = x.v, sigmoid(x if alpha == 1 else x * alpha)
    return v.where(v.compare(gate, "==", 0), 0, x * gate)  # an infinite x must not give NaN


def gelu(x: Vec) -> Vec:
    """`x` times the normal distribution's cumulative probability: the erf form."""
    v = x.v
    distance = v.minimum(_TAIL_LIMIT, abs(x))
    t = 3 / (distance + 3)
    # exp magnifies the rounding error of a square, so square the top half of the bits exactly.
    high = distance & v.bits(0xFFFFF000)
    density = _exp_of_sum(high * high * -0.5, (high - distance) * (high + distance) * 0.5)
    return v.fma(distance * t * v.polynomial(t, _TAIL_P), density, v.maximum(0, x), negate=True)


def _exp_of_sum(x: Vec, correction: Vec | None = None) -> Vec:
    """`exp(x + correction)`, for an x from -170 to 170 and a small correction."""
    v = x.v
    n = v.round((x if correction is None else x + correction) * (1 / math.log(2)))
    r = v.fma(n, -_LN2_LOW, v.fma(n, -_LN2_HIGH, x))
    if correction is not None:
        r += correction
    mantissa = v.fma(r * r, v.polynomial(r, _EXP_P), r) + 1
    if v.isa.avx512:
        return v.op("SCALEFPS", mantissa, n)
    half = v.round(n * 0.5)  # two factors reach the subnormals and infinity
    return mantissa * _power_of_two(half) * _power_of_two(n - half)


def _power_of_two(n: Vec) -> Vec:
    # Adding 2^23 leaves the biased exponent in the lowest bits.
    return ((n + (2**23 + 127)).view(S32) << 23).view(F32)
