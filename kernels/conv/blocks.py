"""One block of the output, and its pieces: the boxes of pixels that take the same taps."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES, ArgumentType, layout, offset_of
from jitgen.asm.assembler import Arguments, Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.kernels.conv.arguments import ArrayRecord, Axis, ConvArguments, Phase
from jitgen.kernels.conv.config import ConvConfig
from jitgen.kernels.conv.cursors import Cursor, advanced, append, divided_up


class Segment(NamedTuple):
    """Positions of one phase that take the same taps. A list of them ends with a count of 0."""

    positions: int
    staged: int  # the offsets of the first position
    sums: int
    taps: int
    tap_staged: int  # the offsets of the first tap
    tap_weights: int


class Piece(NamedTuple):
    """A box of pixels in one phase that take the same box of taps."""

    pixels: Sequence[Int]
    staged: Cursor
    sums: Cursor
    taps: Sequence[Int]
    tap_staged: Cursor
    tap_weights: Cursor


class Record:
    """A struct further on in the kernel's arguments, read as `asm.args` is."""

    def __init__(self, asm: Assembler, declared: ArgumentType, offset: int) -> None:
        self._asm, self._declared, self.offset = asm, declared, offset

    def __getitem__(self, field: str) -> Memory:
        return self._asm.argument_address.at(self.offset + offset_of(self._declared, field))

    def __getattr__(self, field: str) -> Int:
        return self._asm.integer(self[field])


class Block:
    """The box of outputs with a given number."""

    def __init__(self, asm: Assembler, config: ConvConfig, number: Int) -> None:
        self.asm = asm
        axes, inputs, kinds = config.rank + 1, 1 + len(config.pre_ops.varies), _records(config)
        offsets = accumulate([layout(kind).size for kind in (ConvArguments, *kinds)])
        records = [Record(asm, kind, offset) for kind, offset in zip(kinds, offsets)]
        self.axes, views = records[:axes], records[axes:]
        self.inputs, self.outputs = views[:inputs], views[inputs:]  # each with its operands
        self.positions: list[Int] = []  # the first along each axis
        for axis in reversed(self.axes):
            number, index = divmod(number, axis.blocks)
            self.positions.insert(0, index * axis["block_positions"])

    def scratch(self, part: str) -> Int:
        return self.asm.args.scratch + self.asm.args[part]

    def steps(self, field: str) -> list[Memory]:
        return [axis[field] for axis in self.axes]

    def scaled_positions(self, field: str) -> list[Int]:
        """The first output along each axis for "phases", or the first input for "stride"."""
        return [position * step for position, step in zip(self.positions, self.steps(field))]

    def extents(self) -> list[Int]:
        """The outputs along each axis."""
        return [_extent(axis, position) for axis, position in zip(self.axes, self.positions)]

    def cursor(self, view: Record, channel: Int, origins: Sequence[Int] = ()) -> Cursor:
        steps = [view[f"step{axis}"] for axis in range(len(self.axes))]
        start = channel * view["channel_step"] + view["address"]
        return Cursor(advanced(start, origins, steps) if origins else start, steps)

    def pieces(self, staged: Int, sums: Int) -> Iterator[Piece]:
        """Generate a `for` body that runs once for each piece of this block."""
        asm = self.asm
        self._list_segments()
        for segments in self._each_segment(self.axes):
            starts = [staged.copy(), sums.copy(), asm.integer(0), asm.integer(0)]
            for start, field in zip(starts, ("staged", "sums", "tap_staged", "tap_weights")):
                for segment in segments:
                    start += segment[field]
            yield Piece(
                [segment.positions for segment in segments],
                Cursor(starts[0], [axis.staged_step * axis["stride"] for axis in self.axes]),
                Cursor(starts[1], [axis.sums_step * axis["phases"] for axis in self.axes]),
                [segment.taps for segment in segments[1:]],
                Cursor(starts[2], self.steps("tap_staged_step")[1:]),
                Cursor(starts[3], self.steps("tap_weights_step")[1:]),
            )

    def _each_segment(self, axes: Sequence[Record]) -> Iterator[list[Arguments]]:
        if not axes:
            yield []
            return
        address = self.asm.args.scratch + axes[0]["segments"]
        segment = Arguments(Segment, address)
        with self.asm.loop("segments") as segments:
            segments.exit_if(segment.positions == 0)
            for later in self._each_segment(axes[1:]):
                yield [segment, *later]
            address += layout(Segment).size

    def _list_segments(self) -> None:
        asm = self.asm
        asm.comment("along each axis, list the runs of positions that take the same taps")
        positions = asm.local(4 * FIELD_BYTES)
        append(asm, asm.address_of(positions), self.positions)
        for index in asm.range(0, len(self.axes), name="axes"):
            address = index * layout(Axis).size + asm.argument_address + self.axes[0].offset
            axis = Arguments(Axis, address)
            position = asm.integer(asm.address_of(positions).at(index, FIELD_BYTES))
            end, extent = asm.args.scratch + axis["segments"], _extent(axis, position)
            for number in asm.range(0, extent.at_most(axis["phases"]), name="phases"):
                count = divided_up(extent - number, axis.phases)
                _list_phase(asm, axis, number, position, count, end)
            asm.MOV(end.at().sized(8), 0)


