"""Encodes with PeachPy's instruction classes, and knows which forms it must not be given."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from jitgen._peachpy import x86_64
from jitgen._peachpy.x86_64 import operand as addressing
from jitgen._peachpy.x86_64 import registers
from jitgen.asm.encoding.forms import NEAR_JUMP, Form
from jitgen.asm.encoding.syntax import memory_of, register_names
from jitgen.asm.operands import Instruction, Label, Masked, Memory, Operand, Register

_Encoding = Callable[[tuple[Any, ...]], bytearray]


class Template:
    """The encodings that an instruction class chose for a pattern.

    Constructing an instruction is the slow part of PeachPy: it copies the operands and tries
    each form in turn. The encodings that it arrives at are functions of the operands, so they
    serve every instruction of the pattern.
    """

    def __init__(self, encodings: list[_Encoding], form: Form) -> None:
        self._encodings = encodings
        self._form = form

    def encode(self, operands: tuple[Operand, ...]) -> bytes | None:
        """The shortest encoding, or None if PeachPy would get these operands wrong."""
        if self._form.element_bytes:
            memory = memory_of(operands)
            # It scales a short displacement by the vector's size rather than the element's.
            if memory is not None and memory.broadcast and memory.displacement:
                return None
        converted = _convert_all(self._form, operands)
        return bytes(min([encoding(converted) for encoding in self._encodings], key=len))


def template_for(pattern: Instruction, form: Form) -> Template | None:
    """None if PeachPy lacks the form or gets it wrong."""
    instruction_class = getattr(x86_64, pattern.mnemonic, None)
    if instruction_class is None or _is_faulty(pattern, form):
        return None
    operands = _convert_all(form, pattern.operands, sized=True)
    try:
        instruction = instruction_class(*operands)
    except (SyntaxError, AttributeError):  # the latter for an EVEX store to a label
        return None
    return Template([encoding for _, encoding in instruction._filter_encodings()], form)


def _is_faulty(pattern: Instruction, form: Form) -> bool:
    match pattern:
        case Instruction("IMUL", (_, _, int(factor))):
            # It stores the former in a byte, which the CPU sign-extends, and refuses the latter.
            return 128 <= factor <= 255 or factor >= 2**63
        case Instruction("VMOVNTPS", (_, Register(size=size))):
            return form.evex and size < 64  # invalid bytes
        case Instruction("VSQRTPD", (_, Memory(broadcast=True))):
            return form.memory_bytes == 16  # another element size
        case Instruction("XCHG", (Register(number=0), Register(number=0))):
            return True  # becomes NOP
    return False


def _convert_all(form: Form, operands: tuple[Operand, ...], sized: bool = False) -> tuple[Any, ...]:
    """PeachPy's operands. Sizes choose the form, and the encodings do not read them."""
    if form.kinds == (NEAR_JUMP,):
        return (addressing.RIPRelativeOffset(1 << 16),)  # out of a short jump's reach
    converted = [(_convert.__wrapped__ if sized else _convert)(operand) for operand in operands]
    if (
        form.kinds[:1] == ("K_REG",)
        and form.info.can_use_op_mask_register
        and isinstance(operands[0], Register)
    ):
        converted[0] = converted[0](registers.k0)  # a bare k1 would be encoded as k1{k1}
    if sized:
        for each in converted:
            if isinstance(each, addressing.MemoryOperand):
                each.size = form.element_bytes if each.broadcast else form.memory_bytes or None
                each.broadcast = each.broadcast and form.memory_bytes // form.element_bytes
    return tuple(converted)


@lru_cache(maxsize=4096)
def _convert(operand: Operand) -> Any:
    if isinstance(operand, Register):
        return _register(operand)
    if isinstance(operand, Memory):
        return addressing.MemoryOperand(_address(operand), broadcast=operand.broadcast or None)
    if isinstance(operand, Masked):
        mask = _register(operand.mask)
        return _convert(operand.operand)(mask.z if operand.zeroing else mask)
    if isinstance(operand, Label):
        return addressing.RIPRelativeOffset(0)
    return operand


def _address(memory: Memory) -> Any:
    if isinstance(memory.base, Label):
        return addressing.RIPRelativeOffset(0)
    index, scale = (None, None) if memory.index is None else (_register(memory.index), memory.scale)
    return addressing.MemoryAddress(_register(memory.base), index, scale, memory.displacement)


@cache
def _register(register: Register) -> Any:
    return getattr(registers, register_names()[register])
