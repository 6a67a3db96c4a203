"""Copying the input that one block reads into scratch, in the type and order that tiles want.

Pre-ops are applied on the way, and the padding is added after them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Source
from jitgen.dtypes import U8
from jitgen.kernels.conv.blocks import Record
from jitgen.kernels.conv.config import Path
from jitgen.kernels.conv.cursors import Cursor, append, walk
from jitgen.kernels.conv.items import Item
from jitgen.kernels.conv.trans import Pixel, copy_pixel, unrolled
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vec, Vectors


class StagedRun(NamedTuple):
    """Pixels that are neighbours both in the input and in scratch."""

    pixels: Int
    staged: Int
    places: list[Int]  # of the first pixel: in the input, and then in each pre-op operand


def run_bytes(operands: int) -> int:
    """The size of a listed run."""
    return (3 + operands) * FIELD_BYTES


def stage(item: Item, channels: int) -> None:
    item.asm.comment("stage the input")
    stager, pipeline = _Stager(item, channels), item.pipeline
    if pipeline.tiling.path is Path.PLANAR:
        # Its rows are short, so one sweep is the quickest way to zero all their padding.
        _clear(item.asm, item.asm.args.scratch, item.block.scratch("staged_end"), 64)
        (stager.pixels_to_planes if pipeline.config.source_last else stager.planes_to_planes)()
        return
    (stager.pixels_to_pixels if pipeline.config.source_last else stager.planes_to_pixels)()
    if pipeline.stages_padding:
        stager.clear_between_runs()


def staged_runs(
    item: Item, staged: Int, arrays: Sequence[Cursor], index: int = 0
) -> Iterator[StagedRun]:
    """Generate a `for` body for each run of the block that is not zeros, in order."""
    asm, block, mode = item.asm, item.block, item.pipeline.config.padding_mode
    axis, staged, is_last = block.axes[index], staged.copy(), index == len(block.axes) - 1
    for shift in asm.range(axis["shifts"], axis["shifts_end"], FIELD_BYTES, "windows"):
        start = block.positions[index] * axis["stride"] + shift.at()
        stop, count = (start + axis["window"]).at_most(axis["limit"]), asm.integer(1)
        for place in asm.range(start.at_least(axis["lowest"]), stop, count, "staged_rows"):
            read = _padded_index(place, axis, mode)
            inner = [Cursor(read * steps[0] + first, steps[1:]) for first, steps in arrays]
            row = (place - start) * axis["staged_step"] + staged
            if is_last:
                count.set(stop.at_most(axis["inputs"]) - place)
                count.set_if(read != place, 1)
                yield StagedRun(count, row, [cursor.start for cursor in inner])
            else:
                yield from staged_runs(item, row, inner, index + 1)
        staged += axis.window * axis["staged_step"]


def _padded_index(place: Int, axis: Record, mode: str) -> Int:
    """The input whose value the padding has at this place."""
    if mode == "zeros":
        return place
    index, last = place.copy(), axis.inputs - 1
    if mode == "replicate":
        return index.at_least(0).at_most(last)
    reflects = mode == "reflect"
    index.set_if(place < 0, -place if reflects else place + axis["inputs"])
    index.set_if(place > last, last * 2 - place if reflects else place - axis["inputs"])
    return index


class _Stager:
    """Lists the runs, and then copies them in order.

    A copy may store whole vectors past a run's end, on pixels that are yet to be written.
    """

    def __init__(self, item: Item, channels: int) -> None:
        self.asm, self.block = asm, block = item.asm, item.block
        config, _, tiling = pipeline = item.pipeline
        self.pre_ops, self.lanes, self.pitch = (
            config.pre_ops,
            tiling.format.lanes,
            pipeline.staged_pitch,
        )
        padded = channels + -channels % tiling.lane_group
        self.pixel = Pixel(config.source, tiling.staged, channels, padded, pipeline.precision)
        arrays = [block.cursor(view, item.input_channel) for view in block.inputs]
        self.pixel_steps = [array.steps[-1] for array in arrays]
        self.channel_steps = [view["channel_step"] for view in block.inputs]
        self.end = block.scratch("pixels")
        for run in staged_runs(item, asm.args.scratch + pipeline.products_bytes, arrays):
            append(asm, self.end, [run.pixels, run.staged, *run.places])

    def pixels_to_pixels(self) -> None:
        for run in self._runs():
            arrays = _cursors(run.places, self.pixel_steps)
            staged = Cursor(run.staged, [self.pitch])
            for target, source, *operands in walk(self.asm, [run.pixels], staged, *arrays):
                pixel = self._pixel_with(operands)
                copy_pixel(self.asm, pixel, Array(source, U8), Array(target, U8))

    def planes_to_pixels(self) -> None:
        pixel, v = self.pixel, self._square(self.lanes)
        for first, channels in self._channel_groups(v.lanes):
            for run in self._runs(first):
                target = first * pixel.target.size + run.staged
                for span in spans(v, run.pixels):
                    planes = self._read_several(span, run.places, self.channel_steps, channels)
                    for column, values in enumerate(transposed(planes)):
                        v.store(target.at(column * self.pitch), values, pixel.target)
                    target += v.lanes * self.pitch

    def pixels_to_planes(self) -> None:
        """Pixels past the last whole square go one at a time, with zeros after each."""
        asm, v, plane = self.asm, self._square(8), self.asm.args.plane_bytes
        for run in self._runs():
            for columns, trips in unrolled(run.pixels, v.lanes):
                with asm.repeat(trips, "columns"):
                    target = run.staged.copy()
                    for first, channels in self._channel_groups(v.lanes):
                        span = Span(v.first(channels), first)
                        pixels = self._read_several(span, run.places, self.pixel_steps, columns)
                        for values in transposed(pixels)[:channels]:
                            v.store(target.at(), values)
                            target += plane
                    for place, step in zip(run.places, self.pixel_steps, strict=True):
                        place += asm.integer(step) * columns
                    asm.ADD(run.staged, columns * 4)

    def planes_to_planes(self) -> None:
        asm = self.asm
        # Few stores of 32 bytes split a line.
        v = Vectors(asm, self.pixel.lanes(asm).dtype, min(32, asm.isa.vector_bytes))
        for channel in asm.range(0, self.pixel.channels, name="channels"):
            plane = channel * asm.args["plane_bytes"]
            for run in self._runs(channel):
                staged = Array(run.staged + plane, v.dtype)
                for span in spans(v, run.pixels):
                    v.store(span.place(staged), self._read(span, run.places))

    def clear_between_runs(self) -> None:
        asm, unit = self.asm, self.pitch & -self.pitch
        cleared = asm.args.scratch
        for run in self._runs():
            _clear(asm, cleared, run.staged, unit)
            cleared.set(run.pixels * self.pitch + run.staged)
        _clear(asm, cleared, self.block.scratch("staged_end"), unit)

    def _runs(self, channel: Int | None = None) -> Iterator[StagedRun]:
        """Generate a `for` body for each listed run, whose places may start at a later channel."""
        asm, size = self.asm, run_bytes(len(self.pre_ops.varies))
        offsets = [0 if channel is None else channel * step for step in self.channel_steps]
        for entry in asm.range(self.block.scratch("pixels"), self.end, size, "runs"):
            pixels, staged, *places = (
                asm.integer(entry.at(n)) for n in range(0, size, FIELD_BYTES)
            )
            for place, offset in zip(places, offsets, strict=True):
                place += offset
            yield StagedRun(pixels, staged, places)

    def _pixel_with(self, operands: Sequence[Int]) -> Pixel:
        def apply(span: Span, values: Vec) -> Vec:
            values = self.pre_ops.apply(span, values, operands)
            return span.v.where(span.v.active(), values, 0) if span.v.tail else values

        return self.pixel._replace(pre_ops=apply) if self.pre_ops.graph else self.pixel

    def _read(self, span: Span, places: Sequence[Int]) -> Vec:
        """Values that are ready to be staged, with zeros in the inactive lanes."""
        return self._pixel_with(places[1:]).read(span, Array(places[0], self.pixel.source))

    def _read_several(
        self, span: Span, places: Sequence[Int], steps: Sequence[Source], count: int
    ) -> list[Vec]:
        """The rows of a square, of which all but `count` are zeros."""
        places, rows = [place.copy() for place in places], []
        for _ in range(count):
            rows.append(self._read(span, places))
            for place, step in zip(places, steps, strict=True):
                place += step
        return rows + [span.v.zeros()] * (span.v.lanes - count) if count < span.v.lanes else rows

    def _channel_groups(self, size: int) -> Iterator[tuple[Int, int]]:
        """Generate a `for` body for whole groups and a short one: (first channel, channels)."""
        channels = self.pixel.channels
        whole = channels - channels % size
        for first in self.asm.range(0, whole, size, "channels") if whole else ():
            yield first, size
        if whole < channels:
            yield self.asm.integer(whole), channels - whole

    def _square(self, most: int) -> Vectors:
        """Vectors for transposing: no wider than the channels need."""
        v = self.pixel.lanes(self.asm)
        return Vectors(self.asm, v.dtype, v.fitting(min(self.pixel.channels, most, v.lanes)).width)


def _cursors(places: Sequence[Int], steps: Sequence[Source]) -> list[Cursor]:
    return [Cursor(place, [step]) for place, step in zip(places, steps, strict=True)]


def _clear(asm: Assembler, start: Int, stop: Int, unit: int) -> None:
    """Zero memory whose size is a multiple of `unit`, which is a power of two."""
    unit = min(unit, 128)
    v = Vectors(asm, U8).fitting(min(unit, asm.isa.vector_bytes))
    zeros = v.zeros()
    for address in asm.range(start, stop, unit, "clear"):
        for offset in range(0, unit, v.width):
            v.store(address.at(offset), zeros)
