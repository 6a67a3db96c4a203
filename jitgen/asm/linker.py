"""Lays statements out as machine code: encodes them, sizes the jumps and resolves the labels."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
from typing import TYPE_CHECKING

from jitgen.asm.encoding import encoder_name
from jitgen.asm.encoding.syntax import ANYWHERE, describe, memory_of
from jitgen.asm.operands import (
    RAX,
    Align,
    Comment,
    Data,
    Instruction,
    Label,
    Masked,
    Memory,
    Note,
    Operand,
    Statement,
)
from jitgen.asm.program import PlacedStatement, Program
from jitgen.isa import Isa

if TYPE_CHECKING:
    from jitgen.asm.encoding.encoder import Encoder

# Code is loaded at a multiple of this, so no coarser alignment can be promised.
LOAD_ALIGNMENT = 64


def link(
    name: str, isa: Isa, statements: Sequence[Statement], *, encoder: str | None = None
) -> Program:
    """Encode statements whose registers are physical, refusing whatever the ISA lacks.

    `encoder="iced"` does without PeachPy even where it is bundled.
    """
    from jitgen.asm.encoding.encoder import encoder_for

    if encoder not in (None, "iced", encoder_name()):
        available = " or ".join(map(repr, sorted({"iced", encoder_name()})))
        raise ValueError(f"encoder must be {available}; got {encoder!r}")
    encoder = encoder or encoder_name()
    layout = _Layout(encoder_for(isa, encoder))
    try:
        layout.add(statements)
        code, offsets = layout.finish()
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    placed = partial(_placed, tuple(layout.statements), array("I", offsets), code)
    return Program(name, isa.name, encoder, code, placed)


def _placed(
    statements: Sequence[Statement], offsets: Sequence[int], code: bytes
) -> Iterator[PlacedStatement]:
    for statement, start, stop in zip(statements, offsets, offsets[1:]):
        yield start, statement, code[start:stop]


@dataclass
class _Layout:
    """A program's pieces, one for each statement. The lists of fix-ups index into them."""

    encoder: Encoder
    statements: list[Statement] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)
    labels: dict[Label, int] = field(default_factory=dict)
    alignments: dict[int, int] = field(default_factory=dict)
    jumps: dict[int, tuple[Instruction, Label]] = field(default_factory=dict)
    short_jumps: set[int] = field(default_factory=set)
    # Piece, position of the field within it, target, displacement from the target.
    references: list[tuple[int, int, Label, int]] = field(default_factory=list)

    def add(self, statements: Sequence[Statement]) -> None:
        known, keep, emit = self.encoder.memo.get, self.statements.append, self.pieces.append
        for statement in statements:
            if type(statement) is Instruction and (encoded := known(statement)):
                keep(encoded.instruction)
                emit(encoded.code)
            else:
                emit(self._piece(statement, len(self.pieces)))
                keep(statement)

    def _piece(self, statement: Statement, index: int) -> bytes:
        match statement:
            case Instruction(_, (Label() as target,)):
                self.jumps[index] = statement, target
                short, near = self.encoder.encode_jump(statement.mnemonic)
                if short:
                    self.short_jumps.add(index)
                return short or near
            case Instruction():
                return self._instruction(statement, index)
            case Label():
                if self.labels.setdefault(statement, index) != index:
                    raise ValueError(f"label {statement} is placed twice")
            case Align(boundary):
                if boundary < 1 or LOAD_ALIGNMENT % boundary:
                    raise ValueError(
                        f"alignment must be a power of two up to {LOAD_ALIGNMENT}; got {boundary}"
                    )
                self.alignments[index] = int(boundary)
            case Data(content):
                return bytes(content)
            case _ if not isinstance(statement, Comment | Note):
                raise TypeError(f"{statement!r} is not a statement")
        return b""

    def _instruction(self, instruction: Instruction, index: int) -> bytes:
        memory = memory_of(instruction.operands)
        if memory is None or not isinstance(memory.base, Label):
            return self.encoder.encode(instruction).code
        operands = tuple([_without_label(operand) for operand in instruction.operands])
        encoded = self.encoder.encode(Instruction(instruction.mnemonic, operands))
        self.references.append((index, encoded.label_field, memory.base, int(memory.displacement)))
        return encoded.code

    def finish(self) -> tuple[bytes, list[int]]:
        offsets = self._size_jumps()
        code_end = len(self.statements)
        while code_end and not isinstance(self.statements[code_end - 1], Instruction):
            code_end -= 1
        for index in self.alignments:
            size = offsets[index + 1] - offsets[index]
            self.pieces[index] = _nops(self.encoder, size) if index < code_end else bytes(size)
        code = bytearray().join(self.pieces)

        def patch(start: int, width: int, distance: int) -> None:
            if not -(2**31) <= distance < 2**31:
                raise ValueError(f"an address is {distance} bytes away; the limit is 2 GiB")
            code[start : start + width] = distance.to_bytes(width, "little", signed=True)

        for index, (_, target) in self.jumps.items():
            width = 1 if index in self.short_jumps else 4
            patch(offsets[index + 1] - width, width, self._distance(offsets, index, target))
        for index, position, target, displacement in self.references:
            distance = self._distance(offsets, index, target) + displacement
            patch(offsets[index] + position, 4, distance)
        return bytes(code), offsets

    def _size_jumps(self) -> list[int]:
        """Lengthen the jumps that do not reach until all do, and return the offsets."""
        while True:
            offsets = self._offsets()
            too_far = [
                index
                for index in self.short_jumps
                if not -128 <= self._distance(offsets, index, self.jumps[index][1]) <= 127
            ]
            if not too_far:
                return offsets
            for index in too_far:
                jump = self.jumps[index][0]
                self.pieces[index] = self.encoder.encode_jump(jump.mnemonic)[1]
                if not self.pieces[index]:
                    raise ValueError(f"`{describe(jump)}` reaches only 127 bytes")
                self.short_jumps.remove(index)

    def _offsets(self) -> list[int]:
        sizes = list(map(len, self.pieces))
        offset = start = 0
        for index, boundary in self.alignments.items():
            offset += sum(sizes[start:index])
            sizes[index], start = -offset % boundary, index
        return list(accumulate(sizes, initial=0))

    def _distance(self, offsets: list[int], index: int, target: Label) -> int:
        if target not in self.labels:
            raise ValueError(f"label {target} is used but never placed")
        return offsets[self.labels[target]] - offsets[index + 1]


def _without_label(operand: Operand) -> Operand:
    if isinstance(operand, Memory):
        return Memory(ANYWHERE, 0, *operand[2:])
    if isinstance(operand, Masked) and isinstance(operand.operand, Memory):
        return operand._replace(operand=Memory(ANYWHERE, 0, *operand.operand[2:]))
    return operand


@cache
def _nops(encoder: Encoder, size: int) -> bytes:
    """Padding made of few instructions: the longer its address, the longer a NOP."""
    operands: list[tuple[Operand, ...]] = [()]
    operands += [
        (Memory(RAX, displacement, index, size=width),)
        for displacement in (0, 8, 128)
        for index in (None, RAX)
        for width in (4, 2)
    ]
    nops = [encoder.encode(Instruction("NOP", each)).code for each in operands]
    padding = b""
    while len(padding) < size:
        padding += max((nop for nop in nops if len(nop) <= size - len(padding)), key=len)
    return padding
