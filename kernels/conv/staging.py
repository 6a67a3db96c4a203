"""Copying the input that one block reads into scratch, in the type and order that tiles want.

Pre-ops are applied on the way, and the padding is added after them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Source
from jitgen.dtypes import F32, U8
from jitgen.kernels.conv.blocks import Record
from jitgen.kernels.conv.config import Path, round_up
from jitgen.kernels.conv.cursors import Cursor, append, merge_rows, walk
from jitgen.kernels.conv.fusion import Fusion, channel_gaps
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


def stage(item: Item) -> None:
    asm, block, pipeline = item.asm, item.block, item.pipeline
    asm.comment("stage the input")
    config, _, tiling = pipeline
    arrays = [block.cursor(view, item.input_channel) for view in block.inputs]
    runs = staged_runs(item, asm.args.scratch + pipeline.products_bytes, arrays)
    stager = Stager(item, block.inputs, runs, config.pre_ops, pipeline.staged_pitch)
    if tiling.path is Path.PLANAR:
        stager.clear_planes()
        copy = stager.pixels_to_planes if config.source_last else stager.planes_to_planes
    else:
        copy = stager.pixels_to_pixels if config.source_last else stager.planes_to_pixels
    for channels in item.widths() if tiling.path is Path.DEPTHWISE else [tiling.input_channels]:
        padded = round_up(channels, tiling.lane_group)
        copy(Pixel(config.source, tiling.staged, channels, padded, pipeline.precision))
    if pipeline.stages_padding and tiling.path is not Path.PLANAR:
        stager.clear_between_runs(asm.args.scratch, block.scratch("staged_end"))


def stage_gradient(item: Item) -> None:
    """Fill the buffer from the array of the result's shape, with zeros past its edges."""
    asm, block, (config, tiling, _) = item.asm, item.block, item.pipeline
    asm.comment("stage the output's gradient")
    cursors = Cursor(block.scratch("buffer"), block.steps("sums_step")), *item.outputs()
    extents = block.extents()
    merge_rows(asm, extents, *cursors)
    rows = walk(asm, "gradient_rows", extents[:-1], *cursors)
    runs = (StagedRun(extents[-1], staged, places) for staged, *places in rows)
    stager = Stager(item, block.outputs, runs, Fusion(), tiling.buffer_pitch)
    copy = stager.pixels_to_pixels if config.result_last else stager.planes_to_pixels
    for columns in item.widths():
        copy(Pixel(config.result, F32, columns, round_up(columns, tiling.format.lanes)))
    stager.clear_between_runs(block.scratch("buffer"), block.scratch("spare_buffer"))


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


