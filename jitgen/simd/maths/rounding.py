"""Roundings, signs and remainders. All are exact."""

from jitgen.asm.operands import Label
from jitgen.simd.maths.floats import format_of, jump_if, residual, sign_bit
from jitgen.simd.vectors import Vec

_DOWN, _UP, _TOWARD_ZERO = 9, 10, 11  # ROUNDPS's immediates


def floor(x: Vec) -> Vec:
    return _rounded(x, _DOWN)


def ceil(x: Vec) -> Vec:
    return _rounded(x, _UP)


def trunc(x: Vec) -> Vec:
    return _rounded(x, _TOWARD_ZERO)


def rint(x: Vec) -> Vec:
    return x.v.round(x)


def copysign(x: Vec, y: Vec) -> Vec:
    return abs(x) | sign_bit(y)


def fmod(x: Vec, y: Vec) -> Vec:
    """The remainder of `x / y`, with the sign of x.

    This is long division. One step is enough unless a quotient has many bits.
    """
    v, form = x.v, format_of(x)
    dividend, divisor = abs(x), abs(y)
    exponent_field = v.constant(float("inf"))
    normal = v.where(divisor < form.smallest_normal, divisor * 2.0**form.fraction_bits, divisor)
    # Without FMA, a digit may have only half the bits, so that its products are exact.
    digit_bits = form.fraction_bits - 2 if v.isa.avx2 else form.fraction_bits // 2 - 1
    significand = (normal & v.bits(2**form.fraction_bits - 1)) | 2.0**-digit_bits
    rest, step = dividend.copy(), Label("long_division")
    with v.asm.kept_together("long division"):
        v.asm.place(step)
        shifted = v.maximum((rest & exponent_field) * significand, divisor)  # by a power of two
        left = residual(rest, trunc(rest / shifted), shifted)
        rest.set(v.where(left < 0, left + shifted, left))  # the division may have rounded up
        jump_if(rest >= divisor, step, any_lane=True)
    return v.where(dividend < divisor, x, copysign(rest, x))  # an infinite divisor gave NaN


def _rounded(x: Vec, mode: int) -> Vec:
    v = x.v
    return v.unary(("RNDSCALE" if v.isa.avx512 else "ROUND") + v.suffix, x, mode)
