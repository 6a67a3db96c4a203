"""Encodes with iced-x86: what PeachPy lacks or gets wrong, or everything if it is absent."""

from functools import cache
from typing import Any

import iced_x86 as iced

from jitgen.asm.encoding.forms import IMMEDIATE_BITS, Form
from jitgen.asm.encoding.syntax import register_names
from jitgen.asm.operands import Label, Masked, Memory, Operand, Register

_STRING_OPERANDS = {"ES_RDI": iced.OpKind.MEMORY_ESRDI, "SEG_RSI": iced.OpKind.MEMORY_SEG_RSI}


def encode(prefix: str, forms: tuple[Form, ...], operands: tuple[Operand, ...]) -> bytes:
    """The shortest encoding among the forms. Distances to labels are left for the linker."""
    encodings = []
    for form in forms:
        encoder = iced.Encoder(64)
        encoder.encode(_build(prefix, form, operands), 0)
        encodings.append(encoder.take_buffer())
    if len(forms) > 1:  # the short form of XCHG eax, eax is NOP, which does not clear the top half
        encodings = [
            code
            for code, form in zip(encodings, forms)
            if iced.Decoder(64, code).decode().code == form.code
        ] or encodings
    return min(encodings, key=len)


def _build(prefix: str, form: Form, operands: tuple[Operand, ...]) -> iced.Instruction:
    instruction = iced.Instruction()
    instruction.code = form.code
    if prefix:
        instruction.has_lock_prefix = prefix == "LOCK"
        instruction.has_rep_prefix = prefix == "REP"
    if not operands:
        _set_implied_operands(instruction, form)
    for position, (kind, operand) in enumerate(zip(form.kinds, operands)):
        if isinstance(operand, Masked):
            instruction.op_mask = _register(operand.mask)
            instruction.zeroing_masking = operand.zeroing
            operand = operand.operand
        if isinstance(operand, Register):
            if kind != "XMM0":
                instruction.set_op_register(position, _register(operand))
        elif isinstance(operand, Memory):
            instruction.set_op_kind(position, iced.OpKind.MEMORY)
            _set_address(instruction, operand)
        elif isinstance(operand, Label):
            instruction.set_op_kind(position, iced.OpKind.NEAR_BRANCH64)
        else:
            stored, extended = IMMEDIATE_BITS.get(kind, (8, 8))
            name = f"IMMEDIATE{stored}" + (f"TO{extended}" if extended > stored else "")
            instruction.set_op_kind(position, getattr(iced.OpKind, name))
            instruction.set_immediate_u64(position, operand % 2**64)
    return instruction


def _set_implied_operands(instruction: iced.Instruction, form: Form) -> None:
    for position, kind in enumerate(form.kinds):
        if kind in _STRING_OPERANDS:
            instruction.set_op_kind(position, _STRING_OPERANDS[kind])
        else:
            instruction.set_op_register(position, getattr(iced.Register, kind))


def _set_address(instruction: iced.Instruction, memory: Memory) -> None:
    instruction.is_broadcast = memory.broadcast
    if isinstance(memory.base, Label):
        instruction.memory_base = iced.Register.RIP
        instruction.memory_displ_size = 8
        return
    instruction.memory_base = _register(memory.base)
    instruction.memory_displacement = memory.displacement % 2**64
    instruction.memory_displ_size = 1 if memory.displacement else 0  # iced widens it as needed
    if memory.index is not None:
        instruction.memory_index = _register(memory.index)
        instruction.memory_index_scale = memory.scale


@cache
def _register(register: Register) -> Any:
    name = register_names()[register].upper()
    return getattr(iced.Register, name[:-1] + "L" if name.endswith("B") else name)
