"""The error function, its complement, and the activation built on them."""

from jitgen.dtypes import F32, F64
from jitgen.simd.maths import coefficients
from jitgen.simd.maths.exponentials import bounded_expm1, reduce_by_ln2, reduced_exp_less_one
from jitgen.simd.maths.floats import polynomial, residual, scale, sign_bit
from jitgen.simd.maths.rounding import copysign
from jitgen.simd.vectors import Vec

# From these on, erf rounds to one, and the tails of erfc and gelu to zero.
_ERF_LIMIT = {F32: 4.0, F64: 6.0}
_ERFC_LIMIT = {F32: 10.5, F64: 27.5}
_GELU_LIMIT = {F32: 15.0, F64: 39.0}


def erf(x: Vec) -> Vec:
    v = x.v
    a = v.minimum(_ERF_LIMIT[v.dtype], abs(x))
    return copysign(bounded_expm1(v.fma(polynomial(a, coefficients.ERF), a, -a, negate=True)), x)


def erfc(x: Vec) -> Vec:
    v = x.v
    a = v.minimum(_ERFC_LIMIT[v.dtype], abs(x))
    n, small = _gaussian_tail(a, 1, coefficients.ERFC)
    tail = scale((small + 1) / v.fma(a, 2, 1), n)
    return v.where(x < 0, 2 - tail, tail)


def gelu(x: Vec) -> Vec:
    """`x` times the normal distribution's cumulative probability: the erf form."""
    v = x.v
    a = v.minimum(_GELU_LIMIT[v.dtype], abs(x))
    n, small = _gaussian_tail(a, 0.5, coefficients.GELU)
    ratio = a / v.fma(a, 2, 2)
    return (v.maximum(0, x) - scale(v.fma(ratio, small, ratio), n)) | sign_bit(x)


def _gaussian_tail(a: Vec, rate: float, fitted: coefficients.Coefficients) -> tuple[Vec, Vec]:
    """`n` and `small` such that `exp(-rate a^2) (1 + t P(t - 1/2)) = 2^n (1 + small)`.

    `t` is `a / (a + 3)`, and the rate is a power of two.
    """
    t, scaled = a / (a + 3), a * -rate
    exponent = scaled * a
    n, r = reduce_by_ln2(exponent, residual(exponent, scaled, a))  # exp magnifies its rounding
    # Both factors are near 1, and are kept without it, so that their roundings are small.
    correction, growth = t * polynomial(t - 0.5, fitted), reduced_exp_less_one(r)
    return n, a.v.fma(correction, growth, growth) + correction
