"""Stack frames, outgoing arguments, prologues and epilogues."""

from collections.abc import Collection

from jitgen.asm.abi import MOST_ARGUMENTS, WINDOWS, Abi
from jitgen.asm.operands import RAX, RSP, Bank, Instruction, Memory, Register, gpr
from jitgen.isa import Isa

_PAGE = 4096
_FRAME_ALIGNMENT = 64
# A Windows callee owns a word for each argument above its return address, and finds the last there.
_SHADOW_BYTES = 8 * MOST_ARGUMENTS


class Frame:
    """A kernel's stack memory."""

    def __init__(self) -> None:
        self.size = _SHADOW_BYTES

    @property
    def is_empty(self) -> bool:
        return self.size == _SHADOW_BYTES

    def reserve(self, size: int) -> Memory:
        alignment = min(_FRAME_ALIGNMENT, 1 << (size - 1).bit_length())
        offset = -(-self.size // alignment) * alignment
        self.size = offset + size
        return Memory(RSP, offset)


def outgoing(abi: Abi, position: int) -> Register | Memory:
    """Where a callee finds this argument."""
    in_register = position < len(abi.argument_gprs)
    return gpr(abi.argument_gprs[position]) if in_register else Memory(RSP, 8 * position)


def entry_and_exit(
    abi: Abi, isa: Isa, frame: Frame, used: Collection[tuple[Bank, int]]
) -> tuple[list[Instruction], list[Instruction]]:
    """The prologue and epilogue of a kernel that writes the `used` registers."""
    move = "VMOVAPS" if isa.avx else "MOVAPS"
    pushed = [gpr(number) for number in abi.saved_gprs if (Bank.GPR, number) in used]
    stored = [
        (Register(Bank.VECTOR, number, 16), frame.reserve(16))
        for number in abi.saved_vectors
        if (Bank.VECTOR, number) in used
    ]
    prologue = [Instruction("PUSH", (register,)) for register in pushed]
    epilogue = [Instruction(move, (register, slot)) for register, slot in stored]
    if not frame.is_empty:
        caller_stack = frame.reserve(8)
        # Windows grows a stack one guard page at a time.
        probes = range(_PAGE, frame.size + _FRAME_ALIGNMENT, _PAGE) if abi is WINDOWS else ()
        prologue += [Instruction("MOV", (RAX, Memory(RSP, -depth))) for depth in probes]
        prologue += [
            Instruction("MOV", (RAX, RSP)),
            Instruction("SUB", (RSP, frame.size)),
            Instruction("AND", (RSP, -_FRAME_ALIGNMENT)),
            Instruction("MOV", (caller_stack, RAX)),
        ]
        epilogue.append(Instruction("MOV", (RSP, caller_stack)))
    prologue += [Instruction(move, (slot, register)) for register, slot in stored]
    epilogue += [Instruction("POP", (register,)) for register in reversed(pushed)]
    if isa.avx:
        epilogue.append(Instruction("VZEROUPPER"))
    return prologue, [*epilogue, Instruction("RET")]
