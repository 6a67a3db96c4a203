"""Stubs that ask the CPU and the operating system what they support."""

from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import RAX, RBX, RCX, RDX, TOUCH, Register
from jitgen.asm.scalars import Int, Source
from jitgen.isa import Isa


class QueryArguments(NamedTuple):
    eax: int
    ecx: int
    answer: int  # receives eax, ebx, ecx and edx, 4 bytes each


def generate(instruction: str, isa: Isa) -> Kernel:
    """A stub around "CPUID" or "XGETBV"."""
    asm = Assembler(instruction.lower(), isa, QueryArguments)
    starts: dict[Register, Source] = {RAX: asm.args["eax"], RBX: 0, RCX: asm.args["ecx"], RDX: 0}
    registers = [Int(asm, start, pinned=register) for register, start in starts.items()]
    asm.emit(instruction)
    asm.emit(TOUCH, *registers)
    answer = asm.args.answer
    for index, register in enumerate(registers):
        asm.MOV(answer.at(index, 4), register.low(4))
    return asm.finish()
