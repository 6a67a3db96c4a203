"""Threads that work through one kernel together, phase by phase.

A phase is cut into slices. Each member claims its own, so that the slice's data stays in its cache,
and then takes over any slice whose owner has not turned up. A member therefore waits only for work
that is under way: one that is asleep, descheduled or absent slows the team but never stalls it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import RAX, TOUCH
from jitgen.asm.scalars import Int, Integer
from jitgen.kernels.system.jobs import BOARD_BYTES_PER_MEMBER
from jitgen.kernels.system.workers import spin

# Each slice has two counters, far enough apart that polling one does not disturb the other.
_CLAIMED, _FINISHED = 0, 128
_PATIENCE = 32  # pauses before taking over a slice


class Share(NamedTuple):
    start: Integer
    stop: Integer


class Team:
    """Reads the arguments `member`, `members` and `yield_function`, and a `board` of zeros.

    Without a board there is one thread, and a phase costs nothing.
    """

    def __init__(self, asm: Assembler, board: Int | None) -> None:
        self._asm, self._board = asm, board
        self._phase = None if board is None else asm.integer(0)

    @property
    def is_shared(self) -> bool:
        return self._board is not None

    def split(self, items: Integer) -> Iterator[Share]:
        """One phase, whose `for` body handles a share of the items."""
        asm = self._asm
        if self._board is None or self._phase is None:
            yield Share(0, items)
            return
        self._phase += 1
        slices, member = asm.args.members.at_most(items), asm.args.member
        for turn in asm.range(0, slices, name="slices"):
            index = member.at_most(slices) + turn
            index.set_if(index >= slices, index - slices)
            counters = self._board + index * BOARD_BYTES_PER_MEMBER
            delay = asm.integer(_PATIENCE)
            delay.set_if(index == member, 0)
            with spin(asm, asm.args["yield_function"], "await_slice") as (wait, trips):
                wait.exit_if(self._phase <= counters.at(_FINISHED))
                with asm.when(trips >= delay, "not_yet"):
                    seen = asm.integer(counters.at(_CLAIMED))
                    with asm.when(seen < self._phase, "taken"):
                        found = Int(asm, seen, pinned=RAX)
                        asm.LOCK_CMPXCHG(counters.at(_CLAIMED), self._phase)
                        asm.emit(TOUCH, found)
                        with asm.when(found == seen, "lost"):
                            yield Share(index * items // slices, (index + 1) * items // slices)
                            asm.MOV(counters.at(_FINISHED), self._phase)
                            asm.JMP(wait.end)
