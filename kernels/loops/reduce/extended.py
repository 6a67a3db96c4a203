"""Reducers that can neither overflow nor underflow: a partial result is `mantissa * 2**exponent`.

Both words are float64, and the exponent is a whole number.
"""

import math
from fractions import Fraction
from functools import cache, lru_cache

from jitgen.dtypes import F64, S64
from jitgen.expr import ops
from jitgen.expr.graph import Node, constant
from jitgen.kernels.loops.reduce.reducer import RangeErrors, Reducer, Words, define

_EXPONENT_BITS = 0x7FF << 52
_EXPONENT_OF_ZERO = -1e30  # below that of any other power
_LOG2_SERIES = [2 / math.log(2) / (2 * n + 1) for n in range(10)]
_EXP2_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(14)]


@cache
def total() -> Reducer:
    return define("sum", F64, [0, 0], _add, lift=_shrunk, finish=_joined)


@cache
def mean() -> Reducer:
    def finish(total: Words, count: Node) -> Node:
        return _join(total[0] / count, total[1])

    return define("sum", F64, [0, 0], _add, lift=_shrunk, finish=finish)


@cache
def product() -> Reducer:
    def combine(a: Words, b: Words) -> Words:
        (x, x_exponent), (y, y_exponent) = split(a[0]), split(b[0])
        return x * y, a[1] + b[1] + (x_exponent + y_exponent)

    return define(
        "prod", F64, [1, 0], combine, lift=lambda x: (x, constant(0, F64)), finish=_joined
    )


@cache
def product_in_batches() -> Reducer:
    """It multiplies a few elements as they are, so only extreme ones make it stop."""
    a, b = map(product().words_named, ("left", "right"))
    errors = RangeErrors.OVERFLOW | RangeErrors.UNDERFLOW
    return product()._replace(among_few=(a[0] * b[0], a[1] + b[1]), range_errors=errors)


@lru_cache(maxsize=64)
def norm(order: float, precise: bool) -> Reducer:
    """Unless they are `precise`, the powers have only float32's digits."""
    if order == 1:
        return define("sum", F64, [0, 0], _add, lift=lambda x: _shrunk(abs(x)), finish=_joined)

    def lift(x: Node) -> Words:
        mantissa, exponent = split(abs(x))
        if order == 2:
            return mantissa * mantissa, exponent + exponent
        mantissa, exponent = _power(mantissa, exponent, Fraction(order), precise)
        return mantissa, ops.where(ops.equal(x, 0), _EXPONENT_OF_ZERO, exponent)

    def finish(total: Words, _count: Node) -> Node:
        return root(total, order)

    return define("sum", F64, [0, _EXPONENT_OF_ZERO], _add, lift=lift, finish=finish)


def split(x: Node) -> Words:
    """A mantissa from 1 to 2 in magnitude. Zero, infinity and NaN are their own mantissas."""
    boost = _number_if(abs(x) < 2.0**-1022, 64)
    mantissa, exponent = _split_normal(x * _power_of_two(boost))
    return mantissa, exponent - boost


def root(number: Words, order: float) -> Node:
    mantissa, carry = _split_normal(number[0])
    exponent = ops.where(mantissa > 0, number[1] + carry, 0)
    if order != 2:
        return _join(*_power(mantissa, exponent, 1 / Fraction(order), True))
    half = ops.rint(exponent * 0.5)
    return _join(ops.sqrt(mantissa * _power_of_two(exponent - half - half)), half)


def _shrunk(x: Node) -> Words:
    """Only huge elements are scaled, so all others add up exactly as they would without."""
    exponent = _number_if(abs(x) > 2.0**900, 100)
    return x * _power_of_two(0 - exponent), exponent


def _split_normal(x: Node) -> Words:
    field = x & ops.bits(_EXPONENT_BITS, F64)
    exponent = ((field.view(S64) >> 52).view(F64) | 2.0**52) - (2.0**52 + 1023)
    return ops.where((field > 0) & (field < math.inf), (x ^ field) | 1.0, x), exponent


def _joined(total: Words, _count: Node) -> Node:
    return _join(*total)


def _join(mantissa: Node, exponent: Node) -> Node:
    exponent = ops.clip(exponent, -2400, 2400)
    third = ops.rint(exponent * (1 / 3))
    factor = _power_of_two(third)
    return mantissa * _power_of_two(exponent - third - third) * factor * factor


def _add(a: Words, b: Words) -> Words:
    exponent = ops.fast_maximum(a[1], b[1])
    x, y = (
        mantissa * _power_of_two(ops.fast_maximum(own - exponent, -200)) for mantissa, own in (a, b)
    )
    return x + y, exponent


def _power(mantissa: Node, exponent: Node, power: Fraction, precise: bool) -> Words:
    above = _number_if(mantissa > math.sqrt(2), 1)  # the series converges fastest around 1
    centred, exponent = mantissa * (1 - above * 0.5), exponent + above
    s = (centred - 1) / (centred + 1)
    log2 = s * _series(s * s, _LOG2_SERIES if precise else _LOG2_SERIES[:5])
    # The leading bits of both factors multiply exactly, so that no fraction is lost.
    fraction, scale = math.frexp(power)
    leading = math.ldexp(round(fraction * 2**26), scale - 26)
    if power < 2**-16:  # the root of a huge order, whose exponent has many bits
        top = exponent & ops.bits(2**64 - 2**27, F64)
        log2, exponent = log2 + (exponent - top), top
    product = exponent * leading
    whole = ops.rint(product)
    rest = ops.multiply_add(exponent, float(power - Fraction(leading)), product - whole)
    rest = ops.multiply_add(log2, float(power), rest)
    carry = ops.rint(rest)
    ordinary = (mantissa > 0) & (mantissa < math.inf)
    result = _series(rest - carry, _EXP2_SERIES if precise else _EXP2_SERIES[:9])
    return ops.where(ordinary, result, mantissa), ops.where(ordinary, whole + carry, 0)


def _series(x: Node, coefficients: list[float]) -> Node:
    """The even and the odd terms are two chains of half the length."""
    even, odd = (ops.polynomial(x * x, coefficients[start::2]) for start in (0, 1))
    return ops.multiply_add(odd, x, even)


def _number_if(condition: Node, number: float) -> Node:
    return ops.where(condition, number, constant(0, F64))


def _power_of_two(n: Node) -> Node:
    # Adding 2^52 leaves the biased exponent in the lowest bits.
    return ((n + (2.0**52 + 1023)).view(S64) << 52).view(F64)
