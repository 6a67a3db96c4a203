"""Run-time integers and addresses: general-purpose registers with Python operators."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from jitgen.asm.builder import Builder, Value
from jitgen.asm.operands import RAX, RCX, RDX, TOUCH, Bank, Label, Memory, Register

_OPPOSITE = {"E": "NE", "NE": "E", "L": "GE", "GE": "L", "G": "LE", "LE": "G"}


class Int(Value):
    """A signed 64-bit value. `a + b` takes a new register; `a += b` and `a.set(b)` reuse a's."""

    __slots__ = ("builder",)
    operand: Register

    def __init__(
        self, stream: Builder, value: Source | None = None, *, pinned: Register | None = None
    ) -> None:
        self.builder = stream
        self.operand = stream.register(Bank.GPR, 8, pinned)
        if value is not None:
            self.set(value)

    @property
    def stream(self) -> Builder:
        """The name that `builder` had in version 0.1."""
        return self.builder

    def set(self, value: Source) -> None:
        self.builder.emit("MOV", self, value)

    def copy(self) -> Int:
        return Int(self.builder, self)

    def low(self, size: int) -> Register:
        """The register's low `size` bytes."""
        return self.operand.resized(size)

    def at(self, offset: Integer = 0, scale: int = 1) -> Memory:
        """The memory at this address plus `offset * scale`. Emits nothing."""
        if isinstance(offset, Int):
            return Memory(self.operand, 0, offset.operand, scale)
        return Memory(self.operand, offset * scale)

    def encodable(self, value: Source) -> Source:
        """The value as a second operand: immediates have only 32 bits."""
        too_wide = isinstance(value, int) and not -(2**31) <= value < 2**31
        return Int(self.builder, value) if too_wide else value

    def _update(self, mnemonic: str, value: Source) -> Int:
        self.builder.emit(mnemonic, self, self.encodable(value))
        return self

    def __iadd__(self, other: Source) -> Int:
        return self if _is(other, 0) else self._update("ADD", other)

    def __isub__(self, other: Source) -> Int:
        return self if _is(other, 0) else self._update("SUB", other)

    def __imul__(self, other: Source) -> Int:
        other = self.encodable(other)
        if not isinstance(other, int):
            self.builder.emit("IMUL", self, other)
        elif not _is_power_of_two(other):
            self.builder.emit("IMUL", self, self, other)
        elif other > 1:
            self.builder.emit("SHL", self, other.bit_length() - 1)
        return self

    def __add__(self, other: Source) -> Int:
        return self.copy().__iadd__(other)

    def __sub__(self, other: Source) -> Int:
        return self.copy().__isub__(other)

    def __mul__(self, other: Source) -> Int:
        return self.copy().__imul__(other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: int) -> Int:
        return Int(self.builder, other).__isub__(self)

    def __neg__(self) -> Int:
        result = self.copy()
        self.builder.emit("NEG", result)
        return result

    def __and__(self, other: Source) -> Int:
        return self.copy()._update("AND", other)

    def __or__(self, other: Source) -> Int:
        return self.copy()._update("OR", other)

    def __xor__(self, other: Source) -> Int:
        return self.copy()._update("XOR", other)

    def _shifted(self, mnemonic: str, count: Integer) -> Int:
        result = self.copy()
        amount = Int(self.builder, count, pinned=RCX).low(1) if isinstance(count, Int) else count
        self.builder.emit(mnemonic, result, amount)
        return result

    def __lshift__(self, count: Integer) -> Int:
        return self._shifted("SHL", count)

    def __rshift__(self, count: Integer) -> Int:
        return self._shifted("SAR", count)

    def __divmod__(self, divisor: Integer) -> tuple[Int, Int]:
        """Quotient and remainder. Neither operand may be negative."""
        if isinstance(divisor, int) and divisor < 1:
            raise ValueError(f"a divisor must be positive; got {divisor}")
        if isinstance(divisor, int) and _is_power_of_two(divisor):
            return self // divisor, self % divisor
        divisor = divisor if isinstance(divisor, Int) else Int(self.builder, divisor)
        quotient, remainder = Int(self.builder, self, pinned=RAX), Int(self.builder, 0, pinned=RDX)
        self.builder.emit("DIV", divisor)
        self.builder.emit(TOUCH, quotient, remainder)
        return quotient.copy(), remainder.copy()

    def __floordiv__(self, divisor: Integer) -> Int:
        if isinstance(divisor, int) and _is_power_of_two(divisor):
            return self >> (divisor.bit_length() - 1) if divisor > 1 else self.copy()
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: Integer) -> Int:
        if isinstance(divisor, int) and _is_power_of_two(divisor):
            return self & (divisor - 1)
        return divmod(self, divisor)[1]

    def __lt__(self, other: Source) -> Condition:
        return Condition("L", self, other)

    def __le__(self, other: Source) -> Condition:
        return Condition("LE", self, other)

    def __gt__(self, other: Source) -> Condition:
        return Condition("G", self, other)

    def __ge__(self, other: Source) -> Condition:
        return Condition("GE", self, other)

    def __eq__(self, other: Source) -> Condition:  # type: ignore[override]
        return Condition("E", self, other)

    def __ne__(self, other: Source) -> Condition:  # type: ignore[override]
        return Condition("NE", self, other)

    __hash__ = None  # type: ignore[assignment]

    def set_if(self, condition: Condition, value: Source) -> None:
        """Take the value where the condition holds, without a branch."""
        value = Int(self.builder, value) if isinstance(value, int) else value
        condition.compare()
        self.builder.emit("CMOV" + condition.code, self, value)

    def at_most(self, limit: Source) -> Int:
        result = self.copy()
        result.set_if(result > limit, limit)
        return result

    def at_least(self, limit: Source) -> Int:
        result = self.copy()
        result.set_if(result < limit, limit)
        return result


Integer = Int | int  # known at run time, or when the kernel is generated
Source = Int | int | Memory


class Condition(NamedTuple):
    """A comparison that is emitted where a branch uses it."""

    code: str
    left: Int
    right: Source

    def __bool__(self) -> NoReturn:
        raise TypeError("this comparison is known only at run time; use `with asm.when(...)`")

    def __invert__(self) -> Condition:
        return Condition(_OPPOSITE[self.code], self.left, self.right)

    def compare(self) -> None:
        self.left.builder.emit("CMP", self.left, self.left.encodable(self.right))

    def jump_to(self, label: Label) -> None:
        self.compare()
        self.left.builder.emit("J" + self.code, label)


def _is(value: Source, number: int) -> bool:
    return isinstance(value, int) and value == number


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0
