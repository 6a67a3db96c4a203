"""Where each virtual register is live, and what keeping it in memory would cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jitgen.asm.builder import Declaration
from jitgen.asm.operands import (
    FIRST_VIRTUAL,
    Instruction,
    Label,
    Masked,
    Memory,
    Operand,
    Register,
    Statement,
)

COPIES = frozenset({"MOV", "MOVAPS", "VMOVAPS"})
_LOOP_WEIGHT = 8.0  # assumed iterations of a loop
_RARE_WEIGHT = 2.0**-20


@dataclass(slots=True, eq=False)
class Interval:
    """Statement `i` reads its operands at time `2 * i` and writes at `2 * i + 1`."""

    register: Register
    pinned: int | None = None
    start: int = 0
    end: int = 0
    weight: float = 0.0
    uses: list[int] = field(default_factory=list)
    copy_of: "Interval | None" = None
    physical: int = -1


def registers_in(operands: Sequence[Operand]) -> Iterator[Register]:
    for operand in operands:
        if type(operand) is Register:
            yield operand
        elif type(operand) is Memory:
            if type(operand.base) is Register:
                yield operand.base
            if operand.index is not None:
                yield operand.index
        elif type(operand) is Masked:
            yield from registers_in((operand.operand, operand.mask))


def live_intervals(
    statements: Sequence[Statement], declarations: Sequence[Declaration]
) -> dict[int, Interval]:
    """An interval for each virtual register that is used, by its number."""
    intervals: dict[int, Interval] = {}
    loops = _enclosing_loops(statements)
    skipping: set[object] = set()  # the ends of the rare code around a statement
    for position, statement in enumerate(statements):
        if type(statement) is not Instruction:
            skipping.discard(statement)
            continue
        if statement.mnemonic[0] == "J" and getattr(statement.operands[0], "ends_rare_code", False):
            skipping.add(statement.operands[0])
        weight = _LOOP_WEIGHT ** len(loops[position]) * (_RARE_WEIGHT if skipping else 1)
        for register in registers_in(statement.operands):
            if register.number < FIRST_VIRTUAL:
                continue
            interval = intervals.get(register.number)
            if interval is None:
                declared = declarations[register.number - FIRST_VIRTUAL]
                interval = intervals[register.number] = Interval(declared.register, declared.pinned)
                source = statement.operands[-1]
                if statement.mnemonic in COPIES and type(source) is Register:
                    interval.copy_of = intervals.get(source.number)
            elif interval.uses[-1] == position:
                continue
            interval.uses.append(position)
            interval.weight += weight

    for number, interval in intervals.items():
        declared_at = declarations[number - FIRST_VIRTUAL].position
        first, last = interval.uses[0], interval.uses[-1]
        interval.start, interval.end = 2 * first + 1, max(2 * last, 2 * first + 1)
        # A register from outside a loop carries its value through every iteration.
        for top, _ in loops[first]:
            if top >= declared_at:
                interval.start = min(interval.start, 2 * top)
        for top, bottom in loops[last]:
            if top >= declared_at:
                interval.end = max(interval.end, 2 * bottom + 1)
    return intervals


def _enclosing_loops(statements: Sequence[Statement]) -> list[tuple[tuple[int, int], ...]]:
    """For each statement, the (top, bottom) of the loops around it, found from backward jumps."""
    seen: dict[Label, int] = {}
    bottoms: dict[int, int] = {}
    for position, statement in enumerate(statements):
        if type(statement) is Label:
            seen[statement] = position
        elif type(statement) is Instruction and statement.mnemonic[0] == "J":
            target = statement.operands[0]
            if type(target) is Label and target in seen:
                top = seen[target]
                # Jumping into an earlier loop makes this code part of it.
                for other, bottom in bottoms.items():
                    if other < top <= bottom:
                        bottoms[other] = position
                bottoms[top] = position

    enclosing = []
    current: tuple[tuple[int, int], ...] = ()
    for position in range(len(statements)):
        if position in bottoms:
            current = (*current, (position, bottoms[position]))
        enclosing.append(current)
        while current and current[-1][1] <= position:
            current = current[:-1]
    return enclosing
