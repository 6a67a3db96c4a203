"""The arithmetic of a reduction: how elements become partial results, and how those combine."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Protocol

from jitgen.asm.operands import Masked
from jitgen.dtypes import S32, S64, U64
from jitgen.kernels.loops.reduce import extended
from jitgen.kernels.loops.reduce.config import Formula
from jitgen.simd.vectors import Mask, Vec, Vectors

State = tuple[Vec, ...]  # a vector of partial results, in `Formula.words` registers


class Arithmetic(Protocol):
    def identity(self, v: Vectors) -> State: ...

    def lift(self, x: Vec) -> State: ...

    def combine(self, a: State, b: State) -> State: ...

    def lower(self, total: State) -> Vec:
        """The result that a total stands for."""


def arithmetic_of(formula: Formula) -> Arithmetic:
    if not formula.extended:
        return Plain(formula)
    if formula.power not in (None, 1):
        return extended.Norm(formula.power or 0, formula.precise)
    return extended.Product() if formula.operation == "prod" else extended.Sum(bool(formula.power))


def combine_all(arithmetic: Arithmetic, states: Sequence[State]) -> State:
    """Combine as a balanced tree."""
    if len(states) == 1:
        return states[0]
    half = len(states) // 2
    parts = combine_all(arithmetic, states[:half]), combine_all(arithmetic, states[half:])
    return arithmetic.combine(*parts)


def absorb(formula: Formula, total: State, terms: Sequence[State]) -> State:
    """Combine some terms as a tree, and then with a running total."""
    if formula.rounds or not formula.lanes.is_float or len(terms) < 2:
        arithmetic = arithmetic_of(formula)
        return arithmetic.combine(total, combine_all(arithmetic, terms))
    # One comparison finds a NaN in two terms, and one in the total survives as second operand.
    values = [term[0] for term in terms]
    v, name = values[0].v, formula.operation.upper()
    pairs = zip(values[::2], values[1::2], strict=True)
    nan = reduce(Mask.__or__, (v.compare(a, "unordered", b) for a, b in pairs))
    result = v.arithmetic(name, reduce(partial(v.arithmetic, name), values), total[0])
    return (v.where(nan, math.nan, result) if v.isa.avx512 else result | Vec(v, nan.operand),)


class Plain:
    """A partial result is one lane. The power, if any, is a small multiple of a half."""

    def __init__(self, formula: Formula) -> None:
        self.operation, self.power = formula.operation, formula.power or 0
        self._norm = extended.Norm(self.power, formula.precise)

    def identity(self, v: Vectors) -> State:
        lowest, highest = (-math.inf, math.inf) if v.dtype.is_float else v.dtype.limits
        identities = {"sum": 0, "prod": 1, "max": 0 if self.power else lowest, "min": highest}
        return (v.constant(identities[self.operation]),)

    def lift(self, x: Vec) -> State:
        whole, half = divmod(self.power or 1, 1)
        x = abs(x) if self.power % 2 else x
        if not half:
            return (_raised(x, int(whole)),)
        return (x.v.sqrt(x) * _raised(x, int(whole)) if whole else x.v.sqrt(x),)

    def combine(self, a: State, b: State) -> State:
        if self.operation == "sum":
            return (a[0] + b[0],)
        if self.operation == "prod":
            return (_product(a[0], b[0]),)
        return (extreme(self.operation, a[0], b[0]),)

    def lower(self, total: State) -> Vec:
        (x,) = total
        if self.power in (0, 1):
            return x
        if self.power in (0.5, 2):
            return x.v.sqrt(x) if self.power == 2 else x * x
        return self._norm.lower(extended.split(x))


def extreme(name: str, a: Vec, b: Vec) -> Vec:
    """The "max" or "min" of any lanes. It is NaN where either is."""
    v, instruction = a.v, name.upper()
    if v.dtype.is_float and v.isa.avx512:
        # The instruction gives its second operand for NaN, and the mask keeps the first.
        ordered, result = v.compare(a, "==", a), a.copy()
        target = Masked(result.register, ordered.operand)
        v.asm.emit(f"V{instruction}{v.suffix}", target, result, b)
        return result
    if v.dtype.is_float:  # a lane of ones is a NaN
        return v.arithmetic(instruction, a, b) | Vec(v, v.compare(a, "unordered", b).operand)
    if v.dtype.size < 8 or v.isa.avx512:
        return v.arithmetic(instruction, a, b)
    return v.where(_is_less(a, b), *((b, a) if name == "max" else (a, b)))


def _is_less(a: Vec, b: Vec) -> Mask:
    v = a.v
    if v.isa.avx:
        return a < b
    # SSE4.1 cannot compare 64-bit lanes. Where the top bits agree, the difference cannot overflow.
    differs = a ^ b
    sign = (differs & (a if v.dtype == S64 else b)) | v.op("ANDNPS", differs, a - b)
    halves = v.of(S32)
    return Mask(v, halves.unary("PSHUFD", halves.op("PSRAD", sign, None, 31), 0xF5).register)


def _product(a: Vec, b: Vec) -> Vec:
    v = a.v
    if v.dtype not in (S64, U64) or v.isa.avx512:
        return a * b
    crossed = v.op("PMULUDQ", a >> 32, b) + v.op("PMULUDQ", b >> 32, a)
    return v.op("PMULUDQ", a, b) + (crossed << 32)


def _raised(x: Vec, power: int) -> Vec:
    if power == 1:
        return x
    half = _raised(x, power // 2)
    return half * half * x if power % 2 else half * half
