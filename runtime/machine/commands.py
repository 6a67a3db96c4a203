"""Writing a trace as the launcher's commands, and joining the traces of one launch into a tree."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jitgen.asm.abi import MOST_ARGUMENTS
from jitgen.asm.arguments import FIELD_BYTES, layout
from jitgen.kernels.system.launcher_commands import (
    FRAME_ADDRESS,
    INPUT,
    MORE_ARGUMENTS,
    ZERO,
    Command,
    Operation,
)
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.symbols import UNBOUNDED, Symbol, Term, Trace

MEMMOVE, MEMSET = (
    ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (ctypes.memmove, ctypes.memset)
)

_COMMAND_BYTES = layout(Command).size
_LINK = Command._fields.index("link")
_GUARDS = Operation.EQUAL, Operation.UNEQUAL, Operation.LESS
_UNUSED = MORE_ARGUMENTS + MOST_ARGUMENTS  # takes the results that nobody reads


class UnrecordableError(Exception):
    """The plan needs a larger frame, or depends on something that exists only after its guards."""


class Place:
    """A command's position, which may be known only after the links to it have been written."""

    index: int


class Script:
    """Commands in the making, which start with a trace's guards.

    A symbol's term is computed when a command first needs it.
    """

    def __init__(
        self, trace: Trace, frame_words: int, prologue: Callable[[Script], None] | None = None
    ) -> None:
        self.on_failure = Place()  # where the commands added from now on link to
        self.kept: list[object] = []
        self._trace, self._frame_words = trace, frame_words
        self._operands = {trace.input: (INPUT, 1, 0)}  # each term's word, scale and offset
        self._commands: list[tuple[Any, ...]] = []
        self._free = _UNUSED + 1
        self._frame = self._symbol_of(FRAME_ADDRESS)
        if prologue:  # it supplies what the guards read, and is the same for all of a tree
            prologue(self)
        for guard in trace.guards:
            self.add(*guard)
        self._guards = len(self._commands)

    def add(
        self,
        operation: Operation,
        left: int,
        right: int = 0,
        target: int = _UNUSED,
        link: Place | None = None,
    ) -> None:
        operands = *self._operand(left), *self._operand(right)
        self._commands.append((operation, target, *operands, link or self.on_failure))

    def result(self, operation: Operation, left: int, right: int) -> int:
        self.add(operation, left, right, word := self._reserve(1))
        return self._symbol_of(word)

    def place(self, place: Place) -> None:
        place.index = len(self._commands)

    def call(self, function: int, first: int = 0, *more: int) -> int:
        word = self._reserve(1)
        self._call(word, function, first, *more)
        return self._symbol_of(word)

    def settled(self, value: int) -> int:
        """The same value, as an operand that takes no arithmetic and so cannot overflow."""
        word, scale, offset = self._operand(value)
        if word in (ZERO, FRAME_ADDRESS) or (scale, offset) == (1, 0):
            return value
        return self.result(Operation.ADD, value, 0)

    def supply(self, symbol: Any, value: int) -> None:
        """Give its value to a symbol that was made without an operation."""
        if type(symbol) is Symbol:
            self._operands[symbol.term] = self._operand(value)

    def table(self, words: Sequence[Any]) -> int:
        """The address of words in the frame that start with these values."""
        start = self._reserve(len(words))
        table = self._frame + start * FIELD_BYTES
        varying = [n for n, word in enumerate(words) if type(word) is Symbol]
        if len(words) - len(varying) <= 4:
            varying = list(range(len(words)))
        else:
            template = _as_words([0 if type(word) is Symbol else word for word in words])
            self.kept.append(template)
            self._call(_UNUSED, MEMMOVE, table, address(template), template.nbytes)
        for index in varying:
            self.add(Operation.ADD, words[index], 0, start + index)
        return table

    def assign(self, result: int, value: int) -> None:
        """Replace an earlier command's result."""
        self.add(Operation.ADD, value, 0, self._operand(result)[0])

    def call_with_table(self, function: int, first: int, words: Sequence[Any], result: int) -> None:
        """The table's words are then free again. The answer replaces `result`, an earlier one."""
        for word in words:
            self._operand(word)
        free = self._free
        self._call(self._operand(result)[0], function, first, self.table(words))
        self._free = free

    def answers(self, count: int) -> tuple[int, list[int]]:
        """The address of words for a function to write, and the values that they then hold."""
        start = self._reserve(count)
        return self._frame + start * FIELD_BYTES, [*map(self._symbol_of, range(start, self._free))]

    def assembled(self) -> Branch:
        commands = _as_words([(*fields, link.index) for *fields, link in self._commands])
        commands[:, _LINK] = address(commands) + commands[:, _LINK] * _COMMAND_BYTES
        return Branch(commands, self._guards, self.kept, {})

    def _call(self, target: int, function: int, first: int = 0, *more: int) -> None:
        for value in (first, *more):  # computing one may take a call of its own
            self._operand(value)
        for word, value in enumerate(more, MORE_ARGUMENTS):
            self.add(Operation.ADD, value, 0, word)
        self.add(Operation.CALL, function, first, target)

    def _operand(self, value: Any) -> tuple[int, int, int]:
        if type(value) is not Symbol:
            return ZERO, 0, value
        pending = [value.term]  # a long chain of terms would be too deep for recursion
        while pending:
            if (term := pending[-1]) in self._operands:
                pending.pop()
            elif missing := [
                operand.term
                for operand in term.operands
                if isinstance(operand, Symbol) and operand.term not in self._operands
            ]:
                pending += missing
            else:
                self._compute(term)
        word, scale, offset = self._operands[value.term]
        return word, scale * value.scale, offset * value.scale + value.offset

    def _compute(self, term: Term) -> None:
        if term.operation is None:
            raise UnrecordableError
        word = self._reserve(1)
        if term.operation == Operation.CALL:
            self._call(word, *term.operands)
        else:
            left, right = term.operands
            self.add(term.operation, left, right, word)
        self._operands[term] = word, 1, 0

    def _reserve(self, count: int) -> int:
        self._free += count
        if self._free > self._frame_words:
            raise UnrecordableError
        return self._free - count

    def _symbol_of(self, word: int) -> int:
        term = Term(self._trace, None, (), 0, UNBOUNDED)
        self._operands[term] = word, 1, 0
        return term.symbol()


class Branch(NamedTuple):
    """One trace's commands. A launch's traces form a tree, which a call walks without turning back.

    Where two traces part, a guard of the older one links into the newer.
    """

    commands: Array
    guards: int  # how many of the commands, at the start, are guards and their arithmetic
    kept: list[object]  # what the commands point to
    branches: dict[int, Branch]  # by the position of the guard

    def graft(self, new: Branch) -> bool:
        """False if the planner has taken another course for no reason that a guard shows."""
        old = self
        while True:
            shared = slice(min(old.guards, new.guards)), slice(_LINK)
            differs = (old.commands[shared] != new.commands[shared]).any(axis=1)
            if not differs.any():
                return old.guards == new.guards  # another thread has recorded it meanwhile
            fork = guard = int(differs.argmax())
            while old.commands[guard, 0] not in _GUARDS:  # past the arithmetic that it needs
                guard += 1
            if old.branches.setdefault(guard, new) is new:
                old.commands[guard, _LINK] = address(new.commands) + fork * _COMMAND_BYTES
                return True
            old = old.branches[guard]


def _as_words(values: Sequence[Any]) -> Array:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise UnrecordableError from None
