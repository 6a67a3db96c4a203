"""Vector values and masks, with Python operators. `Vectors` makes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from jitgen.asm.builder import Value
from jitgen.asm.operands import Bank, Memory, Register
from jitgen.dtypes import DType
from jitgen.simd import transfer

if TYPE_CHECKING:
    from jitgen.simd.vectors import Vectors

INTEGER_SUFFIX = {1: "B", 2: "W", 4: "D", 8: "Q"}


class Vec(Value):
    """A vector value, in a register or the constant table.

    `a + b` takes a new register; `a += b` and `a.set(b)` reuse a's, so they work across loop trips.
    `&`, `|` and `^` work on the bits of any type. `>>` is a logical shift.
    """

    __slots__ = ("v",)

    def __init__(self, v: Vectors, operand: Register | Memory) -> None:
        self.v, self.operand = v, operand

    @property
    def register(self) -> Register:
        """The value's register. A constant is loaded into a new one."""
        operand = self.operand
        return operand if isinstance(operand, Register) else self.copy().register

    def changeable(self) -> Vec:
        if isinstance(self.operand, Memory):
            raise ValueError("a constant cannot be changed; change its `.copy()`")
        return self

    def set(self, value: Lanewise) -> None:
        self.v.asm.simd("MOVAPS", self.changeable(), self.v.operand(value))

    def copy(self) -> Vec:
        result = self.v.new()
        result.set(self)
        return result

    def view(self, dtype: DType) -> Vec:
        """The same bits as another type. Emits nothing."""
        return Vec(self.v.of(dtype), self.operand)

    def add_product(self, a: Lanewise, b: Lanewise | Memory) -> None:
        """`self += a * b`, fused where the ISA can. `b` may be a whole vector in memory."""
        v = self.v
        if v.isa.avx2 and v.dtype.is_float:
            factor = b if isinstance(b, Memory) else v.operand(b)
            v.asm.emit(f"VFMADD231{v.suffix}", self.changeable(), v.operand(a).register, factor)
        else:
            self.__iadd__(v.arithmetic("MUL", v.load(b) if isinstance(b, Memory) else b, a))

    def __add__(self, other: Lanewise) -> Vec:
        return self.v.arithmetic("ADD", self, other)

    def __sub__(self, other: Lanewise) -> Vec:
        return self.v.arithmetic("SUB", self, other)

    def __mul__(self, other: Lanewise) -> Vec:
        return self.v.arithmetic("MUL", self, other)

    def __truediv__(self, other: Lanewise) -> Vec:
        return self.v.arithmetic("DIV", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Vec:
        return self.v.arithmetic("SUB", other, self)

    def __rtruediv__(self, other: float) -> Vec:
        return self.v.arithmetic("DIV", other, self)

    def __iadd__(self, other: Lanewise) -> Vec:
        return self.v.arithmetic("ADD", self, other, into=self)

    def __isub__(self, other: Lanewise) -> Vec:
        return self.v.arithmetic("SUB", self, other, into=self)

    def __imul__(self, other: Lanewise) -> Vec:
        return self.v.arithmetic("MUL", self, other, into=self)

    def __and__(self, other: Lanewise) -> Vec:
        return self.v.op("ANDPS", self, self.v.operand(other))

    def __or__(self, other: Lanewise) -> Vec:
        return self.v.op("ORPS", self, self.v.operand(other))

    def __xor__(self, other: Lanewise) -> Vec:
        return self.v.op("XORPS", self, self.v.operand(other))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Vec:
        return self ^ self.v.bits(256**self.v.dtype.size - 1)

    def __neg__(self) -> Vec:
        return self ^ -0.0 if self.v.dtype.is_float else 0 - self

    def __abs__(self) -> Vec:
        v = self.v
        if v.dtype.is_float:
            return self & v.bits(2 ** (8 * v.dtype.size - 1) - 1)
        return self.copy() if v.dtype.kind == "u" else v.maximum(self, -self)

    def __lshift__(self, count: int | Vec) -> Vec:
        return self.v.shift(self, "L", count)

    def __rshift__(self, count: int | Vec) -> Vec:
        return self.v.shift(self, "R", count)

    def __lt__(self, other: Lanewise) -> Mask:
        return self.v.compare(self, "<", other)

    def __le__(self, other: Lanewise) -> Mask:
        return self.v.compare(self, "<=", other)

    def __gt__(self, other: Lanewise) -> Mask:
        return self.v.compare(other, "<", self)

    def __ge__(self, other: Lanewise) -> Mask:
        return self.v.compare(other, "<=", self)

    def __eq__(self, other: Lanewise) -> Mask:  # type: ignore[override]
        return self.v.compare(self, "==", other)

    def __ne__(self, other: Lanewise) -> Mask:  # type: ignore[override]
        return self.v.compare(self, "!=", other)

    __hash__ = object.__hash__


Lanewise = Vec | float  # a number stands for itself in every lane


class Mask(Value):
    """One truth value a lane: a mask register on AVX-512, all-ones lanes elsewhere."""

    __slots__ = ("v",)
    operand: Register

    def __init__(self, v: Vectors, register: Register) -> None:
        self.v, self.operand = v, register

    def __bool__(self) -> NoReturn:
        raise TypeError("this comparison differs from lane to lane; use `v.where(mask, a, b)`")

    def __and__(self, other: Mask) -> Mask:
        return self._combined("AND", other)

    def __or__(self, other: Mask) -> Mask:
        return self._combined("OR", other)

    def __xor__(self, other: Mask) -> Mask:
        return self._combined("XOR", other)

    def __invert__(self) -> Mask:
        v = self.v
        if v.isa.avx512:
            return self ^ Mask(v, transfer.Tail(v.asm, v.lanes, v.lanes).mask(0))
        return Mask(v, (~Vec(v, self.operand)).register)

    def _combined(self, name: str, other: Mask) -> Mask:
        v = self.v
        if not v.isa.avx512:
            return Mask(v, v.op(name + "PS", Vec(v, self.operand), Vec(v, other.operand)).register)
        v.asm.emit(f"K{name}Q", result := v.asm.register(Bank.MASK, 8), self, other)
        return Mask(v, result)
