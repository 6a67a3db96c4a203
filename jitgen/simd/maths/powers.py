"""Powers and roots."""

import math

from jitgen.simd.maths import coefficients
from jitgen.simd.maths.exponentials import EXP_LIMIT, exp_of_sum
from jitgen.simd.maths.floats import (
    decompose,
    format_of,
    ordered_two_sum,
    polynomial,
    power_of_two,
    replace,
    residual,
    sign_bit,
    when_any,
)
from jitgen.simd.vectors import Vec

_CBRT2 = 2 ** (1 / 3)
_CBRT_OF_POWER = (1, (_CBRT2 - 1 / _CBRT2) / 2, (_CBRT2 + 1 / _CBRT2) / 2 - 1)  # at -1, 0 and 1


def power(x: Vec, y: Vec) -> Vec:
    """`x ** y`, with the special cases of C99."""
    v, limit, base = x.v, EXP_LIMIT[x.v.dtype], abs(x)
    high, low = _precise_log(base)
    product = high * y
    excess = v.fma(low, y, residual(product, high, y), negate=True)
    bounded = v.clamp(product, -limit, limit)
    result = exp_of_sum(bounded, v.where(bounded == product, excess, 0))
    with when_any((x <= 0) | v.is_nan(result), "special_powers"):
        replace(result, (y == 0) | (x == 1) | ((x == -1) & (abs(y) == math.inf)), 1)
        whole, half = v.round(y) == y, y * 0.5
        replace(result, whole & (v.round(half) != half), result | sign_bit(x))
        replace(result, ~whole & (x < 0) & (x > -math.inf), math.nan)
    return result


def cbrt(x: Vec) -> Vec:
    v = x.v
    m, e = decompose(abs(x))
    n = v.round(e * (1 / 3))
    rest = v.fma(n, -3, e)
    cube = m * power_of_two(rest)
    root = polynomial(m, coefficients.CBRT) * v.polynomial(rest, _CBRT_OF_POWER)
    # One step of Halley's method triples the bits that are right.
    short = residual(cube, root * root, root)
    root = v.fma(short / v.fma(short, -2, cube * 3), root, root)
    return v.where(v.is_nan(root), x, root * power_of_two(n) | sign_bit(x))  # 0 and inf gave NaN


def hypot(x: Vec, y: Vec) -> Vec:
    v, form = x.v, format_of(x)
    total = v.fma(x, x, y * y)
    result = v.sqrt(total)
    smallest = form.smallest_normal * 2.0 ** (form.fraction_bits + 2)  # a lost square is negligible
    unsafe = v.clamp(total, smallest, form.largest) != total
    with when_any(unsafe, "extreme_sides"):
        shift = 2.0 ** (form.bias * 3 // 4)
        factor = v.where(total < 1, shift, 1 / shift)
        a, b = x * factor, y * factor
        replace(result, unsafe, v.sqrt(v.fma(a, a, b * b)) / factor)
        replace(result, (abs(x) == math.inf) | (abs(y) == math.inf), math.inf)  # even beside NaN
    return result


def _precise_log(x: Vec) -> tuple[Vec, Vec]:
    """`log(x)` as a sum, with the ten extra bits that a power's exponential magnifies."""
    v = x.v
    ln2, ln2_low = coefficients.LN2[v.dtype]
    two_thirds, two_thirds_low = coefficients.TWO_THIRDS[v.dtype]
    m, e = decompose(x)
    # log(m) = 2 atanh(s) = 2 s + 2/3 s^3 + ..., where the first two terms need their low parts.
    f = m - 1
    s = f / (m + 1)
    twice, square = s + s, s * s
    cube = square * s
    cube_excess = v.fma(residual(square, s, s), s, residual(cube, square, s))
    # The division's remainder, times the slope of the logarithm: 1 / (1 + s).
    linear_slope = 1 - s
    slope = v.fma(v.fma(square, square, square), linear_slope, linear_slope)
    low = v.fma(residual(f - twice, s, f), slope, e * ln2_low)
    low = v.fma(cube_excess, -two_thirds, low)
    series = v.fma(polynomial(square, coefficients.PRECISE_LOG), square, two_thirds_low)
    linear, linear_low = ordered_two_sum(e * ln2, twice)
    high = v.fma(cube, two_thirds, linear)
    low += linear_low - residual(high - linear, cube, two_thirds)
    return high, v.fma(series, cube, low)
