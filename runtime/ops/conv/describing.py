"""Describing a call's blocks and scratch to a convolution kernel.

A `Describer` holds all that a layer fixes. What is left for a call is integer arithmetic.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES, layout
from jitgen.kernels.conv import prefetching, staging
from jitgen.kernels.conv.arguments import COUNTER_BYTES, ArrayRecord, Axis, Phase
from jitgen.kernels.conv.blocks import Segment
from jitgen.kernels.conv.config import ConvConfig, Path, pipeline_for, round_up
from jitgen.kernels.conv.cursors import ENTRY_BYTES
from jitgen.kernels.conv.finishing import STRIP_PIXELS
from jitgen.kernels.conv.tiles import MAX_TILE_ROWS
from jitgen.kernels.conv.transforms import Transform
from jitgen.kernels.gemm.tile import CACHE_LINE
from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.steps import View
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.conv import algorithms, blocking
from jitgen.runtime.ops.conv.blocking import AxisRule, BlockRule, Cut
from jitgen.runtime.ops.conv.geometry import Dimension
from jitgen.runtime.ops.conv.weights import Addresses, WeightLayout

_ELEMENT_COST = 8  # of one instruction on one element, outside the tiles
_OVERRUN = 16  # pixels that a transposed square may reach past a row's end
_ENOUGH_PIXELS = 24  # of a border piece, for its tiles to be nearly full


class Description(NamedTuple):
    arguments: list[int]  # from `ConvArguments.weights` on, and then the records
    scratch_bytes: int  # for each thread
    items: int


class _Tables(NamedTuple):
    """The fields of an `Axis` that no image changes, which are its last."""

    phases: int
    stride: int
    spacing: int
    tap_weights_step: int
    phase_table: int
    shifts: int
    shifts_end: int
    tap_groups: int
    input_phases: int


class Describer:
    def __init__(self, config: ConvConfig, dimensions: Sequence[Dimension], target: Target) -> None:
        self.config, self.dimensions, self.target = config, dimensions, target
        self.pipeline = pipeline = pipeline_for(config, target.isa)
        self.weights = WeightLayout(pipeline, dimensions, target)
        self._direct_rule = self._toom_cook_rule = blocking.direct_rule(
            pipeline, dimensions, target.isa
        )
        transforms = [Transform()] * (config.rank + 1)
        if method := config.layer.toom_cook:
            self._toom_cook_rule = blocking.toom_cook_rule(pipeline, self._direct_rule, target.isa)
            transforms[1:] = method.transforms
        _, tap_steps = _box([1, *(d.taps for d in dimensions)], self.weights.tap_step)
        self._trips = self.weights.trips()
        self._kept: list[arrays.Array] = []  # the tables that the axes point into
        self._tables = [*map(self._tabulate, self._direct_rule.axes, transforms, tap_steps)]

    def _result(self, views: Sequence[View]) -> View:
        return views[1 + len(self.config.pre_ops.varies)]

    def describe(
        self, views: Sequence[View], places: Addresses, members: int, transforms: bool
    ) -> Description:
        """For `members` threads, by Toom-Cook if it `transforms`."""
        pipeline, tiling = self.pipeline, self.pipeline.tiling
        inputs, outputs = views[0].shape[:-1], self._result(views).shape[:-1]
        sections = tiling.groups * tiling.sections
        rule = self._toom_cook_rule if transforms else self._direct_rule
        cuts = rule.cut(outputs, members, sections)
        windows = [axis.window(cut.positions) for axis, cut in zip(rule.axes, cuts)]
        staged = [axis.windows * window for axis, window in zip(rule.axes, windows)]
        buffered = [axis.dimension.phases * cut.positions for axis, cut in zip(rule.axes, cuts)]
        if not transforms:
            buffered = [*map(smaller, buffered, outputs)]
        _, staged_steps = _box(staged, pipeline.staged_pitch)
        buffer_bytes, sums_steps = _box(buffered, tiling.buffer_pitch)
        if not pipeline.reads_scratch:
            staged_steps = [*views[0].strides]
        if not pipeline.buffers:
            sums_steps = [*self._result(views).strides]

        positions = math.prod([cut.positions for cut in cuts])
        *sizes, offsets = self._scratch(rule, cuts, staged, buffer_bytes, transforms)
        records, end = list[int](), offsets.pop()
        for index, (axis, cut, size) in enumerate(zip(rule.axes, cuts, inputs)):
            d, has_mode = axis.dimension, self.config.padding_mode != "zeros"
            is_sparse = axis.windows > 1 and pipeline.reads_scratch
            records += Axis(
                size,
                outputs[index],
                *cut,
                staged_steps[index],
                sums_steps[index],
                windows[index],
                staged_steps[index] * (d.tap_period * windows[index] if is_sparse else d.spacing),
                end,
                self._shortest_segment(index, size, cut, positions),
                -d.before * has_mode,
                size + d.after * has_mode,
                *self._tables[index],
            )
            segments = smaller(buffered[index], d.phases * (2 * d.phase_taps + 1)) + 1
            end += segments * layout(Segment).size
        for view in views:
            records += ArrayRecord(view.address, view.strides[-1], *view.strides[:-1])
        blocks = math.prod([cut.blocks for cut in cuts])
        plane_bytes, *point_steps = sizes
        arguments = [
            *(places.packed, places.bias, places.scales, self.weights.panel_bytes, plane_bytes),
            blocks - 1,
            places.transformed if transforms else 0,
            *(self.weights.transformed_section_bytes, arrays.address(self._trips)),
            *(*point_steps, *offsets, *records),
        ]
        return Description(arguments, round_up(end, COUNTER_BYTES), sections * blocks)

    def _tabulate(self, axis: AxisRule, transform: Transform, tap_step: int) -> _Tables:
        d, is_sparse = axis.dimension, axis.windows > 1
        origin, phases = d.shift(0) if self.pipeline.reads_scratch else 0, list[int]()
        for taps in d.taps_by_phase():
            shift = d.shift(taps.start)
            in_own_window = is_sparse and self.pipeline.reads_scratch
            place = (taps.start, 0) if in_own_window else (0, shift - origin)
            phases += Phase(len(taps), shift, *place, taps.start * tap_step)
        self._kept.append(
            table := np.array([*phases, *map(d.shift, range(axis.windows))], np.int64)
        )
        start = arrays.address(table)
        return _Tables(
            *(d.phases, d.stride, d.spacing, d.tap_period * tap_step),
            *(start, start + FIELD_BYTES * len(phases), start + table.nbytes),
            *algorithms.tap_groups(d, transform),
        )

    def cost(self, views: Sequence[View]) -> int:
        """Of the whole call by the direct method, in multiply-adds."""
        config, tiling, _ = self.pipeline
        inputs, outputs = views[0].shape[:-1], self._result(views).shape[:-1]
        groups, depth, columns = config.layer[:3]
        products = depth * (3 if tiling.path is Path.PLANAR else 1)
        for d, size in zip(self.dimensions, inputs[1:]):
            products *= smaller(d.phase_taps, 2 * size + self._sweep_positions(d))
        if tiling.path is Path.CHANNELS:
            columns = round_up(columns, tiling.format.lanes)
        written = columns * (products + _ELEMENT_COST * (4 + config.post_ops.graph.cost))
        read = depth * _ELEMENT_COST * (2 + config.pre_ops.graph.cost)
        return groups * (written * math.prod(outputs) + read * math.prod(inputs))

    def _sweep_positions(self, dimension: Dimension) -> int:
        """The fewest along an axis that a tile takes."""
        tiling = self.pipeline.tiling
        return tiling.format.columns * (
            tiling.path is Path.PLANAR and dimension is self.dimensions[-1]
        )

    def _shortest_segment(self, index: int, inputs: int, cut: Cut, positions: int) -> int:
        """Multiplying the padding is quicker than a piece too small for a tile."""
        if not (index and self.pipeline.stages_padding):
            return 1
        dimension = self.dimensions[index - 1]
        if self.pipeline.tiling.path is Path.PLANAR:
            skips = index < self.config.rank and dimension.reach >= inputs
        else:
            skips = positions >= _ENOUGH_PIXELS * cut.positions
        return 1 if skips else 2 * inputs + self._sweep_positions(dimension)

    def _scratch(
        self,
        rule: BlockRule,
        cuts: Sequence[Cut],
        staged: Sequence[int],
        buffer_bytes: int,
        transforms: bool,
    ) -> tuple[int, int, int, list[int]]:
        """The bytes of a plane, and of a point's inputs and products; then where each part ends."""
        config, tiling, _ = pipeline = self.pipeline
        staged_pixels, plane, points, point_inputs, point_products = math.prod(staged), 0, 0, 0, 0
        staged_bytes = staged_pixels * pipeline.staged_pitch * pipeline.reads_scratch
        positions = math.prod([cut.positions for cut in cuts])
        strip = 4 * STRIP_PIXELS * tiling.format.lanes
        runs = math.prod(staged[:-1]) * rule.axes[-1].windows
        runs = runs if config.padding_mode == "zeros" else staged_pixels
        runs = larger(runs, positions // cuts[-1].positions)  # a weight gradient's, of the output
        taps = math.prod([d.phase_taps for d in self.dimensions])
        if tiling.path is Path.SPREAD:
            positions = larger(positions, staged_pixels)
        elif tiling.path is Path.PLANAR:
            plane = _odd_lines(staged_bytes + 4 * (_OVERRUN + tiling.format.columns))
            staged_bytes, strip = tiling.depth * plane, larger(strip, tiling.section * plane)
        elif transforms and (method := config.layer.toom_cook):
            tiles = positions // math.prod([each.outputs for each in method.transforms])
            point_inputs = _odd_lines((tiles + MAX_TILE_ROWS) * pipeline.transformed_pitch)
            point_products = _odd_lines((tiles + MAX_TILE_ROWS) * pipeline.products_pitch)
            points, taps = method.points, max(taps, method.tap_groups)
            strip = max(strip, points * pipeline.between_passes_pitch)
        buffer_bytes = (buffer_bytes + _OVERRUN * tiling.buffer_pitch) * pipeline.buffers
        run_bytes = staging.run_bytes(len(config.pre_ops.varies))
        sizes = [
            staged_bytes,
            _OVERRUN * max(pipeline.staged_pitch, CACHE_LINE),
            buffer_bytes,
            buffer_bytes if transforms else 0,
            points * point_inputs,
            points * point_products,
            strip,
            larger((positions + MAX_TILE_ROWS) * ENTRY_BYTES, runs * run_bytes),
            taps * ENTRY_BYTES,
            prefetching.LIST_BYTES,
        ]
        ends = [*accumulate(round_up(size, CACHE_LINE) for size in sizes)]
        return plane, point_inputs, point_products, ends


def _box(extents: Sequence[int], pitch: int) -> tuple[int, list[int]]:
    """The bytes of contiguous pixels, and the step along each axis."""
    steps = [pitch]
    for extent in reversed(extents):
        steps.insert(0, steps[0] * extent)
    return steps[0], steps[1:]


def _odd_lines(size: int) -> int:
    """Arrays that are an odd number of lines apart spread over the cache's sets."""
    return round_up(size, 2 * CACHE_LINE) + CACHE_LINE
