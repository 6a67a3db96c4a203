"""The finishing pass: a block's buffered sums go through the post-ops and into the result."""

from collections.abc import Sequence
from functools import partial

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Integer, Source
from jitgen.dtypes import F32
from jitgen.kernels.conv.blocks import Block, Cursor, advanced, walk
from jitgen.kernels.conv.config import Shape
from jitgen.kernels.gemm.tile import CACHE_LINE
from jitgen.simd.loops import Array, spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vectors

STRIP_PIXELS = 64  # of a row that are turned channels-first at a time


def finish(asm: Assembler, shape: Shape, block: Block, channel: Int, columns: int) -> None:
    """Finish `columns` channels, from `channel` on."""
    asm.comment("finish the sums")
    operands = [block.operand(index) for index in range(len(shape.config.operands_vary))]
    starts = [asm.args.target, *(operand.address for operand in operands)]
    channel_steps = [block.geometry["target_channel_step"], *(o["channel_step"] for o in operands)]
    axes = range(len(block.axes))
    steps = [block.steps("target_step"), *([o[f"step{axis}"] for axis in axes] for o in operands)]
    # The result and each operand move together.
    arrays = [
        Cursor(advanced(start, [channel, *block.origins], [channel_step, *along]), along)
        for start, channel_step, along in zip(starts, channel_steps, steps, strict=True)
    ]
    sums = Cursor(block.scratch("buffer"), block.steps("sums_step"))
    if shape.config.result_last:
        for pixel_sums, *places in walk(asm, block.extents(), sums, *arrays):
            _finish_run(asm, shape, pixel_sums, places, columns)
    else:
        _finish_planes(asm, shape, block, columns, sums, arrays, channel_steps)


def _finish_planes(
    asm: Assembler,
    shape: Shape,
    block: Block,
    columns: int,
    sums: Cursor,
    arrays: Sequence[Cursor],
    channel_steps: Sequence[Source],
) -> None:
    """Transpose strips of pixels, so that each channel is then written as one run."""
    pitch, strip = shape.tiling.buffer_pitch, block.scratch("strip")
    v = Vectors(asm, F32, Vectors(asm).fitting(min(columns, shape.tiling.format.lanes)).width)
    strip_bytes = STRIP_PIXELS * shape.config.result.size
    *outer, width = block.extents()
    for axis in range(len(outer) - 1, 0, -1) if len(arrays) == 1 else ():
        # Whole rows follow each other in the result, so they are finished as one.
        with asm.when(width * shape.config.result.size == arrays[0].steps[axis], "part_rows"):
            width *= outer[axis]
            outer[axis].set(1)
    for first in asm.range(0, columns, v.lanes, "channels"):
        channels = (columns - first).at_most(v.lanes)
        for row_sums, *rows in walk(asm, outer, sums, *arrays):
            for start in asm.range(0, width, STRIP_PIXELS, "strips"):
                count, read = (width - start).at_most(STRIP_PIXELS), start * pitch + row_sums
                for written in asm.range(strip, count * 4 + strip, v.width, "transpose"):
                    square = transposed([v.load(read.at(n * pitch)) for n in range(v.lanes)])
                    for index, values in enumerate(square):
                        v.store(written.at(4 * STRIP_PIXELS * index), values)
                    read += v.lanes * pitch
                runs = [
                    Cursor(start * array.steps[-1] + row, [step])
                    for row, array, step in zip(rows, arrays, channel_steps, strict=True)
                ]
                for run, *places in walk(asm, [channels], Cursor(strip, [4 * STRIP_PIXELS]), *runs):
                    for line in range(strip_bytes, 2 * strip_bytes, CACHE_LINE):
                        asm.PREFETCHT0(places[0].at(line).sized(1))  # the channel's next strip
                    _finish_run(asm, shape, run, places, count)
        asm.ADD(sums.start, v.width)
        for (place, _), step in zip(arrays, channel_steps, strict=True):
            place += asm.integer(step) * v.lanes


def _finish_run(
    asm: Assembler, shape: Shape, sums: Int, places: Sequence[Int], count: Integer
) -> None:
    """Finish values that are adjacent in the result, which is the first of the `places`."""
    config = shape.config
    result = Array(places[0], config.result)
    for span in spans(Vectors(asm, shape.finished), count):
        inputs = [
            partial(span.load, Array(operand))
            if varies
            else partial(span.v.broadcast, operand.at())
            for operand, varies in zip(places[1:], config.operands_vary, strict=True)
        ]
        inputs += [partial(span.load, result)] * config.post_ops.accumulates
        span.store(result, config.post_ops.apply(span.load(Array(sums, shape.finished)), *inputs))
