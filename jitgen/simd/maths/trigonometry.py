"""The trigonometric functions and their inverses."""

import math

from jitgen.simd.maths import coefficients
from jitgen.simd.maths.angles import reduce_angle
from jitgen.simd.maths.floats import odd_polynomial, sign_bit, sign_mask
from jitgen.simd.vectors import Mask, Vec


def sin(x: Vec) -> Vec:
    a = abs(x)
    r, parity = reduce_angle(a, step=1)
    return _reduced_sin(r) ^ (parity ^ (x ^ a))


def cos(x: Vec) -> Vec:
    r, parity = reduce_angle(abs(x), step=1, shifted=True)
    return _reduced_sin(r) ^ parity


def tan(x: Vec) -> Vec:
    v, a = x.v, abs(x)
    r, parity = reduce_angle(a, step=0.5)
    t = odd_polynomial(r, r * r, coefficients.TAN)
    return v.where(sign_mask(parity), -1 / t, t) ^ (x ^ a)


def arcsin(x: Vec) -> Vec:
    near_one, angle = _reduced_arcsin(x)
    return x.v.where(near_one, x.v.fma(angle, -2, math.pi / 2), angle) | sign_bit(x)


def arccos(x: Vec) -> Vec:
    v = x.v
    near_one, angle = _reduced_arcsin(x)
    signed = angle | sign_bit(x)
    return v.where(near_one, v.fma(signed, 2, v.where(x < 0, math.pi, 0)), math.pi / 2 - signed)


def arctan(x: Vec) -> Vec:
    v, a = x.v, abs(x)
    return _first_quadrant(v.minimum(a, 1 / a), a > 1) | sign_bit(x)


def arctan2(y: Vec, x: Vec) -> Vec:
    v, across, up = x.v, abs(x), abs(y)
    ratio = v.minimum(across, up) / v.maximum(up, across)  # each keeps one operand's NaN
    # 0 / 0 stands for 0 and inf / inf for 1.
    ratio = v.where(across == up, v.where(up == 0, 0, 1), ratio)
    angle = _first_quadrant(ratio, up > across)
    return v.where(sign_mask(x), math.pi - angle, angle) | sign_bit(y)


def _reduced_sin(r: Vec) -> Vec:
    return odd_polynomial(r, r * r, coefficients.SIN)


def _reduced_arcsin(x: Vec) -> tuple[Mask, Vec]:
    """Where `|x|` is above 1/2, and `arccos(|x|) / 2` there; elsewhere `arcsin(|x|)`."""
    v, a = x.v, abs(x)
    near_one = a > 0.5
    square = v.minimum(a * a, v.fma(a, -0.5, 0.5))
    root = v.where(near_one, v.sqrt(square), a)
    return near_one, odd_polynomial(root, square, coefficients.ARCSIN)


def _first_quadrant(ratio: Vec, steep: Mask) -> Vec:
    """The angle whose tangent is `ratio`, from 0 to 1, or its reciprocal where it is steep."""
    angle = odd_polynomial(ratio, ratio * ratio, coefficients.ARCTAN)
    return ratio.v.where(steep, math.pi / 2 - angle, angle)
