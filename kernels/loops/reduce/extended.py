"""Partial results that can neither overflow nor underflow: `mantissa * 2**exponent`.

Both parts are float64 lanes, and the exponent is a whole number.
"""

import math
from fractions import Fraction

from jitgen.dtypes import F64, S64
from jitgen.simd.vectors import Vec, Vectors

Number = tuple[Vec, ...]

_EXPONENT_BITS = 0x7FF << 52
_EXPONENT_OF_ZERO = -1e30  # below that of any other power
_LOG2_SERIES = [2 / math.log(2) / (2 * n + 1) for n in range(10)]
_EXP2_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(14)]


class Sum:
    """Only huge elements are scaled, so all others add up exactly as they would without."""

    def __init__(self, magnitudes: bool) -> None:
        self.magnitudes = magnitudes

    def identity(self, v: Vectors) -> Number:
        return v.constant(0), v.constant(0)

    def lift(self, x: Vec) -> Number:
        magnitude = abs(x)
        exponent = x.v.where(magnitude > 2.0**900, 100, 0)
        return (magnitude if self.magnitudes else x) * _power_of_two(0 - exponent), exponent

    def combine(self, a: Number, b: Number) -> Number:
        return _add(a, b)

    def lower(self, total: Number) -> Vec:
        return _join(*total)


class Product:
    def identity(self, v: Vectors) -> Number:
        return v.constant(1), v.constant(0)

    def lift(self, x: Vec) -> Number:
        return split(x)

    def combine(self, a: Number, b: Number) -> Number:
        mantissa, carry = _split_normal(a[0] * b[0])
        return mantissa, a[1] + b[1] + carry

    def lower(self, total: Number) -> Vec:
        return _join(*total)


class Norm:
    def __init__(self, order: float, precise: bool) -> None:
        self.order, self.precise = Fraction(order), precise

    def identity(self, v: Vectors) -> Number:
        return v.constant(0), v.constant(_EXPONENT_OF_ZERO)

    def lift(self, x: Vec) -> Number:
        v = x.v
        mantissa, exponent = split(abs(x))
        if self.order == 2:
            return mantissa * mantissa, exponent + exponent
        mantissa, exponent = _power(mantissa, exponent, self.order, self.precise)
        return mantissa, v.where(v.compare(x, "==", 0), _EXPONENT_OF_ZERO, exponent)

    def combine(self, a: Number, b: Number) -> Number:
        return _add(a, b)

    def lower(self, total: Number) -> Vec:
        v = total[0].v
        mantissa, carry = _split_normal(total[0])
        exponent = v.where(mantissa > 0, total[1] + carry, 0)
        if self.order != 2:
            return _join(*_power(mantissa, exponent, 1 / self.order, True))
        half = v.round(exponent * 0.5)
        return _join(v.sqrt(mantissa * _power_of_two(exponent - half - half)), half)


def split(x: Vec) -> Number:
    """A mantissa from 1 to 2 in magnitude. Zero, infinity and NaN are their own mantissas."""
    v = x.v
    boost = v.where(abs(x) < 2.0**-1022, 64, 0)
    mantissa, exponent = _split_normal(x * _power_of_two(boost))
    return mantissa, exponent - boost


def _split_normal(x: Vec) -> Number:
    v = x.v
    field = x & v.bits(_EXPONENT_BITS)
    exponent = ((field.view(S64) >> 52).view(F64) | 2.0**52) - (2.0**52 + 1023)
    return v.where((field > 0) & (field < math.inf), (x ^ field) | 1.0, x), exponent


def _join(mantissa: Vec, exponent: Vec) -> Vec:
    v = mantissa.v
    exponent = v.clamp(exponent, -2400, 2400)
    third = v.round(exponent * (1 / 3))
    factor = _power_of_two(third)
    return mantissa * _power_of_two(exponent - third - third) * factor * factor


def _add(a: Number, b: Number) -> Number:
    v = a[0].v
    exponent = v.maximum(a[1], b[1])
    x, y = (mantissa * _power_of_two(v.maximum(own - exponent, -200)) for mantissa, own in (a, b))
    return x + y, exponent


def _power(mantissa: Vec, exponent: Vec, power: Fraction, precise: bool) -> Number:
    v = mantissa.v
    above = v.where(mantissa > math.sqrt(2), 1, 0)  # the series converges fastest around 1
    centred, exponent = mantissa * (1 - above * 0.5), exponent + above
    s = (centred - 1) / (centred + 1)
    log2 = s * _series(s * s, _LOG2_SERIES if precise else _LOG2_SERIES[:5])
    # The leading bits of both factors multiply exactly, so that no fraction is lost.
    fraction, scale = math.frexp(power)
    leading = math.ldexp(round(fraction * 2**26), scale - 26)
    if power < 2**-16:  # the root of a huge order, whose exponent has many bits
        top = exponent & v.bits(2**64 - 2**27)
        log2, exponent = log2 + (exponent - top), top
    product = exponent * leading
    whole = v.round(product)
    rest = v.fma(exponent, float(power - Fraction(leading)), product - whole)
    rest = v.fma(log2, float(power), rest)
    carry = v.round(rest)
    ordinary = (mantissa > 0) & (mantissa < math.inf)
    result = _series(rest - carry, _EXP2_SERIES if precise else _EXP2_SERIES[:9])
    return v.where(ordinary, result, mantissa), v.where(ordinary, whole + carry, 0)


def _series(x: Vec, coefficients: list[float]) -> Vec:
    """The even and the odd terms are two chains of half the length."""
    square = x * x
    even, odd = (x.v.polynomial(square, coefficients[start::2]) for start in (0, 1))
    return x.v.fma(odd, x, even)


def _power_of_two(n: Vec) -> Vec:
    # Adding 2^52 leaves the biased exponent in the lowest bits.
    return ((n + (2.0**52 + 1023)).view(S64) << 52).view(F64)
