"""The hyperbolic functions and their inverses."""

from jitgen.simd.maths import coefficients
from jitgen.simd.maths.exponentials import (
    EXP_LIMIT,
    NEGLIGIBLE_EXPONENT,
    bounded_expm1,
    reduce_by_ln2,
    scaled_log1p,
)
from jitgen.simd.maths.floats import odd_polynomial, polynomial, power_of_two, scale, sign_bit
from jitgen.simd.vectors import Vec

_TANH_LIMIT = 20  # from here on, tanh rounds to 1
_HUGE = 2.0**NEGLIGIBLE_EXPONENT  # whose square is still finite


def sinh(x: Vec) -> Vec:
    return _half_sum_of_exponentials(x, subtract=True) | sign_bit(x)


def cosh(x: Vec) -> Vec:
    return _half_sum_of_exponentials(x, subtract=False)


def tanh(x: Vec) -> Vec:
    a = x.v.minimum(_TANH_LIMIT, abs(x))
    growth = bounded_expm1(a + a)
    return growth / (growth + 2) | sign_bit(x)


def arcsinh(x: Vec) -> Vec:
    v, a = x.v, abs(x)
    square = a * a
    return _log1p_or_log_of_twice(a + square / (v.sqrt(square + 1) + 1), a) | sign_bit(x)


def arccosh(x: Vec) -> Vec:
    v, above = x.v, x - 1
    return _log1p_or_log_of_twice(above + v.sqrt(above * (abs(x) + 1)), x)  # NaN below 1


def arctanh(x: Vec) -> Vec:
    a = abs(x)
    return scaled_log1p((a + a) / (1 - a)) * 0.5 | sign_bit(x)


def _half_sum_of_exponentials(x: Vec, *, subtract: bool) -> Vec:
    """`(exp(|x|) ± exp(-|x|)) / 2`, by the addition theorem on `|x| = n ln(2) + r`."""
    v = x.v
    n, r = reduce_by_ln2(v.minimum(EXP_LIMIT[v.dtype], abs(x)))
    square = r * r
    ratio = power_of_two(v.maximum(n * -2, -NEGLIGIBLE_EXPONENT))  # of 2^-n to 2^n
    even, odd = (1 - ratio, 1 + ratio) if subtract else (1 + ratio, 1 - ratio)
    small = even * square * polynomial(square, coefficients.COSH)
    rest = v.fma(odd, odd_polynomial(r, square, coefficients.SINH), small)
    # Adding 1 last saves a rounding, but in a difference the 1 must cancel first.
    return scale(even + rest if subtract else ratio + rest + 1, n - 1)


def _log1p_or_log_of_twice(usual: Vec, x: Vec) -> Vec:
    """`log1p(usual)`, or `log(2 x)` where x is so large that its square may have overflowed."""
    v, huge = x.v, x > _HUGE
    return scaled_log1p(v.where(huge, x, usual), v.where(huge, 1, 0))
