"""Cutting a call's output into blocks that fit the cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitgen.kernels.conv.blocks import ENTRY_BYTES
from jitgen.kernels.conv.config import Path, Shape
from jitgen.runtime.ops.conv.geometry import Dimension

BLOCK_BYTES = 2**19  # of input and sums: half of L2, beside the weights
SPREAD_BLOCK_BYTES = 2**20  # larger, as neighbouring blocks repeat each other's products
LARGEST_BLOCK_BYTES = 2**21  # allowed where a smaller block would leave the tiles short of rows

_FEWEST_POSITIONS = 48
_LONG_ROWS = 8  # how much dearer a cut across the rows is, where copies walk along them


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
        positions, dimension = self.positions, self.dimension
        return min(dimension.taps * positions, positions + dimension.reach)

    def halved(self) -> "Cut":
        """Blocks take whole strides, or else parts of one that never straddle two."""
        dimension, outputs = self
        if self.positions > 1:
            return Cut(dimension, -(-self.positions // 2) * dimension.stride)
        if dimension.outputs <= dimension.stride:
            return Cut(dimension, -(-outputs // 2))
        divisors = (n for n in range(2, math.isqrt(outputs) + 1) if outputs % n == 0)
        return Cut(dimension, outputs // next(divisors, outputs))


def cut(shape: Shape, dimensions: Sequence[Dimension], wanted_blocks: int) -> list[Cut]:
    """Halve a block until it fits, and there are enough of them."""
    tiling = shape.tiling
    spreads = tiling.path is Path.SPREAD
    limit, row_cost = (SPREAD_BLOCK_BYTES, 1) if spreads else (BLOCK_BYTES, _LONG_ROWS)
    input_bytes = ENTRY_BYTES + _input_bytes(shape)
    cuts = [Cut(dimension, dimension.outputs) for dimension in dimensions]
    # No cut stages less than one output's taps, so a huge kernel must not shrink blocks to that.
    largest = max(LARGEST_BLOCK_BYTES, 2 * math.prod(d.taps for d in dimensions) * input_bytes)
    while candidates := [index for index, each in enumerate(cuts) if each.outputs > 1]:
        size = math.prod([each.staged for each in cuts]) * input_bytes
        size += math.prod([each.outputs for each in cuts]) * tiling.buffer_pitch
        wants_less = size > limit or math.prod([each.blocks for each in cuts]) < wanted_blocks
        can_spare = math.prod([each.positions for each in cuts]) >= 2 * _FEWEST_POSITIONS
        if size <= largest and not (wants_less and can_spare):
            break
        index = max(candidates, key=lambda index: _ease_of_cutting(cuts, index, row_cost))
        cuts[index] = cuts[index].halved()
    return cuts


def _input_bytes(shape: Shape) -> int:
    """What one input pixel takes of the cache."""
    if shape.tiling.path is Path.PLANAR:
        return shape.tiling.depth * shape.staged_pitch
    in_place = shape.packing.staged_channels * shape.config.source.size
    return shape.staged_pitch + (0 if shape.stages else in_place)


def _ease_of_cutting(cuts: Sequence[Cut], index: int, row_cost: int) -> tuple[float, int]:
    """Prefer a cut that stages little twice, and then an outer one."""
    positions, reach = cuts[index].positions, cuts[index].dimension.reach
    if positions == 1:
        return 0, -index
    cost = row_cost * (reach + 1) if index == len(cuts) - 1 else reach
    return positions / cost if cost else math.inf, -index
