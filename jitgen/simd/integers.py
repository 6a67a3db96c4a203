"""Integer arithmetic on lanes of every size, built from other instructions where x86 has none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitgen.dtypes import S32, U16
from jitgen.simd.lanes import Mask, Vec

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
    return Mask(v, _spread_top_bit_of_quadwords(top_bit).register)


def _spread_top_bit_of_quadwords(a: Vec) -> Vec:
    halves = a.v.of(S32)
    return halves.unary("MOVSHDUP", halves.op("PSRAD", a, None, 31)).view(a.v.dtype)


def _multiply_bytes(v: Vectors, a: Vec, b: Vec) -> Vec:
    """The even bytes and the odd ones, each as 16-bit products."""
    words = v.of(U16)
    x, y = Vec(words, a.operand), Vec(words, b.operand)
    return Vec(v, (((x * y) & 0x00FF) | ((x >> 8) * (y & 0xFF00))).operand)


def _multiply_quadwords(v: Vectors, a: Vec, b: Vec) -> Vec:
    crossed = v.op("PMULUDQ", a >> 32, b) + v.op("PMULUDQ", b >> 32, a)
    return v.op("PMULUDQ", a, b) + (crossed << 32)
