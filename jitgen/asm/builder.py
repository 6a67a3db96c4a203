"""The statements of a kernel under construction, with its registers, stack and constants."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, TypeVar

from jitgen.asm.frames import Frame
from jitgen.asm.operands import (
    FIRST_VIRTUAL,
    Bank,
    Comment,
    Instruction,
    Label,
    Memory,
    Note,
    Operand,
    Register,
    Statement,
)
from jitgen.isa import Isa
from jitgen.origins import Origin, current_origin

T = TypeVar("T")


class Declaration(NamedTuple):
    register: Register
    position: int  # statements before it; a register declared inside a loop lasts one iteration
    pinned: int | None  # the physical register that an instruction demands


class Value:
    """An operand with Python operators. Instructions accept it in the operand's place."""

    __slots__ = ("operand",)
    operand: Register | Memory


class Builder:
    """Upper-case attributes are instructions in PeachPy's spelling: `asm.VADDPS(c, a, b)`."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.statements: list[Statement] = []
        self.declarations: list[Declaration] = []
        self.constants: dict[bytes, Label] = {}
        self.frame = Frame()
        self.origin: Origin | None = None  # of the graph's node that is being emitted
        self.origins: dict[int, tuple[Statement, Origin]] = {}  # by the statement's id
        self.field_names: dict[tuple[object, int], str] = {}  # by base register and displacement
        self._attached: set[int] = set()  # the ids of statements that stay behind the one before

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.isupper():
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return partial(self.emit, name.replace("_", " "))

    def emit(self, mnemonic: str, *operands: Operand | Value) -> None:
        plain = [operand.operand if isinstance(operand, Value) else operand for operand in operands]
        self.statements.append(instruction := Instruction(mnemonic, tuple(plain)))
        if origin := self.origin or current_origin():
            self.origins[id(instruction)] = instruction, origin

    def notes(self) -> dict[int, Note]:
        """By position: the field that an instruction reads or writes, and the line that made it."""
        notes = {}
        for position, statement in enumerate(self.statements):
            if type(statement) is Instruction:
                name, (_, origin) = "", self.origins.get(id(statement), (None, None))
                for operand in statement.operands:
                    if type(operand) is Memory and operand.index is None:
                        name = self.field_names.get(operand[:2], "")
                if name or origin:
                    notes[position] = Note(name, origin)
        return notes

    def simd(self, mnemonic: str, *operands: Operand | Value) -> None:
        """Emit an SSE instruction, or the AVX one that takes the same operands."""
        self.emit("V" + mnemonic if self.isa.avx else mnemonic, *operands)

    def comment(self, text: str) -> None:
        self.statements.append(Comment(text))

    def place(self, label: Label) -> None:
        self.statements.append(label)

    def register(self, bank: Bank, size: int, pinned: Register | None = None) -> Register:
        """Take a register from the pool. It goes back after its last use.

        One taken inside a loop does not keep its value from one iteration to the next.
        """
        register = Register(bank, FIRST_VIRTUAL + len(self.declarations), size)
        number = None if pinned is None else pinned.number
        self.declarations.append(Declaration(register, len(self.statements), number))
        return register

    def local(self, size: int) -> Memory:
        """Stack memory, aligned to its size up to 64 bytes."""
        return self.frame.reserve(size)

    def constant(self, content: bytes, name: str = "constant") -> Memory:
        """An entry of the constant table, aligned to its size up to 64 bytes."""
        if content not in self.constants:
            self.constants[content] = Label(name)
        return Memory(self.constants[content])

    def interleaved(self, items: Iterable[T]) -> Iterator[T]:
        """Run a `for` body once per item, then interleave the bodies' instructions.

        This overlaps long dependency chains. The bodies must be independent, and must not rely on
        the flags. If one branches outside a `kept_together`, they stay one after another.
        """
        start, first_declaration, bodies = len(self.statements), len(self.declarations), []
        for item in items:
            first = len(self.statements)
            yield item
            bodies.append(self._runs(first))
        if any(type(self.statements[run[0]]) is Label for body in bodies for run in body):
            return
        order = [old for turn in zip_longest(*bodies, fillvalue=()) for run in turn for old in run]
        self.statements[start:] = [self.statements[old] for old in order]
        moved = {old: new for new, old in enumerate(order, start)}
        self.declarations[first_declaration:] = [
            Declaration(register, moved.get(position, start), pinned)
            for register, position, pinned in self.declarations[first_declaration:]
        ]

    @contextmanager
    def kept_together(self, name: str) -> Iterator[None]:
        """`interleaved` moves these statements as one, so they may branch among themselves."""
        self.comment(name)
        first = len(self.statements)
        yield
        self._attached.update(map(id, self.statements[first:]))

    def _runs(self, first: int) -> list[list[int]]:
        """The positions of the statements from `first` on, grouped as they must stay."""
        runs: list[list[int]] = []
        for position in range(first, len(self.statements)):
            if runs and id(self.statements[position]) in self._attached:
                runs[-1].append(position)
            else:
                runs.append([position])
        return runs
