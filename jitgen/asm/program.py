"""Finished code, held apart from the passes that made it."""

import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jitgen.asm.operands import Instruction, Statement

PlacedStatement = tuple[int, "Statement", bytes]  # with its offset and its bytes


class Program:
    """A kernel's machine code, which is entered at offset 0, and its listings."""

    def __init__(
        self,
        name: str,
        isa: str,
        encoder: str,
        code: bytes,
        statements: Callable[[], Iterator[PlacedStatement]],
    ) -> None:
        self.name, self.isa, self.encoder, self.code = name, isa, encoder, code
        self._statements = statements

    def __repr__(self) -> str:
        return f"<Program {self.name} for {self.isa}, {len(self.code)} bytes>"

    def statements(self) -> Iterator[PlacedStatement]:
        """Each statement with its offset and its bytes."""
        return self._statements()

    def instructions(self) -> Iterator[tuple[int, "Instruction", bytes]]:
        """Each instruction with its offset and its bytes."""
        from jitgen.asm.operands import Instruction

        for offset, statement, code in self.statements():
            if isinstance(statement, Instruction):
                yield offset, statement, code

    @cached_property
    def asm(self) -> str:
        """A listing in Intel syntax, with offsets, labels, comments and the constant table."""
        from jitgen.asm.listing import intel_listing

        return intel_listing(self)

    @cached_property
    def gas(self) -> str:
        """Source that GNU as assembles to the same instructions, under a global symbol."""
        from jitgen.asm.listing import gas_source

        return gas_source(self)


class Kernel(NamedTuple):
    """What a generator returns: machine code, and the layout of the struct that it takes."""

    program: Program
    arguments: struct.Struct
