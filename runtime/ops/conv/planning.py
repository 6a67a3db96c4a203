"""Describing a call's blocks, taps and scratch to the kernel."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES, layout
from jitgen.kernels.conv import convolution
from jitgen.kernels.conv.blocks import ENTRY_BYTES, Axis, Geometry, Segment, Sweep
from jitgen.kernels.conv.config import Path, Shape
from jitgen.kernels.conv.finishing import STRIP_PIXELS
from jitgen.kernels.conv.prefetching import CHUNK_BYTES, MOST_CHUNKS
from jitgen.kernels.conv.staging import ROW_BYTES
from jitgen.kernels.conv.tiles import MAX_TILE_ROWS
from jitgen.kernels.gemm.tile import CACHE_LINE
from jitgen.runtime.machine import arrays, cache
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.conv import blocking
from jitgen.runtime.ops.conv.blocking import Cut
from jitgen.runtime.ops.conv.geometry import Dimension

_SHARED_WORK = 2**15  # vector instructions that are worth a thread
_ROUND_WORK = 2**27  # that a thread does before it returns to Python
_PIXEL_WORK = 16  # of finding and staging one pixel of a block
_ITEMS_PER_THREAD = 4
_OVERRUN = 16  # pixels that a transposed square may reach past a row's end


class Plan(NamedTuple):
    function: Function
    description: bytes  # the `Geometry`, the `Sweep`s and each `Axis`
    tables: list[Array]  # which the description points into
    scratch_bytes: int  # for each thread
    threads: int
    items: int
    round_items: int


class _Box(NamedTuple):
    """Contiguous memory: its bytes, and the step along each axis and between channels."""

    size: int
    steps: list[int]
    channel_step: int = 0


class _Steps(NamedTuple):
    """One axis's step through each kind of memory."""

    source: int
    target: int
    staged: int
    sums: int
    weights: int


