"""The finishing pass: a block's buffered sums go through the post-ops and into the result."""

from collections.abc import Sequence
from functools import partial

from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32
from jitgen.isa import CACHE_LINE
from jitgen.kernels.conv.cursors import Cursor, merge_rows, walk
from jitgen.kernels.conv.fusion import Fusion, channel_gaps
from jitgen.kernels.conv.items import Item
from jitgen.simd.loops import Array, spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vectors

STRIP_PIXELS = 64  # of a row that are transposed to channels-first at a time


def finish(item: Item, columns: int) -> None:
    asm, block = item.asm, item.block
    asm.comment("finish the sums")
    sums, arrays = Cursor(block.scratch("buffer"), block.steps("sums_step")), item.outputs()
    extents = block.extents()
    merge_rows(asm, extents, sums, *arrays)
    config = item.pipeline.config

    def finish_pixels(post_ops: Fusion) -> None:
        for pixel_sums, *places in walk(asm, "finished_pixels", extents, sums, *arrays):
            _finish_run(item, post_ops, pixel_sums, places, columns)

    if config.result_last:
        finish_pixels(config.post_ops)
        return
    channel_steps = [view["channel_step"] for view in block.outputs]
    with asm.when(channel_gaps(asm, channel_steps, config.result) == 0):
        finish_pixels(config.post_ops.with_all_varying())
    with asm.otherwise():
        _finish_planes(item, columns, extents, sums, arrays)


def _finish_planes(
    item: Item, columns: int, extents: Sequence[Int], sums: Cursor, arrays: Sequence[Cursor]
) -> None:
    """Transpose strips of pixels, so that each channel is then written as one run."""
    asm, (config, tiling, _) = item.asm, item.pipeline
    pitch, strip = tiling.buffer_pitch, item.block.scratch("strip")
    v = Vectors(asm, F32, Vectors(asm).fitting(min(columns, tiling.format.lanes)).width)
    channel_steps = [view["channel_step"] for view in item.block.outputs]
    strip_bytes = STRIP_PIXELS * config.result.size
    *outer, width = extents
    for first in asm.range(0, columns, v.lanes, "channels"):
        channels = (columns - first).at_most(v.lanes)
        for row_sums, *rows in walk(asm, "finished_rows", outer, sums, *arrays):
            done = asm.integer(0)
            if config.result == item.pipeline.finished and not config.post_ops.graph:
                with asm.when(channels == v.lanes, "short_square"):
                    done.set(width & -v.lanes)
                    _copy_squares(
                        v, Cursor(row_sums, [pitch]), Cursor(rows[0], channel_steps), done
                    )
            for start in asm.range(done, width, STRIP_PIXELS, "strips"):
                count, read = (width - start).at_most(STRIP_PIXELS), start * pitch + row_sums
                for written in asm.range(strip, count * 4 + strip, v.width, "transpose"):
                    square = transposed([v.load(read.at(n * pitch)) for n in range(v.lanes)])
                    for index, values in enumerate(square[:columns]):
                        v.store(written.at(4 * STRIP_PIXELS * index), values)
                    read += v.lanes * pitch
                runs = [
                    Cursor(start * array.steps[-1] + row, [step])
                    for row, array, step in zip(rows, arrays, channel_steps, strict=True)
                ]
                for run, *places in walk(
                    asm, "finished_channels", [channels], Cursor(strip, [4 * STRIP_PIXELS]), *runs
                ):
                    for line in range(strip_bytes, 2 * strip_bytes, CACHE_LINE):
                        asm.PREFETCHT0(places[0].at(line).sized(1))  # the channel's next strip
                    _finish_run(item, config.post_ops, run, places, count)
        asm.ADD(sums.start, v.width)
        for (place, _), step in zip(arrays, channel_steps, strict=True):
            place += asm.integer(step) * v.lanes


def _copy_squares(v: Vectors, sums: Cursor, planes: Cursor, pixels: Int) -> None:
    """Sums that need no finishing go straight to the planes."""
    asm, read, step = v.asm, sums.start.copy(), v.asm.integer(planes.steps[0])
    for square in asm.range(planes.start, pixels * 4 + planes.start, v.width, "squares"):
        rows = []
        for _ in range(v.lanes):
            rows.append(v.load(read.at()))
            read += sums.steps[0]
        written = square.copy()
        for values in transposed(rows):
            v.store(written.at(), values)
            written += step


def _finish_run(
    item: Item, post_ops: Fusion, sums: Int, places: Sequence[Int], count: Integer
) -> None:
    """Finish values that are adjacent in the result, which is the first of the `places`."""
    config, finished = item.pipeline.config, item.pipeline.finished
    result = Array(places[0], config.result)
    interleave = post_ops.interleave if isinstance(count, int) else 1
    for span in spans(Vectors(item.asm, finished), count, interleave=interleave):
        previous = [partial(span.load, result)] * post_ops.graph.accumulates
        values = span.load(Array(sums, finished))
        span.store(result, post_ops.apply(span, values, places[1:], *previous))
