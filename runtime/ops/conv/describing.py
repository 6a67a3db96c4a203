"""Describing a call's blocks and scratch to a convolution kernel.

A `Describer` holds all that a layer fixes. What is left for a call is integer arithmetic.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitgen.asm.arguments import FIELD_BYTES, layout
from jitgen.kernels.conv.arguments import COUNTER_BYTES, ArrayRecord, Axis, ConvArguments, Phase
from jitgen.kernels.conv.blocks import Segment
from jitgen.kernels.conv.config import ConvConfig, Path, round_up
from jitgen.kernels.conv.pipeline import pipeline_for
from jitgen.kernels.conv.transforms import Transform
from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.steps import View, c_strides
from jitgen.runtime.machine.symbols import smaller
from jitgen.runtime.ops.conv import algorithms, blocking, scratch
from jitgen.runtime.ops.conv.blocking import AxisRule, BlockRule, Cut
from jitgen.runtime.ops.conv.geometry import Dimension
from jitgen.runtime.ops.conv.scratch import BlockExtents
from jitgen.runtime.ops.conv.weights import Addresses, WeightLayout

_ELEMENT_COST = 8  # of one instruction on one element, outside the tiles
_ENOUGH_PIXELS = 24  # of a border piece, for its tiles to be nearly full


class Description(NamedTuple):
    arguments: ConvArguments  # but for those that say which thread takes which items
    records: list[int]  # which follow them
    scratch_bytes: int  # for each thread
    items: int


class Describer:
    def __init__(
        self,
        config: ConvConfig,
        dimensions: Sequence[Dimension],
        target: Target,
        *,
        gradient: bool = False,
    ) -> None:
        self.config, self.dimensions, self.target = config, dimensions, target
        self.pipeline = pipeline = pipeline_for(config, target.isa)
        self.weights = WeightLayout(pipeline, dimensions, target)
        self._direct_rule = rule = blocking.direct_rule(pipeline, dimensions, target.isa)
        transforms = [Transform()] * (config.rank + 1)
        if method := config.layer.toom_cook:
            weight_bytes = None if gradient else self.weights.transformed_bytes
            rule = blocking.toom_cook_rule(pipeline, rule, target.isa, weight_bytes)
            transforms[1:] = method.transforms
        self._toom_cook_rule = rule
        tap_steps = c_strides([1, *(d.taps for d in dimensions)], self.weights.tap_step)
        self._trips = self.weights.trips()
        self._kept: list[arrays.Array] = []  # the tables that the axes point into
        self._tables = [*map(self._tabulate, self._direct_rule.axes, transforms, tap_steps)]

    def describe(
        self, views: Sequence[View], places: Addresses, members: int, transforms: bool
    ) -> Description:
        """For `members` threads, by Toom-Cook if it `transforms`."""
        pipeline, tiling = self.pipeline, self.pipeline.tiling
        inputs, outputs = views[0].shape[:-1], self._result(views).shape[:-1]
        sections = tiling.groups * tiling.sections
        rule = self._toom_cook_rule if transforms else self._direct_rule
        cuts = rule.cut(outputs, members, sections)
        block = _extents(rule, cuts, outputs, transforms)
        fields, end = scratch.lay_out(pipeline, block, transforms)
        staged_steps, sums_steps = views[0].strides, self._result(views).strides
        if pipeline.reads_scratch:
            staged_steps = c_strides(block.staged, pipeline.staged_pitch)
        if pipeline.buffers:
            sums_steps = c_strides(block.buffered, tiling.buffer_pitch)

        records, has_mode = list[int](), self.config.padding_mode != "zeros"
        for index, (axis, cut, size) in enumerate(zip(rule.axes, cuts, inputs, strict=True)):
            d, window = axis.dimension, axis.window(cut.positions)
            between_taps = d.tap_period * window if self._has_tap_windows(axis) else d.spacing
            records += Axis(
                inputs=size,
                outputs=outputs[index],
                blocks=cut.blocks,
                block_positions=cut.positions,
                staged_step=staged_steps[index],
                sums_step=sums_steps[index],
                window=window,
                tap_staged_step=between_taps * staged_steps[index],
                segments=end,
                shortest_segment=self._shortest_segment(index, size, block.positions),
                lowest=-d.before * has_mode,
                limit=size + d.after * has_mode,
                **self._tables[index],
            )
            segments = smaller(block.buffered[index], d.phases * (2 * d.phase_taps + 1)) + 1
            end += segments * layout(Segment).size
        for view in views:
            records += ArrayRecord(view.address, view.strides[-1], *view.strides[:-1])
        blocks = math.prod([cut.blocks for cut in cuts])
        arguments = ConvArguments(
            weights=places.packed,
            bias=places.bias,
            scales=places.scales,
            panel_bytes=self.weights.panel_bytes,
            prefetches=blocks - 1,
            transformed_weights=places.transformed if transforms else 0,
            transformed_section_bytes=self.weights.transformed_section_bytes,
            trips=arrays.address(self._trips),
            **fields,
        )
        return Description(arguments, records, round_up(end, COUNTER_BYTES), sections * blocks)

    def cost(self, views: Sequence[View]) -> int:
        """Of the whole call by the direct method, in multiply-adds."""
        config, tiling, _ = self.pipeline
        inputs, outputs = views[0].shape[:-1], self._result(views).shape[:-1]
        groups, depth, columns = config.layer[:3]
        products = depth * (3 if tiling.path is Path.PLANAR else 1)
        for index, d in enumerate(self.dimensions, 1):
            products *= smaller(d.phase_taps, 2 * inputs[index] + self._tile_positions(index))
        if tiling.path is Path.CHANNELS:
            columns = round_up(columns, tiling.format.lanes)
        written = columns * (products + _ELEMENT_COST * (4 + config.post_ops.graph.cost))
        read = depth * _ELEMENT_COST * (2 + config.pre_ops.graph.cost)
        return groups * (written * math.prod(outputs) + read * math.prod(inputs))

    def _result(self, views: Sequence[View]) -> View:
        return views[1 + len(self.config.pre_ops.varies)]

    def _has_tap_windows(self, axis: AxisRule) -> bool:
        return axis.windows > 1 and self.pipeline.reads_scratch

    def _tabulate(self, axis: AxisRule, transform: Transform, tap_step: int) -> dict[str, int]:
        """The fields of an `Axis` that no image changes."""
        d, phases = axis.dimension, list[int]()
        origin = d.shift(0) if self.pipeline.reads_scratch else 0
        for taps in d.taps_by_phase():
            shift = d.shift(taps.start)
            place = (taps.start, 0) if self._has_tap_windows(axis) else (0, shift - origin)
            phases += Phase(len(taps), shift, *place, taps.start * tap_step)
        table = np.array([*phases, *map(d.shift, range(axis.windows))], np.int64)
        self._kept.append(table)
        start, (tap_groups, input_phases) = (
            arrays.address(table),
            algorithms.tap_groups(d, transform),
        )
        return {
            "phases": d.phases,
            "stride": d.stride,
            "spacing": d.spacing,
            "tap_weights_step": d.tap_period * tap_step,
            "phase_table": start,
            "shifts": start + FIELD_BYTES * len(phases),
            "shifts_end": start + table.nbytes,
            "tap_groups": tap_groups,
            "input_phases": input_phases,
        }

    def _tile_positions(self, index: int) -> int:
        """Those along an axis that a planar tile takes at once."""
        tiling = self.pipeline.tiling
        return tiling.format.columns * (tiling.path is Path.PLANAR and index == self.config.rank)

    def _shortest_segment(self, index: int, inputs: int, positions: Sequence[int]) -> int:
        """Multiplying the padding is quicker than a piece too small for a tile."""
        if not (index and self.pipeline.stages_padding):
            return 1
        if self.pipeline.tiling.path is Path.PLANAR:
            skips = index < self.config.rank and self.dimensions[index - 1].reach >= inputs
        else:
            skips = math.prod(positions) >= _ENOUGH_PIXELS * positions[index]
        return 1 if skips else 2 * inputs + self._tile_positions(index)


def _extents(
    rule: BlockRule, cuts: Sequence[Cut], outputs: Sequence[int], whole_tiles: bool
) -> BlockExtents:
    axes = [*zip(rule.axes, cuts, strict=True)]
    buffered = [axis.dimension.phases * cut.positions for axis, cut in axes]
    return BlockExtents(
        positions=[cut.positions for cut in cuts],
        staged=[axis.windows * axis.window(cut.positions) for axis, cut in axes],
        windows=[axis.windows for axis in rule.axes],
        buffered=buffered if whole_tiles else [*map(smaller, buffered, outputs)],
        taps=[axis.dimension.phase_taps for axis in rule.axes],
    )
