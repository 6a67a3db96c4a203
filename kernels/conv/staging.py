"""Copying the input that one block reads into scratch, in the type and order that tiles want."""

from collections.abc import Iterator
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.kernels.conv.blocks import Block
from jitgen.kernels.conv.config import Path, Shape
from jitgen.kernels.conv.trans import Pixel, Run, stage_run, unrolled
from jitgen.simd.loops import Array, spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vectors

ROW_BYTES = 24  # of a listed row


class Row(NamedTuple):
    run: Run
    source: Int  # of the first copied pixel
    staged: Int  # of the first pixel, which may be padding


def stage(asm: Assembler, shape: Shape, block: Block, source: Int, channels: int) -> None:
    """Stage `channels` channels, the first of which is at `source` in the first image."""
    asm.comment("stage the input")
    config, _, tiling = shape
    padded = channels + -channels % tiling.lane_group
    pitches = shape.source_pitch, shape.staged_pitch
    pixel = Pixel(config.source, tiling.staged, channels, padded, *pitches, shape.precision)
    staged = asm.args.scratch + shape.products_bytes
    if tiling.path is Path.PLANAR:
        _clear(asm, block)
        (_pixels_to_planes if config.source_last else _planes_to_planes)(asm, pixel, block, source)
    elif config.source_last:
        for row in staged_rows(asm, block, source, staged):
            stage_run(asm, [pixel], row.run, row.source, [row.staged.copy()])
    else:
        rows = _listed_rows(asm, block, source, staged)
        _planes_to_pixels(asm, pixel, block, rows, tiling.format.lanes)


def staged_rows(
    asm: Assembler,
    block: Block,
    source: Int,
    staged: Int,
    index: int = 0,
    misses: Int | None = None,
) -> Iterator[Row]:
    """Generate a `for` body for each staged row. `misses` is nonzero outside the input."""
    axis, staged = block.axes[index], staged.copy()
    for shift in asm.range(axis["shifts"], axis["segments"], 8, "windows"):
        start = block.positions[index] + shift.at()
        if index == len(block.axes) - 1:
            assert misses is not None
            left = (-start).at_least(0).at_most(axis["window"])
            columns = ((axis.inputs - start).at_most(axis["window"]) - left).at_least(0)
            columns.set_if(misses != 0, 0)
            run = Run(left, columns, axis.window - left - columns)
            yield Row(run, (start + left) * axis["source_step"] + source, staged)
            staged += axis.window * axis["staged_step"]
            continue
        for position in asm.range(start, start + axis["window"], name="staged_rows"):
            missed = asm.integer(0 if misses is None else misses)
            missed.set_if(position < 0, 1)
            missed.set_if(position >= axis["inputs"], 1)
            row = position * axis["source_step"] + source
            yield from staged_rows(asm, block, row, staged, index + 1, missed)
            staged += axis["staged_step"]


def _listed_rows(asm: Assembler, block: Block, source: Int, staged: Int) -> tuple[Int, Int]:
    """List the rows that have pixels, for passes that walk them once for every few channels."""
    start = block.scratch("pixels")
    end = start.copy()
    for row in staged_rows(asm, block, source, staged):
        with asm.when(row.run.columns > 0, "padding"):
            first = row.run.left * block.axes[-1]["staged_step"] + row.staged
            for index, value in enumerate((row.source, first, row.run.columns)):
                asm.MOV(end.at(index, 8), value)
            end += ROW_BYTES
    return start, end


def _each_row(
    asm: Assembler, rows: tuple[Int, Int], source_offset: Int, staged_offset: Int
) -> Iterator[tuple[Int, Int, Int]]:
    """Generate a `for` body for each listed row: (source, staged pixels, their count)."""
    for entry in asm.range(*rows, ROW_BYTES, "rows"):
        yield source_offset + entry.at(0), staged_offset + entry.at(8), asm.integer(entry.at(16))