def plan(shape: Shape, dimensions: Sequence[Dimension], target: Target, threads: int) -> Plan:
    """`dimensions` starts with the batch. Source and result are contiguous in their layouts."""
    sections, work = shape.tiling.groups * shape.tiling.sections, _work(shape, dimensions)
    threads = max(1, min(threads, work // _SHARED_WORK))
    wanted_items = max(work // _ROUND_WORK, _ITEMS_PER_THREAD * threads if threads > 1 else 1)
    cuts = blocking.cut(shape, dimensions, -(-wanted_items // sections))
    items = sections * math.prod(cut.blocks for cut in cuts)
    work += items * _PIXEL_WORK * math.prod(cut.staged for cut in cuts)  # much, for a long kernel
    description, tables, scratch_bytes = _describe(shape, cuts)
    return Plan(
        cache.load(convolution.generate, shape.config, target),
        description,
        tables,
        scratch_bytes,
        threads=min(threads, items),
        items=items,
        round_items=threads * max(1, items * _ROUND_WORK // work),
    )


def _work(shape: Shape, dimensions: Sequence[Dimension]) -> int:
    """Roughly the vector instructions of the whole call."""
    layer = shape.config.layer
    planar = shape.tiling.path is Path.PLANAR  # which multiplies the padding too
    positions = [-(-d.outputs // d.stride) if planar else d.inputs for d in dimensions]
    products = layer.depth * math.prod(positions) * math.prod(d.taps for d in dimensions)
    stores = (4 + shape.config.post_ops.cost) * math.prod(d.outputs for d in dimensions)
    return 1 + (products + stores) * layer.groups * layer.columns // shape.tiling.format.lanes


def _describe(shape: Shape, cuts: Sequence[Cut]) -> tuple[bytes, list[Array], int]:
    """The kernel's records, the tables that they point into, and the bytes of scratch."""
    config, tiling, packing = shape
    groups, depth, columns = config.layer[:3]
    inputs, outputs, taps, *_ = zip(*(cut.dimension for cut in cuts), strict=True)
    source = _array(inputs, groups * depth, config.source.size, config.source_last)
    target = _array(outputs, groups * columns, config.result.size, config.result_last)
    staged = _box([cut.staged for cut in cuts], shape.staged_pitch)
    buffer = _box([cut.outputs for cut in cuts], tiling.buffer_pitch)
    if tiling.path is Path.SPREAD:  # its taps pick from a pixel's products
        weights = _box(taps, 4 * columns)._replace(size=packing.sections * packing.tap_bytes)
    else:
        weights = _box(taps, tiling.tap_bytes)
    read, sums = staged if shape.reads_scratch else source, buffer if shape.buffers else target
    steps = map(_Steps, *(box.steps for box in (source, target, read, sums, weights)))
    axes = [_axis(shape, cut, step) for cut, step in zip(cuts, steps, strict=True)]

    sweeps = [Sweep(0), Sweep(0)]
    if any(cut.blocks > 1 for cut in cuts):
        shifts = [cut.dimension.shift(cut.dimension.taps - 1) for cut in cuts]
        before = sum(shift * step for shift, step in zip(shifts, source.steps, strict=True))
        sweeps = [
            _sweep(source, before, tiling.depth, [cut.window for cut in cuts]),
            _sweep(target, 0, tiling.section, [cut.outputs for cut in cuts]),
        ]
    chunks = sum(math.prod(sweep[1 : 2 * len(cuts) + 2 : 2]) for sweep in sweeps)
    plane_bytes, (*offsets, scratch_bytes) = _scratch(shape, cuts, staged.size, buffer.size, chunks)
    geometry = Geometry(
        weights.size, source.channel_step, target.channel_step, plane_bytes, *offsets
    )
    records = geometry, *sweeps, *(axis for axis, _ in axes)
    description = b"".join([layout(type(record)).pack(*record) for record in records])
    return description, [table for _, table in axes], scratch_bytes


def _box(extents: Sequence[int], pitch: int) -> _Box:
    size, *steps = [*accumulate(reversed(extents), int.__mul__, initial=pitch)][::-1]
    return _Box(size, steps)


def _array(extents: Sequence[int], channels: int, itemsize: int, channels_last: bool) -> _Box:
    if channels_last:
        return _box(extents, channels * itemsize)._replace(channel_step=itemsize)
    size, (image, plane, *steps), _ = _box([extents[0], channels, *extents[1:]], itemsize)
    return _Box(size, [image, *steps], plane)


def _axis(shape: Shape, cut: Cut, steps: _Steps) -> tuple[Axis, Array]:
    """An axis, and its table: where each staged window starts, and then the segments."""
    dimension = cut.dimension
    shifts = [dimension.shift(tap) for tap in range(dimension.taps)]
    if not shape.reads_scratch:
        windows, places = [], shifts
    elif cut.window_per_tap:
        windows, places = shifts, [tap * cut.window for tap in range(dimension.taps)]
    else:
        windows, places = shifts[-1:], [shift - shifts[-1] for shift in shifts]
    segments = [
        Segment(*where, len(taps), places[taps[0]] * steps.staged, taps[0] * steps.weights)
        if taps
        else Segment(*where)
        for where, taps in dimension.segments(skip_padding=shape.tiling.path is not Path.PLANAR)
    ]
    table = np.array([*windows, *chain.from_iterable(segments)], np.int64)
    start = arrays.address(table)
    period = dimension.tap_period if dimension.tap_period < dimension.taps else 0
    axis = Axis(
        inputs=dimension.inputs,
        outputs=dimension.outputs,
        stride=dimension.stride,
        blocks=cut.blocks,
        block_outputs=cut.outputs,
        block_positions=cut.positions,
        source_step=steps.source,
        target_step=steps.target,
        staged_step=steps.staged,
        sums_step=steps.sums,
        window=cut.window,
        shifts=start,
        segments=start + FIELD_BYTES * len(windows),
        table_end=start + table.nbytes,
        tap_staged_step=(places[period] - places[0]) * steps.staged,
        tap_weights_step=period * steps.weights,
    )
    return axis, table


def _sweep(array: _Box, offset: int, channels: int, extents: Sequence[int]) -> Sweep:
    """Loops over part of an array in chunks. Inner axes that leave small gaps become one run."""
    loops = sorted([(array.channel_step, channels), *zip(array.steps, extents, strict=True)])
    run = loops[0][0]
    while loops and (loops[0][0] <= max(2 * run, CHUNK_BYTES) or loops[0][1] == 1):
        step, count = loops.pop(0)
        run += step * (count - 1)
    loops = [(CHUNK_BYTES, -(-run // CHUNK_BYTES)), *loops]
    loops += [(0, 1)] * (1 + len(extents) - len(loops))
    return Sweep(offset, *(value for step, count in reversed(loops) for value in (count, step)))


def _scratch(
    shape: Shape, cuts: Sequence[Cut], staged_bytes: int, buffer_bytes: int, chunks: int
) -> tuple[int, list[int]]:
    """The bytes of a staged plane, and where each part of scratch ends."""
    tiling, plane = shape.tiling, 0
    staged_pixels = staged_bytes // shape.staged_pitch
    pixels = math.prod(cut.positions for cut in cuts)
    strip = 4 * STRIP_PIXELS * tiling.format.lanes
    staged_bytes += _OVERRUN * shape.staged_pitch
    if tiling.path is Path.SPREAD:
        pixels = staged_pixels
    elif tiling.path is Path.PLANAR:
        # An odd number of lines spreads the planes over the cache's sets.
        plane = CACHE_LINE * (-(-(staged_bytes + 4 * tiling.format.columns) // CACHE_LINE) | 1)
        staged_bytes, strip, pixels = tiling.depth * plane, max(strip, tiling.section * plane), 0
    sizes = [
        staged_bytes if shape.reads_scratch else 0,
        buffer_bytes + _OVERRUN * tiling.buffer_pitch if shape.buffers else 0,
        strip,
        max((pixels + MAX_TILE_ROWS) * ENTRY_BYTES, staged_pixels // cuts[-1].window * ROW_BYTES),
        math.prod(cut.dimension.taps for cut in cuts) * ENTRY_BYTES,
        (chunks + MOST_CHUNKS) * FIELD_BYTES,
    ]
    return plane, [*accumulate(size + -size % CACHE_LINE for size in sizes)]
