"""Operands and statements: the small hashable values that a kernel is made of."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from jitgen.origins import Origin

# Register numbers from here up are placeholders, which the allocator replaces with real ones.
FIRST_VIRTUAL = 32
# A pseudo-instruction that keeps its operands live, for registers that are used implicitly.
TOUCH = "TOUCH"
SPILL, RELOAD = "spill", "reload"  # notes on the allocator's own instructions


class Bank(IntEnum):
    GPR = 0
    VECTOR = 1
    MASK = 2


class Register(NamedTuple):
    bank: Bank
    number: int
    size: int  # bytes; a 1-byte GPR is always the low byte

    def resized(self, size: int) -> Register:
        """The same register at another width, such as the xmm part of a zmm."""
        return Register(self.bank, self.number, size)


class Label:
    """A place in the code or its constant table. Labels are equal only to themselves."""

    __slots__ = ("ends_rare_code", "name")

    def __init__(self, name: str, *, ends_rare_code: bool = False) -> None:
        self.name = name
        self.ends_rare_code = ends_rare_code  # what a jump to it skips is seldom run

    def __repr__(self) -> str:
        return self.name


class Memory(NamedTuple):
    """`[base + index * scale + displacement]`. A label as base is RIP-relative."""

    base: Register | Label
    displacement: int = 0
    index: Register | None = None  # type: ignore[assignment]
    scale: int = 1
    size: int = 0  # bytes accessed (of one element if broadcast); 0 leaves it to the instruction
    broadcast: bool = False  # EVEX embedded broadcast

    def __add__(self, offset: int) -> Memory:  # type: ignore[override]
        return Memory(self[0], self[1] + offset, *self[2:])

    def sized(self, size: int) -> Memory:
        return Memory(*self[:4], size, self.broadcast)


class Masked(NamedTuple):
    """An AVX-512 destination under a write mask."""

    operand: Register | Memory
    mask: Register
    zeroing: bool = False


Operand = Register | Memory | Masked | Label | int


class Instruction(NamedTuple):
    mnemonic: str  # upper case as in PeachPy, with any prefix: "VADDPS", "LOCK XADD"
    operands: tuple[Operand, ...] = ()


class Comment(NamedTuple):
    text: str


class Note(NamedTuple):
    """What a listing says of the instruction before."""

    text: str = ""  # what its memory operand is
    origin: Origin | None = None


class Align(NamedTuple):
    boundary: int


class Data(NamedTuple):
    content: bytes


Statement = Instruction | Label | Comment | Note | Align | Data


def gpr(number: int, size: int = 8) -> Register:
    return Register(Bank.GPR, number, size)


RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI = (gpr(number) for number in range(8))
