"""Conversions between the elements in memory and the lanes that kernels compute in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitgen.asm.operands import Bank, Memory, Register
from jitgen.dtypes import BF16, F16, F32, F64, S32, S64, U64, DType

if TYPE_CHECKING:
    from jitgen.simd.vectors import Vec, Vectors

_LETTER = {1: "B", 2: "W", 4: "D", 8: "Q"}
_EXPONENT = 0x7F800000
_SMALLEST_NORMAL_F16 = 2.0**-14
_ROUNDER = 1.5 * 2**52  # adding this to a float64 leaves it, rounded, in the lowest bits


def widen(v: Vectors, raw: Register | Memory, dtype: DType) -> Vec:
    """Lanes of `v` from packed `dtype` elements."""
    if not v.dtype.is_float and not dtype.is_float and dtype.size <= v.dtype.size:
        return _extend(v, raw, dtype)
    if v.dtype == F32:
        if dtype == F16 and v.isa.avx2:
            return v.unary("CVTPH2PS", raw)
        if dtype == F16:
            return _float_from_half(_extend(v.integers(), raw, dtype))
        if dtype == BF16:
            return (_extend(v.integers(), raw, dtype) << 16).view(F32)
        if dtype.size < 4 or dtype == S32:
            return v.unary("CVTDQ2PS", _extend(v.integers(), raw, dtype))
    if v.dtype == F64 and dtype in (F32, S32):
        return v.unary("CVTPS2PD" if dtype == F32 else "CVTDQ2PD", raw)
    if v.dtype == F64 and dtype.size < 4:
        half = v.of(F32 if dtype.is_float else S32).fitting(max(4, v.lanes))
        return widen(v, widen(half, raw, dtype).register, half.dtype)
    if v.dtype == F64 and not dtype.is_float:
        return _double_from_integer(_extend(v.of(S64 if dtype == S64 else U64), raw, dtype))
    raise TypeError(f"cannot load {dtype} elements into {v.dtype} lanes")


def narrow(value: Vec, dtype: DType) -> Register:
    """A register that starts with the lanes as packed `dtype` elements."""
    v = value.v
    if dtype == v.dtype:
        return value.register
    if v.dtype == F32:
        if dtype == F16 and v.isa.avx2:
            v.asm.VCVTPS2PH(packed := _half_register(v), value.register, 0)
            return packed
        if dtype == F16:
            return _pack(_half_from_float(value), dtype)
        if dtype == BF16 and v.isa.bf16 and v.asm.flush_subnormals:  # as this instruction does
            v.asm.VCVTNEPS2BF16(packed := _half_register(v), value)
            return packed
        if dtype == BF16:
            return _pack(_bfloat_in_high_half(value) >> 16, dtype)
        if dtype.size < 4 or dtype == S32:
            return _pack(_saturate(value, dtype), dtype)
    if v.dtype == S32 and not dtype.is_float and dtype.size < 4:
        return _pack(v.clamp(value, *dtype.limits), dtype)
    if v.dtype == F64 and dtype == F32:
        v.asm.simd("CVTPD2PS", packed := _half_register(v), value)
        return packed
    if v.dtype == F64 and dtype in (F16, BF16):
        half = v.of(F32).fitting(max(4, v.lanes))
        return narrow(half.unary("MOVAPS", narrow(_rounded_to_odd(value), F32)), dtype)
    raise TypeError(f"cannot store {v.dtype} lanes as {dtype} elements")


def round_to(value: Vec, dtype: DType) -> Vec:
    """The nearest `dtype` values, still as float32 lanes."""
    if dtype == F32:
        return value
    if dtype == BF16:
        return _bfloat_in_high_half(value).view(F32) & value.v.bits(0xFFFF0000)
    return widen(value.v, narrow(value, dtype), dtype)


def integer_from_double(value: Vec, dtype: DType) -> Vec:
    """The nearest `dtype` integers, in 64-bit lanes: ties to even, saturating, NaN as 0."""
    v = value.v
    lowest, highest = dtype.limits
    value = v.clamp(v.where(v.is_nan(value), 0, value), lowest, highest)
    result = rounded_to_integer(value)
    if dtype.size == 8:  # as a float, the highest integer is one too large
        return result.v.where(value >= highest, highest, result)
    return result


def rounded_to_integer(value: Vec) -> Vec:
    """Float64 lanes of at most 2^64 as the nearest integers, which wrap."""
    v = value.v
    high = v.round(value * 2.0**-32)
    low = (value - high * 2.0**32 + _ROUNDER).view(S64) - v.constant(_ROUNDER).view(S64)
    return ((high + _ROUNDER).view(S64) << 32) + low


def _double_from_integer(value: Vec) -> Vec:
    v, signed = value.v.of(F64), value.v.dtype == S64
    if v.isa.avx512:
        return v.unary("CVTQQ2PD" if signed else "CVTUQQ2PD", value)
    # Each half becomes the significand of a float, whose leading one is then taken away.
    if signed:
        value = value ^ -(2**63)
    high = ((value >> 32).view(F64) | 2.0**84) - (2.0**84 + 2.0**52 + signed * 2.0**63)
    return high + ((value & 0xFFFFFFFF).view(F64) | 2.0**52)


def _rounded_to_odd(value: Vec) -> Vec:
    """Float64 lanes cut to 16 bits of fraction, such that rounding them again is not twice."""
    bits, dropped = value.view(S64), 2**36 - 1
    return ((bits | ((bits & dropped) + dropped)) & ~dropped).view(F64)


def _half_register(v: Vectors) -> Register:
    return v.asm.register(Bank.VECTOR, max(16, v.width // 2))


def _extend(v: Vectors, raw: Register | Memory, dtype: DType) -> Vec:
    if dtype.size == v.dtype.size:
        return v.unary("MOVAPS" if isinstance(raw, Register) else "MOVUPS", raw)
    name = f"PMOV{'S' if dtype.kind == 'i' else 'Z'}X{_LETTER[dtype.size]}{_LETTER[v.dtype.size]}"
    if v.width == 16 or v.isa.avx2:
        return v.unary(name, raw)
    half = v.fitting(v.lanes // 2)
    offset = half.lanes * dtype.size
    if isinstance(raw, Memory):
        return v.join(half.unary(name, raw), half.unary(name, raw + offset))
    return v.join(half.unary(name, raw), half.unary(name, half.unary("PSRLDQ", raw, offset)))


def _pack(value: Vec, dtype: DType) -> Register:
    """Pack 32-bit lanes that are already in the range of `dtype`."""
    v = value.v
    if dtype.size == 4:
        return value.register
    if v.isa.avx512:
        packed = v.asm.register(Bank.VECTOR, max(16, v.lanes * dtype.size))
        v.asm.emit("VPMOVD" + _LETTER[dtype.size], packed, value)
        return packed
    low, high = v.halves(value) if v.width == 32 else (value, value)
    pack = "PACKSS" if dtype.kind == "i" else "PACKUS"
    words = low.v.op(pack + "DW", low, high)
    return (words if dtype.size == 2 else low.v.op(pack + "WB", words, words)).register


def _saturate(value: Vec, dtype: DType) -> Vec:
    v, integers = value.v, value.v.integers()
    if dtype.kind == "u":  # MAXPS gives its second operand for NaN
        return integers.unary("CVTPS2DQ", v.minimum(v.maximum(value, 0), dtype.limits[1]))
    value = v.where(v.is_nan(value), 0, value)
    if dtype == S32:  # overflow converts to the lowest integer, which is right only below zero
        return integers.where(value >= 2**31, 2**31 - 1, integers.unary("CVTPS2DQ", value))
    return integers.unary("CVTPS2DQ", v.minimum(v.maximum(value, dtype.limits[0]), dtype.limits[1]))


def _bfloat_in_high_half(value: Vec) -> Vec:
    bits = value.view(S32)
    rounded = bits + (((bits >> 16) & 1) + 0x7FFF)
    return bits.v.where(value.v.is_nan(value), bits | 0x400000, rounded)


def _float_from_half(bits: Vec) -> Vec:
    integers, v = bits.v, bits.v.of(F32)
    magnitude = bits & 0x7FFF
    result = ((magnitude << 13) + (112 << 23)).view(F32)  # move the exponent's bias from 15 to 127
    result = v.where(result >= 65536, result | v.bits(_EXPONENT), result)
    # Subnormals go through an integer, so that flushing them to zero cannot touch them.
    subnormal = v.unary("CVTDQ2PS", magnitude) * 2.0**-24
    result = v.where(result < _SMALLEST_NORMAL_F16, subnormal, result)
    return result | ((bits << 16) & integers.bits(0x80000000))


def _half_from_float(value: Vec) -> Vec:
    v = value.v
    magnitude = v.minimum(abs(value), 65536)
    # Adding a power of two that is 2**13 times larger rounds the sum to float16's last place.
    anchor = v.maximum(magnitude & v.bits(_EXPONENT), _SMALLEST_NORMAL_F16) * 2**13
    significand = (magnitude + anchor).view(S32) - anchor.view(S32)
    bits = significand + ((anchor.view(S32) - (126 << 23)) >> 13)
    return bits.v.where(v.is_nan(value), 0x7E00, bits) | ((value.view(S32) >> 16) & 0x8000)
