"""Choosing the layout, tiles and blocks of one pass, and writing them down for the kernel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.isa import Isa
from jitgen.kernels.loops.reduce.config import (
    LONGEST_PACKED,
    PREFETCH_BYTES,
    ROW_GROUP,
    Layout,
    ReduceConfig,
    Schedule,
    most_lanes,
)
from jitgen.runtime.machine import tuning
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.axes import Axis
from jitgen.runtime.ops.reduce.geometry import Problem

_LONG_AXIS = 32
_SHORT_ROW_BYTES = 2**9
_TILE_ELEMENTS = 2**14  # so that threads have tiles to share
# Steps of a running total before it joins the cascade. These keep the error near pairwise.
_ROW_STEPS, _COLUMN_STEPS = 16, 8


class Scheduled(NamedTuple):
    config: ReduceConfig
    words: list[int]  # a `Schedule` and its tables
    tiles: int


def schedule(problem: Problem, config: ReduceConfig, isa: Isa, terms: int) -> Scheduled:
    """Complete `config` with the layout that suits a simplified problem."""
    kept = list(problem.kept) or [Axis(1, (0,) * len(problem.origins))]
    reduced = list(problem.reduced) or [Axis(1, (0,))]
    outputs, run, layout = _choose_layout(problem, kept, reduced, config, isa)
    kept = [axis for axis in kept if axis is not outputs]
    reduced = [axis for axis in reduced if axis is not run]
    config = config._replace(layout=layout)

    block = larger(1, run.length)
    if config.reducer.rounds:
        # The errors of many lanes average out, so those may run twice as far.
        row_steps = _ROW_STEPS * (2 if layout.lanes >= 8 else 1)
        steps = row_steps * layout.lanes if layout.kind == "rows" else _COLUMN_STEPS
        block = block if layout.kind == "packed" else steps * config.depth
    block_axes = _with_pieces(run, block, reduced)
    blocks = math.prod(line[0] for line in block_axes)
    if layout.kind == "rows" and blocks == 1:
        config = config._replace(layout=layout._replace(long=False))

    tile = _tile_length(problem, config, outputs, blocks)
    tile_axes = _with_pieces(outputs, tile, kept)
    tile_table = len(Schedule._fields) + 2 * len(problem.origins)
    block_table = tile_table + sum(map(len, tile_axes))
    fields = Schedule(
        outputs=outputs.length,
        tile=tile,
        tile_table=tile_table * FIELD_BYTES,
        run=run.length,
        run_stride=run.stride,
        block=block,
        blocks=blocks,
        block_table=block_table * FIELD_BYTES,
        terms=terms,
    )
    words = [*fields, *problem.origins, *outputs.strides, *_table(tile_axes), *_table(block_axes)]
    return Scheduled(config, words, math.prod(line[0] for line in tile_axes))


def _choose_layout(
    problem: Problem, kept: list[Axis], reduced: list[Axis], config: ReduceConfig, isa: Isa
) -> tuple[Axis, Axis, Layout]:
    """The tiles' axis, the blocks' axis, and the layout."""
    reducer, elements = config.reducer, config.elements
    element = elements.dtype.size * reducer.element_words
    fewest = 16 // reducer.lanes.size  # rows are folded by shuffles, which need a whole register
    uncached = problem.outputs * problem.terms * element >= tuning.UNCACHED_BYTES

    def laid_along(axis: Axis) -> Layout:
        strided = axis.length > 1 and (axis.stride != element or element != elements.dtype.size)
        most = most_lanes(isa, reducer, elements, strided=strided)
        lanes = 1 << smaller(most, axis.length).bit_length() - 1
        return Layout(lanes=lanes, group=1, strided=strided, prefetch=uncached and not strided)

    outputs, run = kept[0], reduced[0]
    if (
        len(reduced) == 1
        and 2 <= run.length <= LONGEST_PACKED
        and (run.stride, outputs.stride) == (element, run.length * element)
        and outputs.length >= _LONG_AXIS
        and reducer.lanes.size >= 4
        and reducer.element_words == 1
        and not reducer.costly
    ):
        lanes = min(2 * fewest, most_lanes(isa, reducer, elements, strided=False))
        return outputs, run, Layout("packed", lanes, int(run.length))

    if problem.reduces_innermost and run.length >= fewest:
        lanes_axis = run
    elif not problem.reduces_innermost and outputs.length * problem.terms >= 2 * _LONG_AXIS:
        lanes_axis = outputs
    else:
        lanes_axis = _nearest_long([*kept, *(axis for axis in reduced if axis.length >= fewest)])

    layout = laid_along(lanes_axis)
    if any(lanes_axis is axis for axis in kept):
        return lanes_axis, _nearest_long(reduced), layout._replace(kind="columns")
    outputs = _nearest_long(kept)
    is_short = lanes_axis.length * reducer.lanes.size < _SHORT_ROW_BYTES
    if is_short and outputs.length > 2 and not reducer.costly:  # such rows share the cost of a fold
        widest = layout.lanes if lanes_axis.length >= 4 * layout.lanes else 2 * fewest
        layout = layout._replace(group=ROW_GROUP, lanes=min(layout.lanes, widest))
    if layout.prefetch:  # past its end, a row fetches what follows it, which may never be read
        row_bytes = lanes_axis.length * element
        is_stream = outputs.stride == row_bytes or row_bytes >= 4 * PREFETCH_BYTES
        layout = layout._replace(prefetch=bool(is_stream and not is_short))
    return outputs, lanes_axis, layout


def _nearest_long(axes: Sequence[Axis]) -> Axis:
    return min(axes, key=lambda axis: (-smaller(axis.length, _LONG_AXIS), axis.distance))


def _tile_length(problem: Problem, config: ReduceConfig, outputs: Axis, blocks: int) -> int:
    layout, reducer = config.layout, config.reducer
    most = config.longest_tile
    if layout.kind == "columns":
        unit, levels = layout.lanes, (blocks - 1).bit_length() + 1
        most = min(most, config.word_bytes // levels // reducer.lanes.size)
        if layout.strided:  # the elements between the lanes should still be cached for their turn
            cached = tuning.cache_sizes().l1_data // 2 // (outputs.stride or 1)
            most = smaller(most, larger(_LONG_AXIS, cached))
    else:
        unit = layout.group if layout.kind == "rows" else layout.lanes
        most = smaller(most, larger(unit, _TILE_ELEMENTS // problem.terms))
    if outputs.length <= unit:
        return unit
    units = -(-outputs.length // unit)
    tiles = -(-units // (most // unit))
    return -(-units // tiles) * unit


def _with_pieces(axis: Axis, piece: int, others: list[Axis]) -> list[list[int]]:
    """A table's lines, innermost first: the `others`, and the pieces that `axis` is cut into."""
    lines = [[other.length, 0, *other.strides] for other in others]
    if axis.length > piece or not lines:
        pieces = larger(1, -(-axis.length // piece))
        lines.append([pieces, piece, *(stride * piece for stride in axis.strides)])
    return sorted(lines, key=lambda line: line[2] or math.inf) if len(lines) > 1 else lines


def _table(lines: list[list[int]]) -> list[int]:
    return [word for line in (*lines[:-1], [0, *lines[-1][1:]]) for word in line]