class Stager:
    """Lists the runs, and then copies them in order.

    A copy may store whole vectors past a run's end, on pixels that are yet to be written.
    """

    def __init__(
        self,
        item: Item,
        views: Sequence[Record],
        runs: Iterable[StagedRun],
        pre_ops: Fusion,
        pitch: int,
    ) -> None:
        self.asm, self.block, self.pre_ops, self.pitch = item.asm, item.block, pre_ops, pitch
        self.lanes = item.pipeline.packing.format.lanes
        self.pixel_steps = [view[f"step{len(self.block.axes) - 1}"] for view in views]
        self.channel_steps = [view["channel_step"] for view in views]
        self.end = self.block.scratch("pixels")
        for run in runs:
            append(self.asm, self.end, [run.pixels, run.staged, *run.places])

    def pixels_to_pixels(self, pixel: Pixel, pre_ops: Fusion | None = None) -> None:
        for run in self.runs():
            arrays = _cursors(run.places, self.pixel_steps)
            staged = Cursor(run.staged, [self.pitch])
            for target, source, *operands in walk(
                self.asm, "staged_pixels", [run.pixels], staged, *arrays
            ):
                fused = _with_pre_ops(pixel, pre_ops or self.pre_ops, operands)
                copy_pixel(self.asm, fused, Array(source, U8), Array(target, U8))

    def planes_to_pixels(self, pixel: Pixel) -> None:
        with self.asm.when(channel_gaps(self.asm, self.channel_steps, pixel.source) == 0):
            self.pixels_to_pixels(pixel, self.pre_ops.with_all_varying())
        with self.asm.otherwise():
            self._transpose_planes(pixel)

    def _transpose_planes(self, pixel: Pixel) -> None:
        v = self._square(pixel, self.lanes)
        for first, channels in channel_groups(self.asm, pixel.channels, v.lanes):
            for run in self.runs(first):
                target = first * pixel.target.size + run.staged
                for span in spans(v, run.pixels):
                    planes = self._read_several(
                        pixel, span, run.places, self.channel_steps, channels
                    )
                    for column, values in enumerate(transposed(planes)):
                        v.store(target.at(column * self.pitch), values, pixel.target)
                    target += v.lanes * self.pitch

    def pixels_to_planes(self, pixel: Pixel) -> None:
        """Pixels past the last whole square go one at a time, with zeros after each."""
        asm, v, plane = self.asm, self._square(pixel, 8), self.asm.args.plane_bytes
        for run in self.runs():
            for columns, trips in unrolled(run.pixels, v.lanes):
                with asm.repeat(trips, "columns"):
                    target = run.staged.copy()
                    for first, channels in channel_groups(self.asm, pixel.channels, v.lanes):
                        span = Span(v.first(channels), first)
                        pixels = self._read_several(
                            pixel, span, run.places, self.pixel_steps, columns
                        )
                        for values in transposed(pixels)[:channels]:
                            v.store(target.at(), values)
                            target += plane
                    for place, step in zip(run.places, self.pixel_steps, strict=True):
                        place += asm.integer(step) * columns
                    asm.ADD(run.staged, columns * 4)

    def planes_to_planes(self, pixel: Pixel) -> None:
        asm = self.asm
        # Few stores of 32 bytes split a line.
        v = Vectors(asm, pixel.lanes(asm).dtype, min(32, asm.isa.vector_bytes))
        for channel in asm.range(0, pixel.channels, name="channels"):
            plane = channel * asm.args["plane_bytes"]
            for run in self.runs(channel):
                staged = Array(run.staged + plane, v.dtype)
                for span in spans(v, run.pixels):
                    v.store(span.place(staged), self._read(pixel, span, run.places))

    def clear_between_runs(self, start: Int, stop: Int) -> None:
        asm, unit, cleared = self.asm, self.pitch & -self.pitch, start.copy()
        for run in self.runs():
            clear(asm, cleared, run.staged, unit)
            cleared.set(run.pixels * self.pitch + run.staged)
        clear(asm, cleared, stop, unit)

    def clear_planes(self) -> None:
        """Their rows are short, so if there is any padding, it is quickest to zero everything."""
        asm, batch = self.asm, self.block.axes[0]
        padding = batch.window * batch["staged_step"]
        for run in self.runs():
            padding -= run.pixels * self.pitch
        with asm.when(padding != 0, "no_padding"):
            clear(asm, asm.args.scratch, self.block.scratch("staged_end"), 64)

    def runs(self, channel: Int | None = None) -> Iterator[StagedRun]:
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

    def _read(self, pixel: Pixel, span: Span, places: Sequence[Int]) -> Vec:
        """Values that are ready to be staged, with zeros in the inactive lanes."""
        fused = _with_pre_ops(pixel, self.pre_ops, places[1:])
        return fused.read(span, Array(places[0], pixel.source))

    def _read_several(
        self, pixel: Pixel, span: Span, places: Sequence[Int], steps: Sequence[Source], count: int
    ) -> list[Vec]:
        """The rows of a square, of which all but `count` are zeros."""
        places, rows = [place.copy() for place in places], []
        for _ in range(count):
            rows.append(self._read(pixel, span, places))
            for place, step in zip(places, steps, strict=True):
                place += step
        return rows + [span.v.zeros()] * (span.v.lanes - count) if count < span.v.lanes else rows

    def _square(self, pixel: Pixel, most: int) -> Vectors:
        """Vectors for transposing: no wider than the channels need."""
        v = pixel.lanes(self.asm)
        return Vectors(self.asm, v.dtype, v.fitting(min(pixel.block, most, v.lanes)).width)


def channel_groups(asm: Assembler, channels: int, size: int) -> Iterator[tuple[Int, int]]:
    """Generate a `for` body for whole groups and a short one: (first channel, channels)."""
    whole = channels - channels % size
    for first in asm.range(0, whole, size, "channels") if whole else ():
        yield first, size
    if whole < channels:
        yield asm.integer(whole), channels - whole


def _with_pre_ops(pixel: Pixel, pre_ops: Fusion, operands: Sequence[Int]) -> Pixel:
    def apply(span: Span, values: Vec) -> Vec:
        values = pre_ops.apply(span, values, operands)
        return span.v.where(span.v.active(), values, 0) if span.v.tail else values

    return pixel._replace(pre_ops=apply) if pre_ops.graph else pixel


def _cursors(places: Sequence[Int], steps: Sequence[Source]) -> list[Cursor]:
    return [Cursor(place, [step]) for place, step in zip(places, steps, strict=True)]


def clear(asm: Assembler, start: Int, stop: Int, unit: int) -> None:
    """Zero memory whose size is a multiple of `unit`, which is a power of two."""
    unit = min(unit, 128)
    v = Vectors(asm, U8).fitting(min(unit, asm.isa.vector_bytes))
    zeros = v.zeros()
    for address in asm.range(start, stop, unit, "clear"):
        for offset in range(0, unit, v.width):
            v.store(address.at(offset), zeros)
