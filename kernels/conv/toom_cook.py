"""Toom-Cook convolution of one block: transform the inputs, multiply at each point, transform back.

Transformed weights are `[group][section][phase][point][panel][tap group][depth][column]`. In
int16, each run of a panel is `[depth / 2][column][2]`, and then a step for each column.
"""

import math
from collections.abc import Iterator, Sequence

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.items import Item
from jitgen.kernels.conv.pipeline import Pipeline
from jitgen.kernels.conv.prefetching import CHUNK_BYTES, NextPanel, Prefetcher
from jitgen.kernels.conv.tile_transforms import TileTransforms
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vec, Vectors

_CACHED_WEIGHTS_BYTES = 2**17  # stay in any L2 from block to block


def compute_or_fall_back(item: Item, ahead: Prefetcher, is_new: Int) -> Iterator[Int]:
    """Fill the buffer. The `for` body must compute the block directly, at the given address.

    It runs if the call asks for the direct method, or if a sum is not finite: the transforms take a
    NaN or an infinity to its whole tile, and so do int16's steps. Only such sums are replaced,
    so that no result depends on where blocks end.

    `is_new` is 0 if the item before this one had the same input.
    """
    asm, block = item.asm, item.block
    buffer, sums = block.scratch("buffer"), block.scratch("buffer")
    needs_direct = asm.integer(1)
    with asm.when(asm.args.transformed_weights != 0, "direct_only"):
        needs_direct.set(_compute(item, ahead, is_new))
        sums.set(block.scratch("spare_buffer"))
    with asm.when(needs_direct != 0, "all_finite"):
        yield sums
        asm.comment("replace the sums that are not finite")
        v = Vectors(asm, F32, item.pipeline.tiling.format.width)
        for offset in asm.range(0, sums - buffer, v.width, "replace"):
            fast = v.load(buffer.at(offset))
            kept = v.where(v.is_nan(fast - fast), v.load(sums.at(offset)), fast)
            v.store(buffer.at(offset), kept)


def any_bits(asm: Assembler, place: Memory, size: int) -> Int:
    """A number that is zero only if all these bytes are."""
    found = asm.integer(place)
    for offset in range(8, size, 8):
        found |= place + offset
    return found


