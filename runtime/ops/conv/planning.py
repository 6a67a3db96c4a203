"""Cutting a call's output into blocks that fit the cache, and describing them to the kernel."""

import math
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from jitgen.arguments import FIELD_BYTES, layout
from jitgen.kernels.conv import convolution
from jitgen.kernels.conv.blocks import ENTRY_BYTES, Axis, Geometry, Segment, Sweep
from jitgen.kernels.conv.config import Path, Shape
from jitgen.kernels.conv.finishing import STRIP_PIXELS
from jitgen.kernels.conv.prefetching import CHUNK_BYTES, MOST_CHUNKS
from jitgen.kernels.conv.staging import ROW_BYTES
from jitgen.kernels.conv.tiles import MAX_TILE_ROWS
from jitgen.kernels.gemm import CACHE_LINE
from jitgen.runtime.machine import arrays, cache
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.ops.conv.geometry import Dimension

SPREAD_BLOCK_BYTES = 2**20  # larger, as neighbouring blocks repeat each other's products

_BLOCK_BYTES = 2**19  # of input and sums: half of L2, beside the weights
_LARGEST_BLOCK_BYTES = 2**21  # allowed where a smaller block would leave the tiles short of rows
_FEWEST_POSITIONS = 48
_SHARED_WORK = 2**15  # vector instructions that are worth a thread
_ROUND_WORK = 2**28  # that a thread does before it returns to Python
_ITEMS_PER_THREAD = 4
_OVERRUN = 16  # pixels that a transposed square may reach past a row's end


class Plan(NamedTuple):
    function: Function
    description: bytes  # the `Geometry` and each `Axis`
    tables: Array  # which the description points into
    scratch_bytes: int  # for each thread
    threads: int
    items: int
    round_items: int


