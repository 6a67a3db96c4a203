"""Integer arithmetic on lanes of every size, built from other instructions where x86 has none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitgen.dtypes import F32, F64, S32, U16
from jitgen.simd.lanes import INTEGER_SUFFIX, Mask, Vec

if TYPE_CHECKING:
    from jitgen.simd.vectors import Vectors


def arithmetic(v: Vectors, name: str, a: Vec, b: Vec, into: Vec | None) -> Vec:
    """ADD, SUB or MUL, which wrap; or MIN or MAX."""
    size = v.dtype.size
    lacks_64_bits = size == 8 and not v.isa.avx512
    if name == "MUL" and (size == 1 or lacks_64_bits):
        result = _multiply_bytes(v, a, b) if size == 1 else _multiply_quadwords(v, a, b)
    elif name in ("MIN", "MAX") and lacks_64_bits:
        result = v.where(v.compare(a, "<", b), *((a, b) if name == "MIN" else (b, a)))
    else:
        sign = "U" if v.dtype.kind == "u" else "S"
        variant = {"MUL": "L", "MIN": sign, "MAX": sign}.get(name, "")
        return v.op(f"P{name}{variant}{v.suffix}", a, b, into=into)
    if into is None:
        return result
    into.set(result)
    return into


def less_without_sse42(v: Vectors, a: Vec, b: Vec) -> Mask:
    """`a < b` in 64-bit lanes. Where the top bits agree, the difference cannot overflow."""
    differs = v.op("XORPS", a, b)
    top_bit = differs & (b if v.dtype.kind == "u" else a)
    top_bit |= v.op("ANDNPS", differs, v.arithmetic("SUB", a, b))
    halves = v.of(S32)
    return Mask(v, halves.unary("MOVSHDUP", halves.op("PSRAD", top_bit, None, 31)).register)


def shift(a: Vec, direction: str, count: int) -> Vec:
    """A logical shift to the left ("L") or right ("R"). A whole lane or more gives zero."""
    v = a.v
    if count >= 8 * v.dtype.size:
        return v.zeros()
    if v.dtype.size > 1:
        return v.op(f"PS{direction}L{INTEGER_SUFFIX[v.dtype.size]}", a, None, count)
    own_bits = 0xFF & 0xFF << count if direction == "L" else 0xFF >> count
    return v.op(f"PS{direction}LW", a, None, count) & v.bits(own_bits)


def shift_each(a: Vec, direction: str, counts: Vec) -> Vec:
    """`shift`, with each lane's own count, which is read as unsigned."""
    v, size = a.v, a.v.dtype.size
    if size >= (2 if v.isa.avx512 else 4) and v.isa.avx2:
        return v.op(f"PS{direction}LV{INTEGER_SUFFIX[size]}", a, counts)
    counts = Vec(v.integers(), counts.operand)
    for power in range((8 * size - 1).bit_length()):
        a = v.where((counts & 2**power) == 0, a, shift(a, direction, 2**power))
    return v.where((counts & -8 * size) == 0, a, 0)


def divide_unsigned(a: Vec, b: Vec) -> Vec:
    """The quotient, rounded down. A divisor of zero gives zero."""
    v = a.v
    divide = _divide_quadwords if v.dtype.size == 8 else _divide_as_floats
    by_zero = b == 0
    return v.where(by_zero, 0, divide(a, v.where(by_zero, 1, b)))


def _divide_as_floats(a: Vec, b: Vec) -> Vec:
    """A float of more bits divides exactly enough. Each of its lanes covers several integers."""
    floats, bits = a.v.of(F64 if a.v.dtype.size == 4 else F32), 8 * a.v.dtype.size
    unit = 2.0 ** (52 if floats.dtype == F64 else 23)  # above it, the last place counts ones
    field, result = floats.bits(2**bits - 1), floats.zeros()
    for position in range(0, 8 * floats.dtype.size, bits):
        x, y = (((Vec(floats, n.operand) >> position) & field | unit) - unit for n in (a, b))
        quotient = x / y
        nearest = quotient + unit
        below = nearest - floats.where(nearest - unit > quotient, 1, 0)
        result |= (below & field) << position
    return Vec(a.v, result.operand)


def _divide_quadwords(a: Vec, b: Vec) -> Vec:
    """Lane by lane, as no float is wide enough."""
    v, asm = a.v.first(a.v.lanes), a.v.asm
    dividends, divisors = asm.local(v.width), asm.local(v.width)
    v.store(dividends, a)
    v.store(divisors, b)
    with asm.kept_together("divide each lane"):
        for offset in range(0, v.width, 8):  # DIV is unsigned
            quotient = asm.integer(dividends + offset) // asm.integer(divisors + offset)
            asm.MOV(dividends + offset, quotient)
    return v.load(dividends)


def _multiply_bytes(v: Vectors, a: Vec, b: Vec) -> Vec:
    """The even bytes and the odd ones, each as 16-bit products."""
    words = v.of(U16)
    x, y = Vec(words, a.operand), Vec(words, b.operand)
    return Vec(v, (((x * y) & 0x00FF) | ((x >> 8) * (y & 0xFF00))).operand)


def _multiply_quadwords(v: Vectors, a: Vec, b: Vec) -> Vec:
    a_high, b_high = (v.op("PSRLQ", x, None, 32) for x in (a, b))
    crossed = v.op("PMULUDQ", a_high, b) + v.op("PMULUDQ", b_high, a)
    return v.op("PMULUDQ", a, b) + (crossed << 32)
