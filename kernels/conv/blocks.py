"""How a call is described to the kernel, and the loops that walk one block of its output.

Along an axis, output `position * stride + phase` takes only the taps of its phase, and each of
them reads input `position + shift`. So every phase is a small convolution of stride 1.

The kernel's arguments are a `Call`, a `Geometry`, two `Sweep`s, an `Axis` for the batch and for
each spatial axis, and then an `Operand` for each binary post-op. Steps and offsets are in bytes.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.arguments import ArgumentType, layout, offset_of
from jitgen.asm.assembler import Arguments, Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Source

ENTRY_BYTES = 16  # of a list of pixels or taps: two addresses or offsets
SHARE_BYTES = 128  # apart, so that threads do not write one pair of cache lines


class Call(NamedTuple):
    source: int
    target: int
    weights: int
    bias: int
    scales: int
    scratch: int  # this thread's own
    shares: int  # the address of a `Share` for each thread
    threads: int
    member: int  # which share this thread starts with


class Share(NamedTuple):
    """A range of items, each of which is one section of one block. Any thread may take the next."""

    next: int
    stop: int


class Geometry(NamedTuple):
    section_bytes: int  # of packed weights
    source_channel_step: int
    target_channel_step: int
    plane_bytes: int  # of one staged channel, on the planar path
    # Offsets in scratch, which starts with the staged input.
    buffer: int
    strip: int
    pixels: int
    taps: int
    chunks: int


class Sweep(NamedTuple):
    """Nested loops over the memory of an item's input or output, for prefetching it."""

    offset: int
    count0: int = 0
    step0: int = 0
    count1: int = 0
    step1: int = 0
    count2: int = 0
    step2: int = 0
    count3: int = 0
    step3: int = 0
    count4: int = 0
    step4: int = 0


class Axis(NamedTuple):
    inputs: int
    outputs: int
    stride: int
    blocks: int
    block_outputs: int  # a multiple of the stride, or a divisor of it
    block_positions: int
    source_step: int
    target_step: int
    staged_step: int
    sums_step: int  # in the buffer, or in the target where there is none
    # A block is staged as one window of the input, or as one for each tap where they are far apart.
    window: int
    shifts: int  # the address of each window's shift
    segments: int  # the address of the `Segment`s, which follow the shifts
    table_end: int
    tap_staged_step: int  # between the taps of a phase
    tap_weights_step: int


class Segment(NamedTuple):
    """The positions of one phase that take the same taps."""

    phase: int
    first: int
    stop: int
    taps: int = 0
    staged: int = 0  # the offsets of the first tap
    weights: int = 0


class Operand(NamedTuple):
    address: int
    channel_step: int
    step0: int = 0  # along each `Axis`
    step1: int = 0
    step2: int = 0
    step3: int = 0


class Record:
    """A struct further on in the kernel's arguments, read as `asm.args` is."""

    def __init__(self, asm: Assembler, declared: ArgumentType, offset: int) -> None:
        self._asm, self._declared, self._offset = asm, declared, offset

    def __getitem__(self, field: str) -> Memory:
        return self._asm.argument_address.at(self._offset + offset_of(self._declared, field))

    def __getattr__(self, field: str) -> Int:
        return self._asm.integer(self[field])


class Cursor(NamedTuple):
    """An address or an offset, and how it moves along each axis."""

    start: Int
    steps: Sequence[Source]


class Piece(NamedTuple):
    """A box of pixels in one phase that take the same box of taps."""

    pixels: Sequence[Int]
    staged: Cursor
    sums: Cursor
    taps: Sequence[Int]
    tap_staged: Cursor
    tap_weights: Cursor


