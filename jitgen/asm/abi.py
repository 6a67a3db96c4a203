"""Calling conventions, stack frames, prologues and epilogues."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from jitgen.asm.operands import RAX, RSP, Bank, Instruction, Memory, Register, gpr
from jitgen.isa import Isa

_PAGE = 4096
_FRAME_ALIGNMENT = 64
MOST_ARGUMENTS = 6
# A Windows callee owns a word for each argument above its return address, and finds the last there.
_SHADOW_BYTES = 8 * MOST_ARGUMENTS


class Abi(NamedTuple):
    name: str
    argument_gprs: tuple[int, ...]
    volatile_gprs: tuple[int, ...]
    saved_gprs: tuple[int, ...]
    saved_vectors: tuple[int, ...]

    @property
    def argument(self) -> Register:
        """The register of the first argument, which is a kernel's only one."""
        return gpr(self.argument_gprs[0])

    def outgoing(self, position: int) -> Register | Memory:
        """Where a callee finds this argument."""
        in_register = position < len(self.argument_gprs)
        return gpr(self.argument_gprs[position]) if in_register else Memory(RSP, 8 * position)


SYSTEM_V = Abi(
    "sysv", (7, 6, 2, 1, 8, 9), (0, 1, 2, 6, 7, 8, 9, 10, 11), (3, 5, 12, 13, 14, 15), ()
)
WINDOWS = Abi(
    "windows",
    (1, 2, 8, 9),
    (0, 1, 2, 8, 9, 10, 11),
    (3, 5, 6, 7, 12, 13, 14, 15),
    tuple(range(6, 16)),
)
HOST_ABI = WINDOWS if sys.platform == "win32" else SYSTEM_V
ABIS = {abi.name: abi for abi in (SYSTEM_V, WINDOWS)}

active_abi = ContextVar("jitgen_abi", default=HOST_ABI)


@contextmanager
def use_abi(abi: Abi) -> Iterator[None]:
    """Generate for this convention. The runtime can call only kernels made for the host's."""
    token = active_abi.set(abi)
    try:
        yield
    finally:
        active_abi.reset(token)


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