class Cut(NamedTuple):
    """A dimension, and how many of its outputs a block takes."""

    dimension: Dimension
    outputs: int

    @property
    def blocks(self) -> int:
        return -(-self.dimension.outputs // self.outputs)

    @property
    def positions(self) -> int:
        return -(-self.outputs // self.dimension.stride)

    @property
    def window_per_tap(self) -> bool:
        return self.dimension.taps * self.positions < self.positions + self.dimension.reach

    @property
    def window(self) -> int:
        return self.positions + (0 if self.window_per_tap else self.dimension.reach)

    @property
    def staged(self) -> int:
        return self.window * (self.dimension.taps if self.window_per_tap else 1)

    def halved(self) -> "Cut":
        stride = self.dimension.stride
        if self.positions > 1:
            return Cut(self.dimension, -(-self.positions // 2) * stride)
        divisors = (n for n in range(2, math.isqrt(self.outputs) + 1) if self.outputs % n == 0)
        if stride % self.outputs:  # fewer outputs than one stride, so any cut stays within it
            return Cut(self.dimension, -(-self.outputs // 2))
        return Cut(self.dimension, self.outputs // next(divisors, self.outputs))


def plan(shape: Shape, dimensions: Sequence[Dimension], target: Target, threads: int) -> Plan:
    """`dimensions` starts with the batch. Source and result are contiguous in their layouts."""
    config, tiling, packing = shape
    layer = config.layer
    sections = tiling.groups * tiling.sections
    work = _work(shape, dimensions)
    threads = max(1, min(threads, work // _SHARED_WORK))
    wanted = max(work // _ROUND_WORK, _ITEMS_PER_THREAD * threads if threads > 1 else 1)
    cuts = _cuts(shape, dimensions, -(-wanted // sections))
    blocks = math.prod(cut.blocks for cut in cuts)

    inputs, outputs = [d.inputs for d in dimensions], [d.outputs for d in dimensions]
    source_channel_step, source_steps = _array_steps(
        inputs, layer.groups * layer.depth, config.source.size, config.source_last
    )
    target_channel_step, target_steps = _array_steps(
        outputs, layer.groups * layer.columns, config.result.size, config.result_last
    )
    staged_bytes, *staged_steps = _steps([cut.staged for cut in cuts], shape.staged_pitch)
    buffer_bytes, *buffer_steps = _steps([cut.outputs for cut in cuts], tiling.buffer_pitch)
    section_bytes, *tap_steps = _steps([d.taps for d in dimensions], tiling.tap_bytes)
    if tiling.path is Path.SPREAD:
        section_bytes = packing.sections * packing.tap_bytes
        tap_steps = _steps([d.taps for d in dimensions], 4 * tiling.columns)[1:]
    sweeps = [Sweep(0), Sweep(0)]
    if blocks > 1:
        before = sum(d.shift(d.taps - 1) * step for d, step in zip(dimensions, source_steps))
        windows = [min(cut.window, cut.dimension.inputs + cut.dimension.reach) for cut in cuts]
        sweeps = [
            _sweep(before, [tiling.depth, *windows], [source_channel_step, *source_steps]),
            _sweep(
                0,
                [tiling.section, *(cut.outputs for cut in cuts)],
                [target_channel_step, *target_steps],
            ),
        ]
    chunks = sum(math.prod(sweep[1 : 2 * len(cuts) + 2 : 2]) for sweep in sweeps)
    plane_bytes, offsets = _scratch(shape, cuts, staged_bytes, buffer_bytes, chunks)
    if not shape.reads_scratch:
        staged_steps = source_steps
    sums_steps = buffer_steps if shape.buffers else target_steps

    taps = [_taps(shape, *each) for each in zip(cuts, staged_steps, tap_steps, strict=True)]
    parts = [part for each in taps for part in (each.shifts, each.segments)]
    tables = np.array([*chain.from_iterable(parts)], np.int64)
    ends = [
        *accumulate([FIELD_BYTES * len(part) for part in parts], initial=arrays.address(tables))
    ]
    axes = [
        Axis(
            *(cut.dimension.inputs, cut.dimension.outputs, cut.dimension.stride),
            *(cut.blocks, cut.outputs, cut.positions),
            *(source_steps[index], target_steps[index], staged_steps[index], sums_steps[index]),
            cut.window,
            *ends[2 * index : 2 * index + 2],
            *ends[2 * index + 1 : 2 * index + 3],
            taps[index].staged_step,
            taps[index].weights_step,
        )
        for index, cut in enumerate(cuts)
    ]
    geometry = Geometry(
        section_bytes, source_channel_step, target_channel_step, plane_bytes, *offsets[:-1]
    )
    description = [layout(type(record)).pack(*record) for record in (geometry, *sweeps, *axes)]
    items = blocks * sections
    return Plan(
        cache.load(convolution.generate, config, target),
        b"".join(description),
        tables,
        scratch_bytes=offsets[-1],
        threads=min(threads, items),
        items=items,
        round_items=threads * max(1, items * _ROUND_WORK // work),
    )


def _work(shape: Shape, dimensions: Sequence[Dimension]) -> int:
    """Roughly the vector instructions of the whole call."""
    layer = shape.config.layer
    products = layer.depth * math.prod(d.inputs * d.taps for d in dimensions)
    stores = (4 + 16 * len(shape.config.chain)) * math.prod(d.outputs for d in dimensions)
    return 1 + (products + stores) * layer.groups * layer.columns // shape.tiling.format.lanes


def _cuts(shape: Shape, dimensions: Sequence[Dimension], wanted_blocks: int) -> list[Cut]:
    tiling = shape.tiling
    spreads = tiling.path is Path.SPREAD
    in_place = shape.packing.staged_channels * shape.config.source.size * (not shape.stages)
    input_bytes = (
        max(4 * tiling.depth * (tiling.path is Path.PLANAR), shape.staged_pitch)
        + in_place
        + ENTRY_BYTES
    )
    limit = SPREAD_BLOCK_BYTES if spreads else _BLOCK_BYTES
    cuts = [Cut(dimension, dimension.outputs) for dimension in dimensions]
    while True:
        staged = math.prod(cut.staged for cut in cuts)
        size = staged * input_bytes + math.prod(cut.outputs for cut in cuts) * tiling.buffer_pitch
        wants_less = size > limit or math.prod(cut.blocks for cut in cuts) < wanted_blocks
        can_spare = math.prod(cut.positions for cut in cuts) >= 2 * _FEWEST_POSITIONS
        candidates = [index for index, cut in enumerate(cuts) if cut.outputs > 1]
        if not candidates or not (size > _LARGEST_BLOCK_BYTES or (wants_less and can_spare)):
            return cuts
        index = max(
            candidates, key=lambda index: _ease_of_cutting(cuts, index, 1 if spreads else 8)
        )
        cuts[index] = cuts[index].halved()


def _ease_of_cutting(cuts: Sequence[Cut], index: int, row_cost: int) -> tuple[float, int]:
    """Prefer a cut that stages little twice, then an outer one: long rows stream well."""
    cut = cuts[index]
    if cut.positions == 1:
        return 0, -index
    if index == 0:
        return math.inf, 0
    overlap = (
        max(cut.dimension.reach, 1 / 64)
        if index < len(cuts) - 1
        else row_cost * (cut.dimension.reach + 1)
    )
    return cut.positions / overlap, -index


def _steps(extents: Sequence[int], pitch: int) -> list[int]:
    """The bytes of a whole box, and then its step along each axis."""
    return [*accumulate(reversed(extents), int.__mul__, initial=pitch)][::-1]


def _array_steps(
    extents: Sequence[int], channels: int, size: int, channels_last: bool
) -> tuple[int, list[int]]:
    """The step between channels, and along each axis."""
    if channels_last:
        return size, _steps(extents, channels * size)[1:]
    plane, *steps = _steps(extents[1:], size)
    return plane, [channels * plane, *steps]


def _sweep(offset: int, counts: Sequence[int], steps: Sequence[int]) -> Sweep:
    """Loops over a box in chunks. Inner axes that leave only small gaps become one run."""
    loops = sorted(zip(steps, counts, strict=True))
    run = loops[0][0]
    while loops and (loops[0][0] <= max(2 * run, CHUNK_BYTES) or loops[0][1] == 1):
        step, count = loops.pop(0)
        run += step * (count - 1)
    loops = [(CHUNK_BYTES, -(-run // CHUNK_BYTES)), *loops]
    loops += [(0, 1)] * (len(counts) - len(loops))
    return Sweep(offset, *(value for step, count in reversed(loops) for value in (count, step)))


def _scratch(
    shape: Shape, cuts: Sequence[Cut], staged_bytes: int, buffer_bytes: int, chunks: int
) -> tuple[int, list[int]]:
    """The bytes of a staged plane, and where each part of scratch ends."""
    tiling = shape.tiling
    plane, pixels = 0, math.prod(cut.positions for cut in cuts) + MAX_TILE_ROWS
    rows = math.prod(cut.staged for cut in cuts) // cuts[-1].window
    strip = 4 * STRIP_PIXELS * tiling.format.lanes
    staged_bytes += _OVERRUN * shape.staged_pitch
    if tiling.path is Path.SPREAD:
        pixels = math.prod(cut.staged for cut in cuts) + MAX_TILE_ROWS
    if tiling.path is Path.PLANAR:
        # An odd number of lines spreads the planes over the cache's sets.
        plane = CACHE_LINE * (-(-(staged_bytes + 4 * tiling.format.columns) // CACHE_LINE) | 1)
        staged_bytes, strip, pixels = tiling.depth * plane, max(strip, tiling.section * plane), 0
    sizes = [
        staged_bytes if shape.reads_scratch else 0,
        buffer_bytes + _OVERRUN * tiling.buffer_pitch if shape.buffers else 0,
        strip,
        max(pixels * ENTRY_BYTES, rows * ROW_BYTES),
        math.prod(cut.dimension.taps for cut in cuts) * ENTRY_BYTES,
        (chunks + MOST_CHUNKS) * FIELD_BYTES,
    ]
    return plane, [*accumulate(size + -size % CACHE_LINE for size in sizes)]


class _Taps(NamedTuple):
    shifts: list[int]
    segments: list[int]  # the fields of one `Segment` after another
    staged_step: int
    weights_step: int


def _taps(shape: Shape, cut: Cut, staged_step: int, weights_step: int) -> _Taps:
    """Which taps each output along one axis takes, and where their inputs and weights are."""
    dimension = cut.dimension
    shifts = [dimension.shift(tap) for tap in range(dimension.taps)]
    if not shape.reads_scratch:
        windows, places = [], shifts
    elif cut.window_per_tap:
        windows, places = shifts, [tap * cut.window for tap in range(dimension.taps)]
    else:
        windows, places = shifts[-1:], [shift - shifts[-1] for shift in shifts]
    segments = [
        Segment(
            phase, first, stop, len(taps), places[taps[0]] * staged_step, taps[0] * weights_step
        )
        if taps
        else Segment(phase, first, stop, 0, 0, 0)
        for phase, first, stop, taps in dimension.segments(shape.tiling.path is not Path.PLANAR)
    ]
    apart = dimension.tap_period
    step = places[apart] - places[0] if apart < dimension.taps else 0
    fields = [*chain.from_iterable(segments)]
    return _Taps(windows, fields, step * staged_step, apart * weights_step)