class Block:
    """The box of outputs with a given number."""

    def __init__(self, asm: Assembler, rank: int, number: Int) -> None:
        self.asm = asm
        self.geometry = Record(asm, Geometry, layout(Call).size)
        first, size = layout(Call).size + layout(Geometry).size, layout(Sweep).size
        self.input_sweep, self.output_sweep = (Record(asm, Sweep, first + n * size) for n in (0, 1))
        first, size = first + 2 * size, layout(Axis).size
        self.axes = [Record(asm, Axis, first + index * size) for index in range(rank + 1)]
        self._operands = first + len(self.axes) * size
        self.origins: list[Int] = []
        for axis in reversed(self.axes):
            number, index = divmod(number, axis.blocks)
            self.origins.insert(0, index * axis["block_outputs"])
        starts = [divmod(origin, axis.stride) for origin, axis in zip(self.origins, self.axes)]
        self.positions = [position for position, _ in starts]
        self._phases = [phase for _, phase in starts]

    def scratch(self, part: str) -> Int:
        return self.asm.args.scratch + self.geometry[part]

    def steps(self, field: str) -> list[Memory]:
        return [axis[field] for axis in self.axes]

    def operand(self, index: int) -> Record:
        return Record(self.asm, Operand, self._operands + index * layout(Operand).size)

    def extents(self) -> list[Int]:
        return [
            (axis.outputs - origin).at_most(axis["block_outputs"])
            for origin, axis in zip(self.origins, self.axes, strict=True)
        ]

    def pieces(self, staged: Int, sums: Int, weights: Int) -> Iterator[Piece]:
        """Generate a `for` body that runs once for each piece of this block."""
        for parts in self._segments(0):
            segments, skipped, counts, phases = zip(*parts, strict=True)
            outputs = [
                skip * axis["stride"] + phase
                for skip, phase, axis in zip(skipped, phases, self.axes, strict=True)
            ]
            staged_steps = self.steps("staged_step")
            first_staged, first_weights = self.asm.integer(0), weights.copy()
            for segment in segments:
                first_staged += segment["staged"]
                first_weights += segment["weights"]
            yield Piece(
                counts,
                Cursor(advanced(staged, skipped, staged_steps), staged_steps),
                Cursor(
                    advanced(sums, outputs, self.steps("sums_step")),
                    [axis.sums_step * axis["stride"] for axis in self.axes],
                ),
                [segment.taps for segment in segments[1:]],
                Cursor(first_staged, self.steps("tap_staged_step")[1:]),
                Cursor(first_weights, self.steps("tap_weights_step")[1:]),
            )

    def _segments(self, index: int) -> Iterator[list[tuple[Arguments, Int, Int, Int]]]:
        """For this axis and the later ones: a segment, and where it meets the block."""
        if index == len(self.axes):
            yield []
            return
        asm, axis, start = self.asm, self.axes[index], self.positions[index]
        size = layout(Segment).size
        for address in asm.range(axis["segments"], axis["table_end"], size, "segments"):
            segment = Arguments(Segment, address)
            phase = segment.phase - self._phases[index]
            skipped = (segment.first - start).at_least(0)
            count = (segment.stop - start).at_most(axis["block_positions"]) - skipped
            with (
                asm.when(count > 0, "outside_block"),
                asm.when(phase >= 0, "earlier_phase"),
                asm.when(phase < axis["block_outputs"], "later_phase"),
            ):
                for later in self._segments(index + 1):
                    yield [(segment, skipped, count, phase), *later]


def advanced(start: Int, counts: Sequence[Int], steps: Sequence[Source]) -> Int:
    result = start.copy()
    for count, step in zip(counts, steps, strict=True):
        result += count * step
    return result


def walk(asm: Assembler, counts: Sequence[Int], *cursors: Cursor) -> Iterator[list[Int]]:
    """Generate a `for` body that runs at each point of a box. It must not move the cursors."""
    here = [cursor.start.copy() for cursor in cursors]
    if not counts:
        yield here
        return
    inner = [Cursor(place, cursor.steps[1:]) for place, cursor in zip(here, cursors, strict=True)]
    steps = [cursor.steps[0] for cursor in cursors]
    with asm.repeat(counts[0], "walk"):
        yield from walk(asm, counts[1:], *inner) if counts[1:] else [here]
        for place, step in zip(here, steps, strict=True):
            place += step


def write_list(asm: Assembler, start: Int, counts: Sequence[Int], *cursors: Cursor) -> Int:
    """List two cursors at each point of a box, so that one loop serves any rank. Give the end."""
    end = start.copy()
    for first, second in walk(asm, counts, *cursors):
        asm.MOV(end.at(0), first)
        asm.MOV(end.at(8), second)
        end += ENTRY_BYTES
    return end
