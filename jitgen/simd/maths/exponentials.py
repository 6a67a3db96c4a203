"""Exponentials, logarithms and the activations built on them."""

import math

from jitgen.dtypes import F32, F64
from jitgen.simd.maths import coefficients
from jitgen.simd.maths.floats import (
    bits_of,
    decompose,
    format_of,
    polynomial,
    power_of_two,
    scale,
    sign_bit,
)
from jitgen.simd.vectors import Vec

EXP_LIMIT = {F32: 120.0, F64: 800.0}  # well before these, exp has reached zero or infinity
NEGLIGIBLE_EXPONENT = 60  # 2^-60 is lost in a sum with 1


def exp(x: Vec) -> Vec:
    limit = EXP_LIMIT[x.v.dtype]
    return exp_of_sum(x.v.clamp(x, -limit, limit))


def exp2(x: Vec) -> Vec:
    v, limit = x.v, EXP_LIMIT[x.v.dtype] * 1.5
    x = v.clamp(x, -limit, limit)
    n = v.round(x)
    r = x - n
    return scale(v.fma(polynomial(r, coefficients.EXP2), r, 1), n)


def expm1(x: Vec) -> Vec:
    v = x.v
    n, r = reduce_by_ln2(v.clamp(x, -NEGLIGIBLE_EXPONENT, EXP_LIMIT[v.dtype]))
    one = power_of_two(v.maximum(0 - n, -NEGLIGIBLE_EXPONENT))  # 1, in units of 2^n
    return scale(_reduced_expm1(r) + (1 - one), n) | sign_bit(x)


def log(x: Vec) -> Vec:
    m, e = decompose(x)
    return _log_of_parts(m - 1, e)


def log2(x: Vec) -> Vec:
    m, e = decompose(x)
    f = m - 1
    return x.v.fma(x.v.fma(*_log_series(f), f, negate=True), 1 / math.log(2), e)


def log10(x: Vec) -> Vec:
    v, (high, low) = x.v, coefficients.LOG10_2[x.v.dtype]
    m, e = decompose(x)
    f = m - 1
    return v.fma(e, high, v.fma(v.fma(*_log_series(f), f, negate=True), 1 / math.log(10), e * low))


def log1p(x: Vec) -> Vec:
    return scaled_log1p(x) | sign_bit(x)


def sigmoid(x: Vec) -> Vec:
    v = x.v
    decay = exp_of_sum(v.maximum(-EXP_LIMIT[v.dtype], x | -0.0))
    return v.where(x < 0, decay, 1) / (decay + 1)


def swish(x: Vec, alpha: float = 1.0) -> Vec:
    """`x * sigmoid(alpha * x)`."""
    if not alpha:
        return x * 0.5
    v, gate = x.v, sigmoid(x if alpha == 1 else x * alpha)
    return v.where(v.compare(gate, "==", 0), 0, x * gate)  # an infinite x must not give NaN


# Steps that other functions share


def reduce_by_ln2(x: Vec, excess: Vec | None = None) -> tuple[Vec, Vec]:
    """A whole `n` and a small `r` such that `x - excess = n ln(2) + r`."""
    return _reduce_by_ln2(x, excess, format_of(x).rounder)[1:]


def reduced_exp_less_one(r: Vec) -> Vec:
    """`exp(r) - 1` to a small absolute error, for an r from `reduce_by_ln2`."""
    return r.v.fma(r * r, polynomial(r, coefficients.EXP), r)


def exp_of_sum(x: Vec, excess: Vec | None = None) -> Vec:
    """`exp(x - excess)`, for an x within `EXP_LIMIT` and a small excess."""
    form, isa = format_of(x), x.v.isa
    rounded, n, r = _reduce_by_ln2(x, excess, form.rounder + 2 * form.bias)
    near_one = reduced_exp_less_one(r) + 1
    if isa.avx512 or (isa.avx and not isa.avx2):
        return scale(near_one, n)
    # As `scale` does, but its two biased exponents add up to the low bits that are at hand.
    both = bits_of(rounded)
    half = both >> 1 << form.fraction_bits
    rest = (both << form.fraction_bits) - half
    return near_one * half.view(x.v.dtype) * rest.view(x.v.dtype)


def bounded_expm1(x: Vec) -> Vec:
    """`expm1` for an x whose exponential is a normal number. Zero may lose its sign."""
    n, r = reduce_by_ln2(x)
    power = power_of_two(n)
    return x.v.fma(_reduced_expm1(r), power, power - 1)


def scaled_log1p(x: Vec, doublings: Vec | None = None) -> Vec:
    """`log((1 + x) * 2^doublings)`. Zero may lose its sign."""
    v, total = x.v, x + 1
    m, e = decompose(total)
    lost = v.minimum(x - (total - 1), 1)  # by the sum's rounding; the bound replaces inf - inf
    f = v.fma(lost, power_of_two(v.maximum(0 - e, -NEGLIGIBLE_EXPONENT)), m - 1)
    return _log_of_parts(f, e if doublings is None else e + doublings)


def _reduce_by_ln2(x: Vec, excess: Vec | None, rounder: float) -> tuple[Vec, Vec, Vec]:
    """`n + rounder`, and then as `reduce_by_ln2`."""
    v, (high, low) = x.v, coefficients.LN2[x.v.dtype]
    rounded = v.fma(x if excess is None else x - excess, 1 / math.log(2), rounder)
    n = rounded - rounder
    r = v.fma(n, -high, x)
    return rounded, n, v.fma(n, -low, r) if excess is None else r - v.fma(n, low, excess)


def _reduced_expm1(r: Vec) -> Vec:
    return r.v.fma(r * r, polynomial(r, coefficients.EXPM1), r)


def _log_series(f: Vec) -> tuple[Vec, Vec]:
    """`s` and `t` such that `log(1 + f) = 2 atanh(s) = f - s t`. Only the small term is rounded."""
    s = f / (f + 2)
    square = s * s
    return s, f.v.fma(square, polynomial(square, coefficients.LOG), f, negate=True)


def _log_of_parts(f: Vec, e: Vec) -> Vec:
    """`log((1 + f) * 2^e)`."""
    v, (high, low) = f.v, coefficients.LN2[f.v.dtype]
    return v.fma(e, high, f - v.fma(*_log_series(f), e * -low))
