"""Checks an instruction's spelling and operands, and reduces it to what decides its form."""

import operator
from functools import cache, lru_cache
from typing import SupportsIndex

from jitgen.asm.operands import (
    RAX,
    RSP,
    Bank,
    Instruction,
    Label,
    Masked,
    Memory,
    Operand,
    Register,
)

# Stands for every label, so that one encoding serves them all; the linker fills in the distance.
ANYWHERE = Label("label")
XMM0 = Register(Bank.VECTOR, 0, 16)
READS_XMM0 = frozenset({"BLENDVPS", "BLENDVPD", "PBLENDVB"})

_CONDITIONS = {
    "Z": "E",
    "NZ": "NE",
    "PE": "P",
    "PO": "NP",
    "C": "B",
    "NC": "AE",
    "NAE": "B",
    "NB": "AE",
    "NA": "BE",
    "NBE": "A",
    "NGE": "L",
    "NL": "GE",
    "NG": "LE",
    "NLE": "G",
}
_SYNONYMS = {"SAL": "SHL"} | {
    stem + synonym: stem + condition
    for stem in ("J", "CMOV", "SET")
    for synonym, condition in _CONDITIONS.items()
}
_LEGACY_NAMES = ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di")
_VECTOR_NAMES = {16: "xmm", 32: "ymm", 64: "zmm"}
_SIZE_NAMES = {1: "byte", 2: "word", 4: "dword", 8: "qword"} | {
    size: name + "word" for size, name in _VECTOR_NAMES.items()
}


@cache
def register_names() -> dict[Register, str]:
    """Every register that an instruction may name."""
    names = {}
    for number, word in enumerate(_LEGACY_NAMES):
        sized = {1: word.removesuffix("x") + "l", 2: word, 4: "e" + word, 8: "r" + word}
        for size, suffix in {1: "b", 2: "w", 4: "d", 8: ""}.items():
            names[Register(Bank.GPR, number, size)] = sized[size]
            names[Register(Bank.GPR, number + 8, size)] = f"r{number + 8}{suffix}"
        names[Register(Bank.MASK, number, 8)] = f"k{number}"
    for size, name in _VECTOR_NAMES.items():
        names |= {Register(Bank.VECTOR, number, size): f"{name}{number}" for number in range(32)}
    return names


def describe(instruction: Instruction) -> str:
    """The instruction as text for an error message, however malformed it is."""
    return f"{instruction.mnemonic} {', '.join(map(_describe, instruction.operands))}".strip()


def _describe(operand: object) -> str:
    match operand:
        case Register():
            return register_names().get(operand) or repr(operand)
        case Masked(target, mask, zeroing):
            return f"{_describe(target)}{{{_describe(mask)}}}{'{z}' if zeroing else ''}"
        case Memory(base, displacement, index, scale, size, broadcast):
            address = _describe(base)
            address += "" if index is None else f" + {_describe(index)}*{scale}"
            address += f" + {displacement}".replace("+ -", "- ") if displacement else ""
            width = _SIZE_NAMES.get(size, f"{size}-byte") if size else ""
            return f"{width} [{address}]{'{broadcast}' if broadcast else ''}".strip()
    return str(operand)


def parse(instruction: Instruction) -> tuple[tuple[Operand, ...], Instruction]:
    """The checked operands, and the instruction's pattern.

    A pattern is an instruction that has the same forms: its mnemonic has the usual spelling,
    and each operand is replaced by a representative of its kind. Thousands of instructions
    share a few dozen patterns, so the search for a form is done once for each pattern.
    """
    mnemonic = _SYNONYMS.get(instruction.mnemonic, instruction.mnemonic)
    operands = instruction.operands
    if not operands:
        return (), Instruction(mnemonic)
    if mnemonic in READS_XMM0 and len(operands) == 2:
        operands += (XMM0,)
    checked, kinds = zip(*map(_parse_operand, operands))
    return checked, Instruction(mnemonic, kinds)


