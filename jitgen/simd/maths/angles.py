"""Takes a multiple of pi from an angle of any size, and keeps the precision of what is left."""

import math

from jitgen.asm.operands import Label
from jitgen.dtypes import F32, F64
from jitgen.simd.maths import coefficients
from jitgen.simd.maths.floats import (
    bits_of,
    format_of,
    jump_if,
    ordered_two_sum,
    replace,
    split,
    two_sum,
    when_any,
)
from jitgen.simd.vectors import Vec

# Up to these angles, a few parts of pi are enough. Without FMA, their products must be exact.
_LIMIT_WITH_FMA = {F32: 2.0**16, F64: 2.0**38}
_LIMIT_WITHOUT_FMA = {F32: 2.0**12, F64: 2.0**21}


def reduce_angle(a: Vec, *, step: float, shifted: bool = False) -> tuple[Vec, Vec]:
    """The smallest `r` such that `a = n * step * pi + r`, and the parity of n as a sign bit.

    `a` is not negative, and `step` is 1 or 1/2. With `shifted`, `n - 1/2` takes the place of n.
    """
    v = a.v
    n, rounded = _nearest_multiple(a, 1 / (step * math.pi), shifted)
    r = a
    for part in (coefficients.PI if v.isa.avx2 else coefficients.SHORT_PI)[v.dtype]:
        r = v.fma(n, -step * part, r)
    huge = a > (_LIMIT_WITH_FMA if v.isa.avx2 else _LIMIT_WITHOUT_FMA)[v.dtype]
    with when_any(huge, "huge_angles"):
        huge &= a < math.inf  # whose r is NaN already
        quarters, high, low = _turns(v.where(huge, a, 0))
        n, huge_rounded = _nearest_multiple(quarters + high, 2 / step, shifted)
        turns = v.fma(n, -step / 2, quarters) + high
        two_pi, two_pi_low = (2 * part for part in coefficients.PI[v.dtype][:2])
        replace(r, huge, v.fma(turns, two_pi, v.fma(turns, two_pi_low, low * two_pi)))
        replace(rounded, huge, huge_rounded)
    return r, (bits_of(rounded) << (8 * v.dtype.size - 1)).view(v.dtype)


def _nearest_multiple(x: Vec, factor: float, shifted: bool) -> tuple[Vec, Vec]:
    """The whole or half number nearest to `x * factor`, and a float whose low bits hold it."""
    v, rounder = x.v, format_of(x).rounder
    rounded = v.fma(x, factor, 0.5) + rounder if shifted else v.fma(x, factor, rounder)
    n = rounded - rounder
    return n - 0.5 if shifted else n, rounded


def _turns(a: Vec) -> tuple[Vec, Vec, Vec]:
    """`a / (2 pi)`, less some whole turns: a multiple of 1/4, and the rest in two parts.

    This is Payne and Hanek's reduction. Half of a's bits times a digit of `1 / (2 pi)` is exact, so
    each product's whole turns can be dropped. All lanes take every digit, and need no look-up.
    """
    v, asm, form = a.v, a.v.asm, format_of(a)
    precision, quarter_rounder = form.fraction_bits + 1, form.rounder / 4
    digits = b"".join(map(v.dtype.encode, coefficients.TURNS_PER_RADIAN[v.dtype]))
    address = asm.address_of(asm.constant(digits, "turns_per_radian"))
    quarters, high, low = v.zeros(), v.zeros(), v.zeros()
    shifted, next_digit = a.copy(), Label("next_digit")
    asm.place(next_digit)
    shifted *= 2.0 ** -(precision // 2)
    digit = v.broadcast(address.at())
    for half in split(shifted):
        product = half * digit
        total, lost = two_sum(high, product - v.round(product))
        high.set(total)
        low += lost
    whole = high + quarter_rounder - quarter_rounder
    quarters += whole
    for part, value in zip((high, low), ordered_two_sum(high - whole, low)):
        part.set(value)
    # No float is nearer to a quarter turn than 2^-(precision + 12) turns.
    unfinished = shifted > 2.0 ** -(2 * precision + 14)
    shifted.set(v.where(unfinished, shifted, 0))
    address += v.dtype.size
    jump_if(unfinished, next_digit, any_lane=True)
    return quarters, high, low
