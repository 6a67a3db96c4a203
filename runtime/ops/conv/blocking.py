"""Cutting a call's output into blocks that fit the cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitgen.isa import Isa
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.config import Path, round_up
from jitgen.kernels.conv.cursors import ENTRY_BYTES
from jitgen.kernels.conv.pipeline import Pipeline
from jitgen.kernels.conv.transforms import Transform
from jitgen.runtime.machine import tuning
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.conv import algorithms
from jitgen.runtime.ops.conv.geometry import Dimension

_FEWEST_ROWS = 48  # positions or Toom-Cook tiles, each of which uses every weight once
_LARGEST_BLOCK_BYTES = 2**21  # allowed where a smaller block would have too few rows
_LARGEST_BLOCK_COST = tuning.SLICE_COST // 4
_MOST_RESTAGING = 64  # how many times its own length a block's window may be


class AxisRule(NamedTuple):
    """What is known about the blocks along an axis before the image is."""

    dimension: Dimension
    unit: int = 1  # of positions
    multiple: int = 1  # of the unit that suits the register tiles
    fewest: int = 1  # positions, unless the image has fewer
    reach: int = 0  # of a window, past its last position's first input
    windows: int = 1

    def window(self, positions: int) -> int:
        return (positions - 1) * self.dimension.stride + 1 + self.reach


class Cut(NamedTuple):
    """The blocks along an axis."""

    blocks: int
    positions: int  # of each


class BlockRule(NamedTuple):
    axes: tuple[AxisRule, ...]  # the batch's first
    positions: int  # of a block that suits the cache
    fewest: int  # that are worth cutting down to for more threads

    def cut(self, outputs: Sequence[int], threads: int, sections: int) -> list[Cut]:
        """From the last axis outwards, take as much as leaves the other axes their fewest."""
        totals = [
            round_up(-(-size // axis.dimension.phases), axis.unit)
            for size, axis in zip(outputs, self.axes, strict=True)
        ]
        room = self.positions
        if threads > 1:  # a whole number of blocks for each thread, and two if they can be had
            total, together = math.prod(totals), -(-threads // sections)
            blocks = round_up(larger(total // room, -(-2 * threads // sections)), together)
            room = larger(total // blocks, self.fewest)
        cuts: list[Cut] = []
        for index, (axis, total) in reversed([*enumerate(zip(self.axes, totals))]):
            outer = [smaller(size, each.fewest) for size, each in zip(totals[:index], self.axes)]
            wanted = larger(room // math.prod(outer), axis.fewest)
            blocks = larger(1, (total + wanted // 2) // wanted)
            positions = smaller(round_up(-(-total // blocks), axis.multiple), total)
            cuts.insert(0, Cut(-(-total // positions), positions))
            staged = axis.windows * axis.window(positions)
            room //= larger(positions, staged // (2 * axis.dimension.stride))
        return cuts


def direct_rule(pipeline: Pipeline, dimensions: Sequence[Dimension], isa: Isa) -> BlockRule:
    tiling, spreads = pipeline.tiling, pipeline.config.layer.spreads
    size = ENTRY_BYTES + _position_bytes(pipeline, dimensions)
    cost = math.prod(d.taps for d in dimensions) * tiling.depth * tiling.section
    # Spread blocks repeat their neighbours' products, and planar ones read each plane in one run.
    is_larger = spreads or tiling.path is Path.PLANAR
    fitting = min(cache_bytes() * (1 + is_larger) // size, _LARGEST_BLOCK_COST // cost)
    fewest = max(1, min(_FEWEST_ROWS, _LARGEST_BLOCK_BYTES // size))
    positions = max(fitting, fewest)
    side, axes = int(positions ** (1 / len(dimensions))), [AxisRule(Dimension())]
    transforms = pipeline.config.layer.toom_cook and pipeline.config.layer.toom_cook.transforms
    for d, transform in zip(dimensions, transforms or [Transform()] * len(dimensions), strict=True):
        if d.dilation > side * d.phases * d.stride and transform.points == 1:
            axes.append(AxisRule(d, windows=d.taps))
        else:
            overlap = d.reach // d.stride
            least = min((8 if spreads else 2) * overlap, max(side, overlap // _MOST_RESTAGING))
            axes.append(AxisRule(d, fewest=max(1, least), reach=d.reach))
    if len(dimensions) == 1:
        rows = tiles.heights(tiling.format.vectors, isa)[0]
        if pipeline.keeps_planes:
            rows = isa.vector_bytes // 4
        axes[1] = axes[1]._replace(multiple=min(rows, positions))
    return BlockRule(tuple(axes), positions, -(-fewest // 2))


def toom_cook_rule(
    pipeline: Pipeline, direct: BlockRule, isa: Isa, weight_bytes: int | None
) -> BlockRule:
    """Blocks take whole tiles, and the windows that those read.

    They are smaller if that keeps the transformed weights in L2. A weight gradient passes None,
    since a block's tiles are the depth of its products.
    """
    method, axes = pipeline.config.layer.toom_cook, [direct.axes[0]]
    assert method is not None
    rows = tiles.heights(pipeline.tiling.format.vectors, isa)[0]
    for axis, transform in zip(direct.axes[1:], method.transforms, strict=True):
        d, unit = axis.dimension, algorithms.tile_positions(axis.dimension, transform)
        taps = math.prod(algorithms.tap_groups(d, transform)) * transform.taps
        if axis.windows == 1:
            firsts = [d.shift(taps[0]) for taps in d.taps_by_phase() if taps]
            axis = axis._replace(reach=max(firsts) - d.shift(0) + (taps - 1) * d.spacing)
        multiple = unit
        if len(method.transforms) == 1 and math.lcm(rows, d.spacing) <= _FEWEST_ROWS:
            multiple = math.lcm(rows, d.spacing) * transform.outputs
        axes.append(axis._replace(unit=unit, multiple=multiple, fewest=round_up(axis.fewest, unit)))
    tile = math.prod(transform.outputs for transform in method.transforms)
    size = tile * _position_bytes(pipeline, [axis.dimension for axis in axes])
    size += method.points * (pipeline.left_pitch + pipeline.products_pitch)
    room, fewest = cache_bytes(), max(rows, min(_FEWEST_ROWS, _LARGEST_BLOCK_BYTES // size))
    if weight_bytes and (spare := tuning.cache_sizes().l2 - weight_bytes) >= room // 2:
        room, fewest = spare // 3, min(fewest, 2 * rows)  # with room to prefetch the next block
    return BlockRule(tuple(axes), tile * max(room // size, fewest), tile * fewest // 2)


def cache_bytes() -> int:
    """What a block may take of L2, beside the weights."""
    return tuning.cache_sizes().l2 // 2


def _position_bytes(pipeline: Pipeline, dimensions: Sequence[Dimension]) -> int:
    """What the inputs and the sums of one position take of the cache."""
    tiling, pixel = pipeline.tiling, pipeline.staged_pitch
    if tiling.path is Path.PLANAR:
        pixel *= pipeline.planes
    elif not pipeline.stages:
        pixel += pipeline.packing.input_channels * pipeline.config.source.size
    inputs, outputs = (
        math.prod(d.stride for d in dimensions),
        math.prod(d.phases for d in dimensions),
    )
    return inputs * pixel + outputs * tiling.buffer_pitch
