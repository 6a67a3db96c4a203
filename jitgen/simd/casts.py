"""`ndarray.astype` between lane types. Integers wrap and floats truncate, unlike in a store.

A cast keeps the number of lanes, so the width changes with the type: see `Vectors.holding`.
"""

from jitgen.asm.operands import Bank, Register
from jitgen.dtypes import F32, F64, S32, S64, U32
from jitgen.simd import conversion
from jitgen.simd.lanes import INTEGER_SUFFIX
from jitgen.simd.maths.rounding import trunc
from jitgen.simd.vectors import Mask, Vec, Vectors

_ZERO_BYTE = 0x80  # as an index for PSHUFB


def cast(value: Vec, to: Vectors) -> Vec:
    """A float that no integer of the type holds gives an unspecified one, as in NumPy."""
    source, target = value.v.dtype, to.dtype
    if source.is_float and not target.is_float:
        return _integer_from_float(value, to)
    if source.is_float == target.is_float and source.size == target.size:
        return Vec(to, value.operand)
    if not target.is_float and source.size > target.size:
        return Vec(to, _low_bytes(value, target.size))
    if target == F32 and source.size == 8:
        return _float_from_8_bytes(value, to)
    if target == F32 and source == U32:  # the product is exact, so only the sum rounds
        high, low = (to.unary("CVTDQ2PS", half) for half in (value >> 16, value & 0xFFFF))
        return to.fma(high, 2**16, low)
    return conversion.widen(to, value.register, source)


def cast_mask(mask: Mask, to: Vectors) -> Mask:
    """The same truth values, to choose among lanes of another size."""
    if to.isa.avx512 or mask.v.dtype.size == to.dtype.size:
        return Mask(to, mask.operand)
    return Mask(to, cast(Vec(mask.v.integers(), mask.operand), to.integers()).register)


def _low_bytes(value: Vec, size: int) -> Register:
    """The lowest `size` bytes of each lane, packed."""
    v, step = value.v, value.v.dtype.size
    if v.isa.avx512:
        packed = v.asm.register(Bank.VECTOR, max(16, v.lanes * size))
        v.asm.emit(f"VPMOV{INTEGER_SUFFIX[step]}{INTEGER_SUFFIX[size]}", packed, value.register)
        return packed
    halves = v.halves(value) if v.width == 32 else (value,)
    half = halves[0].v
    if size == 4:
        return half.op("SHUFPS", halves[0], halves[-1], 0x88).register
    kept = [byte for byte in range(16) if byte % step < size]
    order = Vec(half, v.asm.constant(bytes(kept).ljust(16, bytes([_ZERO_BYTE])), "low_bytes"))
    first, *rest = (half.op("PSHUFB", part, order) for part in halves)
    for second in rest:
        first = half.op({2: "PUNPCKLWD", 4: "PUNPCKLDQ", 8: "PUNPCKLQDQ"}[len(kept)], first, second)
    return first.register


def _float_from_8_bytes(value: Vec, to: Vectors) -> Vec:
    v = value.v
    if v.dtype != F64:
        if v.isa.avx512:
            return to.unary("CVTQQ2PS" if v.dtype == S64 else "CVTUQQ2PS", value.register)
        # Rounded to odd, a large integer fits a float64, and is then rounded as if only once.
        odd = (value | ((value & 0x7FF) + 0x7FF)) & ~0x7FF
        exact = v.where((abs(value) >> 53) == 0, value, odd)
        value = conversion.widen(v.of(F64), exact.register, v.dtype)
    return to.unary("CVTPD2PS", value.register)


def _integer_from_float(value: Vec, to: Vectors) -> Vec:
    target = to.dtype
    if target.size == 8 and value.v.dtype == F32:
        value = cast(value, to.of(F64))
    v = value.v
    if target.kind == "u" and target.size >= 4:  # the instructions are signed
        value, modulus = trunc(value), 256.0**target.size
        value = value - v.where(value >= modulus / 2, modulus, 0)
    if target.size < 8:
        words = v.holding(S32)
        return cast(words.unary(f"CVTT{v.suffix}2DQ", value.register), to)
    if v.isa.avx512:
        return to.unary("CVTTPD2QQ", value)
    whole = v.where(abs(value) < 2**63, trunc(value), -(2**63))  # as that instruction gives
    return Vec(to, conversion.rounded_to_integer(whole).operand)
