"""What the maths functions are built from: the float formats, exact steps and rare branches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from jitgen.asm.operands import Label, Masked
from jitgen.dtypes import F32, F64
from jitgen.simd.maths.coefficients import Coefficients
from jitgen.simd.vectors import Lanewise, Mask, Vec

_LONGEST_HORNER_CHAIN = 6
_NAN_IF_NEGATIVE = 0b1000  # VGETMANT's immediate, for a significand from 1 to 2


class FloatFormat(NamedTuple):
    fraction_bits: int
    bias: int

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.fraction_bits) * 2.0**self.bias

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to a whole one, and leaves that in the lowest bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {F32: FloatFormat(23, 127), F64: FloatFormat(52, 1023)}


def format_of(x: Vec) -> FloatFormat:
    return _FORMATS[x.v.dtype]


def bits_of(x: Vec) -> Vec:
    return x.view(x.v.integers().dtype)


def sign_bit(x: Vec) -> Vec:
    return x & -0.0


def sign_mask(x: Vec) -> Mask:
    """The lanes whose sign bit is set, zeros too."""
    return (sign_bit(x) | 1.0) < 0


def polynomial(x: Vec, fitted: Coefficients) -> Vec:
    """The polynomial that was fitted for the lane type."""
    v, coefficients = x.v, fitted[x.v.dtype]
    if len(coefficients) <= _LONGEST_HORNER_CHAIN:
        return v.polynomial(x, coefficients)
    # Two chains halve the latency. The constant term comes last, so that it is rounded once.
    square = x * x
    odd, even = (v.polynomial(square, coefficients[first::2]) for first in (1, 2))
    return v.fma(v.fma(even, x, odd), x, coefficients[0])


def odd_polynomial(x: Vec, square: Vec, fitted: Coefficients) -> Vec:
    """`x + x^3 P(x^2)`."""
    return x.v.fma(polynomial(square, fitted), square * x, x)


# Branches


def jump_if(mask: Mask, label: Label, *, any_lane: bool) -> None:
    """Jump if any lane is set, or else if none is."""
    asm = mask.v.asm
    asm.emit("KORTESTW" if asm.isa.avx512 else "VTESTPS" if asm.isa.avx else "PTEST", mask, mask)
    asm.emit("JNZ" if any_lane else "JZ", label)


@contextmanager
def when_any(mask: Mask, name: str) -> Iterator[None]:
    """Skip the body unless a lane is set. It must leave the results of other lanes as they are."""
    asm, skip = mask.v.asm, Label(f"no_{name}", ends_rare_code=True)
    with asm.kept_together(name.replace("_", " ")):
        jump_if(mask, skip, any_lane=False)
        yield
        asm.place(skip)


def replace(x: Vec, mask: Mask, value: Lanewise) -> None:
    """Change some lanes of a register."""
    x.set(x.v.where(mask, value, x))


# Exponents


def power_of_two(n: Vec) -> Vec:
    """`2^n`, for a whole n that gives a normal number."""
    form = format_of(n)
    return _low_bits_as_exponent(n + (form.rounder + form.bias))


def scale(x: Vec, n: Vec) -> Vec:
    """`x * 2^n`, for an x near 1 and a whole n of up to twice the exponent range."""
    v, form = x.v, format_of(x)
    if v.isa.avx512:
        return v.op("SCALEF" + v.suffix, x, n)
    offset = form.rounder + form.bias
    half = v.fma(n, 0.5, offset)  # two factors reach the subnormals and infinity
    rest = n - half + 2 * offset
    return x * _low_bits_as_exponent(half) * _low_bits_as_exponent(rest)


def decompose(x: Vec) -> tuple[Vec, Vec]:
    """`m` and `e` such that `x = m * 2^e`, with m between the square roots of 1/2 and 2.

    Zero and infinity have an infinite e and a finite m. For a negative x or NaN, m is NaN.
    """
    v, form = x.v, format_of(x)
    if v.isa.avx512:
        m, e = v.unary("GETMANT" + v.suffix, x, _NAN_IF_NEGATIVE), v.unary("GETEXP" + v.suffix, x)
        high = (m >= math.sqrt(2)).operand
        v.asm.emit("VMUL" + v.suffix, Masked(m.register, high), m, v.constant(0.5))
        v.asm.emit("VADD" + v.suffix, Masked(e.register, high), e, v.constant(1))
        return m, e
    m, e = _decompose_normal(x)
    with when_any(v.clamp(x, form.smallest_normal, form.largest) != x, "special_values"):
        subnormal = x < form.smallest_normal
        scaled_m, scaled_e = _decompose_normal(x * 2.0**form.fraction_bits)
        replace(m, subnormal, scaled_m)
        replace(e, subnormal, scaled_e - form.fraction_bits)
        replace(m, ~(x >= 0), math.nan)
        replace(e, x == 0, -math.inf)
        replace(e, x == math.inf, math.inf)
    return m, e


def _decompose_normal(x: Vec) -> tuple[Vec, Vec]:
    v, (fraction_bits, bias) = x.v, format_of(x)
    lowest = int.from_bytes(v.dtype.encode(math.sqrt(0.5)), "little")
    bits = bits_of(x) + ((bias << fraction_bits) - lowest)
    m = (bits & (2**fraction_bits - 1)) + lowest
    biased = (bits >> fraction_bits).view(v.dtype) | 2.0**fraction_bits
    return m.view(v.dtype), biased - (2.0**fraction_bits + bias)


def _low_bits_as_exponent(x: Vec) -> Vec:
    return (bits_of(x) << format_of(x).fraction_bits).view(x.v.dtype)


# Twice the precision


def split(x: Vec) -> tuple[Vec, Vec]:
    """The high half of the significand, and the rest."""
    dropped = format_of(x).fraction_bits // 2 + 1
    high = x & x.v.bits(256**x.v.dtype.size - 2**dropped)
    return high, x - high


def residual(c: Vec, a: Vec, b: Lanewise) -> Vec:
    """`c - a * b` for a product that nearly cancels c, without rounding the product."""
    v = a.v
    if v.isa.avx2:
        return v.fma(a, b, c, negate=True)
    (a_high, a_low), (b_high, b_low) = split(a), split(v.value(b))
    return c - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low


def two_sum(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def ordered_two_sum(larger: Vec, smaller: Vec) -> tuple[Vec, Vec]:
    """`two_sum` in half the steps. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller
