"""What a thread's scratch holds for one block of a convolution, and where."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from jitgen.isa import CACHE_LINE
from jitgen.kernels.conv import prefetching, staging
from jitgen.kernels.conv.config import Path, round_up
from jitgen.kernels.conv.cursors import ENTRY_BYTES
from jitgen.kernels.conv.finishing import STRIP_PIXELS
from jitgen.kernels.conv.pipeline import Pipeline
from jitgen.kernels.conv.tiles import MAX_TILE_ROWS
from jitgen.runtime.machine.symbols import larger

_OVERRUN = 16  # pixels that a transposed square may reach past a row's end


class BlockExtents(NamedTuple):
    """Along each axis."""

    positions: Sequence[int]
    staged: Sequence[int]  # pixels
    windows: Sequence[int]
    buffered: Sequence[int]  # outputs
    taps: Sequence[int]  # of a phase


def lay_out(
    pipeline: Pipeline, block: BlockExtents, transforms: bool
) -> tuple[dict[str, int], int]:
    """The fields of `ConvArguments` that describe scratch, and its size."""
    config, tiling, _ = pipeline
    positions, staged_pixels = math.prod(block.positions), math.prod(block.staged)
    staged = staged_pixels * pipeline.staged_pitch * pipeline.reads_scratch
    if pipeline.keeps_planes:  # each long run of pixels is staged in whole vectors
        staged += staged // 4
    buffer = (math.prod(block.buffered) + _OVERRUN) * tiling.buffer_pitch * pipeline.buffers
    strip, taps = 4 * STRIP_PIXELS * tiling.format.lanes, math.prod(block.taps)
    plane = points = unscaled_tile = point_inputs = point_products = 0
    if tiling.path is Path.SPREAD:
        positions = larger(positions, staged_pixels)
    elif tiling.path is Path.PLANAR:
        plane = _odd_lines(staged + 4 * (_OVERRUN + tiling.format.columns))
        if config.layer.spreads_planes:
            strip = 4 * tiling.depth * pipeline.packing.format.columns
        staged, strip = pipeline.planes * plane, larger(strip, tiling.section * plane)
    elif transforms:
        method = pipeline.toom_cook
        rows = positions // math.prod([m for m, _ in method.transforms]) + MAX_TILE_ROWS
        point_inputs = _odd_lines(rows * pipeline.left_pitch)
        point_products = _odd_lines(rows * pipeline.products_pitch)
        points, taps = method.points, max(taps, method.tap_groups)
        unscaled_tile = points * pipeline.transformed_pitch * method.in_int16
        strip = max(strip, points * pipeline.between_passes_pitch)

    # The list of pixels first holds the runs that are staged, a weight gradient's outputs included.
    runs = math.prod(block.staged[:-1]) * block.windows[-1]
    runs = runs if config.padding_mode == "zeros" else staged_pixels
    runs = larger(runs, math.prod(block.positions[:-1]))
    runs_bytes = runs * staging.run_bytes(len(config.pre_ops.varies))
    sizes = {
        "staged_end": _OVERRUN * max(pipeline.staged_pitch, CACHE_LINE),
        "buffer": buffer,
        "spare_buffer": buffer if transforms else 0,
        "unscaled_tile": unscaled_tile,
        "point_inputs": points * point_inputs,
        "point_products": points * point_products,
        "strip": strip,
        "pixels": larger((positions + MAX_TILE_ROWS) * ENTRY_BYTES, runs_bytes),
        "taps": taps * ENTRY_BYTES,
        "chunks": prefetching.LIST_BYTES,
    }
    *starts, end = accumulate(round_up(size, CACHE_LINE) for size in (staged, *sizes.values()))
    fields = dict(zip(sizes, starts, strict=True), plane_bytes=plane)
    return fields | {"inputs_point_step": point_inputs, "products_point_step": point_products}, end


def _odd_lines(size: int) -> int:
    """Arrays that are an odd number of lines apart spread over the cache's sets."""
    return round_up(size, 2 * CACHE_LINE) + CACHE_LINE