def _channel_groups(asm: Assembler, channels: int, size: int) -> Iterator[tuple[Int, int]]:
    """Generate a `for` body for whole groups and for a short one: (first channel, channels)."""
    whole = channels - channels % size
    for first in asm.range(0, whole, size, "channels") if whole else ():
        yield first, size
    if whole < channels:
        yield asm.integer(whole), channels - whole


def _square(asm: Assembler, pixel: Pixel, most: int) -> Vectors:
    """Vectors for transposing: no wider than the channels need."""
    v = pixel.lanes(asm)
    return Vectors(asm, v.dtype, v.fitting(min(pixel.channels, most, v.lanes)).width)


def _planes_to_pixels(
    asm: Assembler, pixel: Pixel, block: Block, rows: tuple[Int, Int], most: int
) -> None:
    """Whole squares are stored. What spills over lands on padding, or on a row yet to be staged."""
    v, plane = _square(asm, pixel, most), block.geometry.source_channel_step
    for first, channels in _channel_groups(asm, pixel.channels, v.lanes):
        for row, target, columns in _each_row(asm, rows, first * plane, first * pixel.target.size):
            for span in spans(v, columns):
                address, planes = asm.address_of(span.place(Array(row, pixel.source))), []
                for _ in range(channels):
                    planes.append(pixel.read(span.v, address.at()))
                    address += plane
                planes += [v.zeros()] * (v.lanes - channels) if channels < v.lanes else []
                for column, values in enumerate(transposed(planes)):
                    v.store(target.at(column * pixel.target_pitch), values, pixel.target)
                target += v.lanes * pixel.target_pitch


def _pixels_to_planes(asm: Assembler, pixel: Pixel, block: Block, source: Int) -> None:
    """Pixels past the last whole square go one at a time, with zeros after each."""
    v, plane = _square(asm, pixel, 8), block.geometry.plane_bytes
    for row in staged_rows(asm, block, source, asm.args.scratch):
        read, written = row.source.copy(), row.run.left * 4 + row.staged
        for columns, trips in unrolled(row.run.columns, v.lanes):
            with asm.repeat(trips, "columns"):
                target = written.copy()
                for first, channels in _channel_groups(asm, pixel.channels, v.lanes):
                    loaded, place = v.first(channels), read.at(first, pixel.source.size)
                    pixels = [
                        pixel.read(loaded, place + column * pixel.source_pitch)
                        for column in range(columns)
                    ]
                    pixels += [v.zeros()] * (v.lanes - columns) if columns < v.lanes else []
                    for values in transposed(pixels)[:channels]:
                        v.store(target.at(), values)
                        target += plane
                read += columns * pixel.source_pitch
                written += columns * 4


def _planes_to_planes(asm: Assembler, pixel: Pixel, block: Block, source: Int) -> None:
    v = Vectors(
        asm, pixel.lanes(asm).dtype, min(32, asm.isa.vector_bytes)
    )  # few stores split a line
    rows, source_plane, staged_plane = (
        _listed_rows(asm, block, source, asm.args.scratch),
        asm.integer(0),
        asm.integer(0),
    )
    with asm.repeat(pixel.channels, "channels"):
        for row, target, columns in _each_row(asm, rows, source_plane, staged_plane):
            for span in spans(v, columns):
                values = pixel.read(span.v, span.place(Array(row, pixel.source)))
                v.store(span.place(Array(target, v.dtype)), values)  # a tail's zeros do no harm
        source_plane += block.geometry["source_channel_step"]
        staged_plane += block.geometry["plane_bytes"]


def _clear(asm: Assembler, block: Block) -> None:
    """Only the planar path reads padding. Its rows are short, so one sweep zeroes them all."""
    v = Vectors(asm)
    zeros = v.zeros()
    for address in asm.range(asm.args["scratch"], block.scratch("buffer"), 64, "clear"):
        for offset in range(0, 64, v.width):
            v.store(address.at(offset), zeros)
