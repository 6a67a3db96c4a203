"""NumPy's `minimum` and `maximum`, which give NaN where either operand is NaN."""

from jitgen.asm.operands import Masked
from jitgen.simd.vectors import Vec


def minimum(a: Vec, b: Vec) -> Vec:
    return _extreme("MIN", a, b)


def maximum(a: Vec, b: Vec) -> Vec:
    return _extreme("MAX", a, b)


def _extreme(instruction: str, a: Vec, b: Vec) -> Vec:
    v = a.v
    if not v.dtype.is_float:
        return v.arithmetic(instruction, a, b)
    if not v.isa.avx512:  # a lane of ones is a NaN
        return v.arithmetic(instruction, a, b) | Vec(v, v.compare(a, "unordered", b).operand)
    # The instruction gives its second operand for NaN, and the mask keeps the first.
    is_number, result = v.compare(a, "==", a), a.copy()
    target = Masked(result.register, is_number.operand)
    v.asm.emit(f"V{instruction}{v.suffix}", target, result, b)
    return result