def arguments_bytes(config: ConvConfig) -> int:
    return sum(layout(kind).size for kind in (ConvArguments, *_records(config)))


def _records(config: ConvConfig) -> list[ArgumentType]:
    arrays = 2 + len(config.pre_ops.varies) + len(config.post_ops.varies)
    return [*[Axis] * (config.rank + 1), *[ArrayRecord] * arrays]


def phase_of(axis: Record | Arguments, number: Int) -> Arguments:
    return Arguments(Phase, number * layout(Phase).size + axis["phase_table"])


def first_tap_offset(axis: Record | Arguments, phase: Arguments) -> Int:
    """From a position's place among the staged pixels to its first tap's."""
    return (phase.window * axis["window"] + phase["place_in_window"]) * axis["staged_step"]


def _extent(axis: Record | Arguments, position: Int) -> Int:
    left = axis.outputs - position * axis["phases"]
    return left.at_most(axis.block_positions * axis["phases"])


def _list_phase(
    asm: Assembler, axis: Arguments, number: Int, position: Int, count: Int, end: Int
) -> None:
    """List the segments of `count` positions, from `position` on."""
    phase, stop = phase_of(axis, number), asm.integer()

    def taps_before(edge: str, place: Int) -> tuple[Int, Int]:
        """The taps of a position that read inputs before an edge, and the first one's distance."""
        distance = asm.integer(axis[edge]) - (position + place) * axis["stride"] - phase["shift"]
        return divided_up(distance, axis.spacing).at_most(phase["taps"]), distance

    first = asm.integer(0)
    with asm.loop("phase_segments") as segments:
        segments.exit_if(first >= count)
        stop.set(count)
        for edge in "lowest", "limit":
            stop_tap, distance = taps_before(edge, first)
            with asm.when(stop_tap > 0, "all_past_edge"):
                crossing = divided_up(distance - (stop_tap - 1) * axis["spacing"], axis.stride)
                stop.set(stop.at_most(first + crossing))
        stop.set(stop.at_least(first + axis["shortest_segment"]).at_most(count))
        first_tap, _ = taps_before("lowest", stop - 1)
        segment = (
            stop - first,
            first * axis["stride"] * axis["staged_step"],
            (first * axis["phases"] + number) * axis["sums_step"],
            stop_tap - first_tap,
            first_tap * axis["tap_staged_step"] + first_tap_offset(axis, phase),
            first_tap * axis["tap_weights_step"] + phase["weights"],
        )
        append(asm, end, segment)
        first.set(stop)
