"""Walking boxes of any rank with addresses that move together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer, Source

ENTRY_BYTES = 2 * FIELD_BYTES  # of a list of pixels or taps


class Cursor(NamedTuple):
    """An address or an offset, and how it moves along each axis."""

    start: Int
    steps: Sequence[Source]


def advanced(start: Int, counts: Sequence[Int], steps: Sequence[Source]) -> Int:
    result = start.copy()
    for count, step in zip(counts, steps, strict=True):
        result += count * step
    return result


def walk(
    asm: Assembler, name: str, counts: Sequence[Integer], *cursors: Cursor
) -> Iterator[list[Int]]:
    """Generate a `for` body that runs at each point of a box. It must not move the cursors."""
    here = [cursor.start.copy() for cursor in cursors]
    if not counts:
        yield here
        return
    inner = [Cursor(place, cursor.steps[1:]) for place, cursor in zip(here, cursors, strict=True)]
    steps = [cursor.steps[0] for cursor in cursors]
    if len(counts) == 1:
        steps = [asm.integer(step) if isinstance(step, Memory) else step for step in steps]
    with asm.repeat(counts[0], name):
        yield from walk(asm, name, counts[1:], *inner) if counts[1:] else [here]
        for place, step in zip(here, steps, strict=True):
            place += step


def write_list(asm: Assembler, start: Int, counts: Sequence[Integer], *cursors: Cursor) -> Int:
    """List the cursors at each point of a box, so that one loop serves any rank. Give the end."""
    end = start.copy()
    for places in walk(asm, "listing", counts, *cursors):
        append(asm, end, places)
    return end


def append(asm: Assembler, end: Int, values: Sequence[Int]) -> None:
    """Add an entry to a list, and move its end."""
    for index, value in enumerate(values):
        asm.MOV(end.at(index, FIELD_BYTES), value)
    end += len(values) * FIELD_BYTES


def merge_rows(asm: Assembler, extents: Sequence[Int], *cursors: Cursor) -> None:
    """Lengthen the last of the extents by each outer one whose rows follow on without a gap."""
    *outer, width = extents
    for axis in reversed(range(len(outer))):
        gaps = asm.integer(0)
        for _, steps in cursors:
            gaps.set_if(width * steps[-1] != steps[axis], 1)
        with asm.when(gaps == 0, "separate_rows"):
            width *= outer[axis]
            outer[axis].set(1)


def divided_up(number: Int, divisor: Integer) -> Int:
    """The quotient rounded up, or 0 for a negative number."""
    return (number.at_least(0) + divisor - 1) // divisor