@lru_cache(maxsize=4096, typed=True)
def _parse_operand(operand: Operand) -> tuple[Operand, Operand]:
    if isinstance(operand, Masked):
        return _parse_masked(operand)
    if isinstance(operand, Register):
        return _parse_register(operand)
    if isinstance(operand, Memory):
        return _parse_memory(operand)
    if isinstance(operand, Label):
        return ANYWHERE, ANYWHERE
    value = _integer(operand, "an operand that is not a register, memory or a label")
    return value, value


def _integer(value: object, role: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"{role} must be an integer; got {value!r}")
    return operator.index(value)


@lru_cache(maxsize=512, typed=True)
def _parse_register(register: Register) -> tuple[Register, Register]:
    if not isinstance(register, Register):
        raise TypeError(f"expected a register; got {register!r}")
    bank, number = Bank(register.bank), int(register.number)
    checked = Register(bank, number, 8 if bank == Bank.MASK else int(register.size))
    if checked not in register_names():
        raise ValueError(f"{register!r} is not a physical register")
    if bank == Bank.GPR:
        kind = min(number, 2)  # the accumulator and cl have forms of their own
    elif number >= 16:
        kind = 16  # needs EVEX
    else:
        kind = 0 if checked == XMM0 else 1
    return checked, checked._replace(number=kind)


def _parse_memory(memory: Memory) -> tuple[Memory, Memory]:
    base, index, index_kind = memory.base, memory.index, None
    displacement = _integer(memory.displacement, "a displacement")
    scale, size = _integer(memory.scale, "a scale"), _integer(memory.size, "a size")
    if not -(2**31) <= displacement < 2**31:
        raise ValueError(f"a displacement must fit in 32 signed bits; got {displacement}")
    if scale not in (1, 2, 4, 8):
        raise ValueError(f"a scale must be 1, 2, 4 or 8; got {scale}")
    if isinstance(base, Label):
        if index is not None:
            raise ValueError("an address at a label takes no index; LEA the label first")
        base = ANYWHERE
    else:
        base = _parse_register(base)[0]
        if (base.bank, base.size) != (Bank.GPR, 8):
            raise ValueError("a base must be a 64-bit general register or a label")
    if index is not None:
        index, kind = _parse_register(index)
        if index.bank == Bank.VECTOR:
            index_kind = kind
        elif (index.bank, index.size) != (Bank.GPR, 8) or index == RSP:
            raise ValueError("an index must be a vector, or a 64-bit general register but not rsp")
    broadcast = bool(memory.broadcast)
    return (
        Memory(base, displacement, index, 1 if index is None else scale, size, broadcast),
        Memory(base if base is ANYWHERE else RAX, 0, index_kind, 1, size, broadcast),
    )


def _parse_masked(masked: Masked) -> tuple[Masked, Masked]:
    target, kind = _parse_operand(masked.operand)
    mask, mask_kind = _parse_register(masked.mask)
    if not isinstance(target, Register | Memory) or not isinstance(kind, Register | Memory):
        raise TypeError(f"only a register or memory can be masked; got {masked.operand!r}")
    if mask.bank != Bank.MASK or mask.number == 0:
        raise ValueError("a write mask must be one of k1 to k7")
    zeroing = bool(masked.zeroing)
    if zeroing and isinstance(target, Memory):
        raise ValueError("a store cannot zero its masked-off lanes; drop {z}")
    return Masked(target, mask, zeroing), Masked(kind, mask_kind, zeroing)


def unmasked(operand: Operand) -> Operand:
    return operand.operand if isinstance(operand, Masked) else operand


def memory_of(operands: tuple[Operand, ...]) -> Memory | None:
    """The memory operand, of which an instruction has at most one."""
    for operand in map(unmasked, operands):
        if isinstance(operand, Memory):
            return operand
    return None