def chunks_per_tile(pipeline: Pipeline, rows: int) -> int:
    """The rate of prefetching that gets through a block's arrays as its products are done."""
    (config, tiling, _), method = pipeline, pipeline.toom_cook
    outputs = rows * math.prod(transform.outputs for transform in method.transforms)
    channels = tiling.depth * method.tap_groups + tiling.section * (1 + sum(config.post_ops.varies))
    tiles_per_row = method.points * tiling.section // tiling.panel
    return -(-4 * channels * outputs // (CHUNK_BYTES * tiles_per_row))


def _compute(item: Item, ahead: Prefetcher, is_new: Int) -> Int:
    """Give a number that is not zero if any sum is not finite."""
    asm, args, pipeline = item.asm, item.asm.args, item.pipeline
    asm.comment(str(pipeline.toom_cook))
    v = Vectors(asm, F32, pipeline.tiling.format.width)
    saved_poison = asm.local(v.width)
    v.store(saved_poison, v.zeros())
    phases = asm.integer(1)
    for axis in item.block.axes[1:]:
        phases *= axis["phases"]
    weights = item.section * args["transformed_section_bytes"] + args["transformed_weights"]

    trips = args.trips

    def finished(sums: Iterator[Vec], offset: Int) -> Iterator[Vec]:
        biases, total = v.load(bias.at(offset)), None
        for value in sums:
            total = value if total is None else total + value
            yield (value * v.load(scales.at(offset)) if pipeline.config.scaled else value) + biases
        assert total is not None
        poison.set(poison | (total - total))

    for phase in asm.range(0, phases, name="phases"):
        transforms = TileTransforms(item, phase)
        with asm.when(is_new | (phases - 1) != 0, "already_transformed"):
            transforms.inputs_to_points()
        _multiply(item, ahead, weights, trips, transforms.count())
        poison = v.load(saved_poison)
        bias, scales = (item.channel * 4 + args[field] for field in ("bias", "scales"))
        transforms.points_to_sums(finished)
        v.store(saved_poison, poison)
    return any_bits(asm, saved_poison, v.width)


def _multiply(item: Item, ahead: Prefetcher, weights: Int, trips: Int, count: Int) -> None:
    """Multiply `count` tiles at every point. `weights` and `trips` move on to the next phase's."""
    asm, pipeline, method = item.asm, item.pipeline, item.pipeline.toom_cook
    asm.comment("one matrix product at each point")
    tiling, size, pitch = pipeline.trip, pipeline.right_panel_bytes, pipeline.left_pitch
    is_cached = method.points * tiling.panels * size <= _CACHED_WEIGHTS_BYTES
    inputs, products = item.block.scratch("point_inputs"), item.block.scratch("point_products")
    inputs_bytes = count * pitch
    with asm.repeat(method.points, "points"):
        point_trips = asm.integer(trips.at())
        panel, end = weights.copy(), inputs + inputs_bytes
        for first, columns in tiles.panels(asm, tiling, item.columns):
            vectors, target = -(-columns // tiling.format.lanes), first * 4 + products
            next_panel = None if is_cached else NextPanel(asm, panel, size)
            for row, height in tiles.row_tiles(asm, inputs, end, pitch, vectors):
                if next_panel:
                    next_panel.start_tile()
                ahead.fetch(chunks_per_tile(pipeline, height))
                left, right = row.copy(), panel.copy()
                rows = [left.at(index, pitch) for index in range(height)]
                if method.in_int16:
                    each_trip = _scaled_trips(item, point_trips, target, rows, vectors, left, right)
                else:
                    each_trip = _trips(item, point_trips, target, height, vectors)
                for tile in each_trip:
                    tiles.add_channels(tile, tiling, rows, left, right, next_panel)
                target += height * pipeline.products_pitch
            panel += size
        weights += size * (tiling.section // tiling.panel)
        trips += FIELD_BYTES
        inputs += asm.args["inputs_point_step"]
        products += asm.args["products_point_step"]


def _trips(item: Item, trips: Int, target: Int, height: int, vectors: int) -> Iterator[Tile]:
    """Generate a `for` body that adds one trip to a tile, whose total is then at `target`."""
    asm, pipeline = item.asm, item.pipeline
    tile = Tile(asm, pipeline.tiling.format, height, vectors)
    totals = [
        (target.at(row * pipeline.products_pitch + vector * tile.v.width), total)
        for row, sums in enumerate(tile.sums)
        for vector, total in enumerate(sums)
    ]
    if not pipeline.toom_cook.run_depth:
        with asm.repeat(trips, "trips"):
            yield tile
    else:
        for trip in asm.range(0, trips, name="runs"):
            with asm.when(trip > 0, "first_run"):
                for place, total in totals:
                    tile.v.store(place, total)
                    tile.v.op("XORPS", total, total, into=total)
            yield tile
            with asm.when(trip > 0, "first_run"):
                for place, total in totals:
                    total += tile.v.load(place)
    for place, total in totals:
        tile.v.store(place, total)


def _scaled_trips(
    item: Item, trips: Int, target: Int, rows: Sequence[Memory], vectors: int, left: Int, right: Int
) -> Iterator[Tile]:
    """The same in int16. The body leaves `left` (in the `rows`) and `right` at the steps."""
    asm, pipeline = item.asm, item.pipeline
    format = pipeline.trip.format

    def place(row: int, vector: int) -> Memory:
        return target.at(row * pipeline.products_pitch + vector * format.width)

    for trip in asm.range(0, trips.at_least(1), name="runs"):
        yield (tile := Tile(asm, format, len(rows), vectors))
        steps = rows, [right.at(vector * format.width) for vector in range(vectors)]
        with asm.when(trip == 0):
            tile.unscale(*steps, lambda v, *_: v.zeros(), place)
        with asm.otherwise():
            tile.unscale(*steps, lambda v, row, vector: v.load(place(row, vector)), place)
        left += pipeline.scaled_run_pitch - pipeline.scaled_run.left_step_offset
        right += pipeline.trip.step_bytes
