"""The first half of a layer that spreads: each input pixel times the weights of every tap at once.

Few output channels leave most lanes empty, but taps times channels fill them. A staged pixel then
starts with its products, `[tap][channel]`, and each output only has to add up its own. On the
planar path, each of those is a plane.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.isa import CACHE_LINE
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.cursors import Cursor, write_list
from jitgen.kernels.conv.items import Item
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.staging import Stager, channel_groups, staged_runs
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.loops import spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vec, Vectors

_MOST_PLANES = 48  # that are read side by side, so that they stay in L1 and in the TLB
_PIXEL_PREFETCH_BYTES = 4096
_PLANE_PREFETCH_BYTES = 3 * CACHE_LINE  # ahead: there are too many planes for the CPU to follow


def spread(item: Item, ahead: Prefetcher) -> None:
    asm, pipeline, block = item.asm, item.pipeline, item.block
    asm.comment("multiply each input pixel by every tap")
    packing, pitch = pipeline.packing, pipeline.staged_pitch
    first = block.scratch("pixels")
    end, source = first.copy(), block.cursor(block.inputs[0], item.input_channel)
    for run in staged_runs(item, asm.args.scratch, [source]):
        inputs = Cursor(run.places[0], source.steps[-1:])
        if pipeline.stages:
            inputs = Cursor(run.staged + pipeline.products_bytes, [pitch])
        end.set(write_list(asm, end, [run.pixels], inputs, Cursor(run.staged, [pitch])))
    with asm.when(end > first, "only_padding"):
        tiles.close_pixel_list(asm, end)

    for column, columns in tiles.panels(asm, packing, asm.integer(packing.columns)):
        vectors, offset = -(-columns // packing.format.lanes), column * 4
        panel = column // packing.panel * packing.tap_bytes + item.weights()
        for pixels, rows in tiles.pixel_tiles(asm, first, end, vectors):
            tile, channel = Tile(asm, packing.format, len(rows), vectors), asm.integer(0)
            channels = [row.at(channel) for row in rows]
            tiles.add_channels(tile, packing, channels, channel, panel.copy(), ahead)
            for sums, output in zip(tile.sums, tiles.outputs_of(pixels)):
                target = output.at(offset)
                for vector, total in enumerate(sums):
                    tile.v.store(target + vector * tile.v.width, total)


def spread_planes(item: Item) -> None:
    asm, block, (config, _, packing) = item.asm, item.block, item.pipeline
    asm.comment("multiply the input by every tap, with pixels in the lanes")
    source = block.cursor(block.inputs[0], item.input_channel)
    runs = staged_runs(item, asm.args.scratch, [source])
    stager = Stager(item, block.inputs, runs, config.pre_ops, item.pipeline.staged_pitch)
    stager.clear_planes()
    sizes = () if config.source_last else range(_MOST_PLANES, _MOST_PLANES // 4, -1)
    together = next((size for size in sizes if packing.depth % size == 0), packing.depth)
    v, format = Vectors(asm), packing.format
    for first in asm.range(0, packing.depth, together, "planes"):
        planes = _Planes(item, first, together)
        for pixels, staged, (start,) in stager.runs(first):
            whole = pixels & -format.columns
            for pixel in asm.range(0, whole, format.columns, "tiles"):
                inputs = pixel * source.steps[-1] + start
                planes.spread(v, format.vectors, inputs, pixel * 4 + staged)
            for span in spans(v, pixels - whole):
                pixel = whole + span.index
                inputs = pixel * source.steps[-1] + start
                planes.spread(span.v, 1, inputs, pixel * 4 + staged, pixels - pixel)


class _Planes(NamedTuple):
    """Input channels that are multiplied together, and added to the products of those before."""

    item: Item
    first: Int
    depth: int

    def spread(
        self, v: Vectors, vectors: int, source: Int, target: Int, pixels: Int | None = None
    ) -> None:
        """Take one tile of pixels, of which only so many `pixels` may be left."""
        asm, (config, _, packing) = self.item.asm, self.item.pipeline
        step: Integer = vectors * v.width
        if config.source_last:
            source = self._transposed(vectors, source, pixels)
        else:
            step = self.item.block.inputs[0].channel_step
        panel = self.first * packing.step_bytes + self.item.weights()
        for _, columns in tiles.panels(asm, packing, asm.integer(packing.columns)):
            tile = Tile(asm, packing.format, columns, vectors)
            plane, weights = source.copy(), panel.copy()
            part = packing._replace(depth=self.depth)
            for index in tiles.depth_steps(tile, part, plane, 0, weights):
                for line in () if config.source_last else range(0, vectors * v.width, CACHE_LINE):
                    asm.PREFETCHT0(plane.at(_PLANE_PREFETCH_BYTES + line).sized(1))
                inputs = [v.load(plane.at(vector * v.width)) for vector in range(vectors)]
                for column, sums in enumerate(tile.sums):
                    factor = tile.v.broadcast(weights.at(index * packing.step_bytes + 4 * column))
                    for total, values in zip(sums, inputs, strict=True):
                        total.add_product(factor, values)
                plane += step
            if self.depth < packing.depth:
                with asm.when(self.first > 0, "first_planes"):
                    for place, total in _places(tile, target.copy()):
                        total += tile.v.load(place)
            for place, total in _places(tile, target):
                v.store(place, total)
            panel += packing.tap_bytes

    def _transposed(self, vectors: int, source: Int, pixels: Int | None) -> Int:
        """Copy a tile's pixels to short planes. The last stands in for any that are missing."""
        asm, block, v = self.item.asm, self.item.block, Vectors(self.item.asm)
        step, strip = block.inputs[0][f"step{len(block.axes) - 1}"], block.scratch("strip")
        pixel_step, pitch = asm.integer(step), vectors * v.width
        for first in asm.range(0, vectors * v.lanes, v.lanes, "squares"):
            for channel, channels in channel_groups(asm, self.depth, v.lanes):
                place, rows = first * pixel_step + channel * 4 + source, []
                for row in range(v.lanes):
                    rows.append(v.first(channels).load(place.at()))
                    if pixels is None:
                        asm.PREFETCHT0(place.at(_PIXEL_PREFETCH_BYTES).sized(1))
                        place += pixel_step
                    else:
                        place.set_if(pixels > row + 1, place + pixel_step)
                target = channel * pitch + first * 4 + strip
                for index, values in enumerate(transposed(rows)[:channels]):
                    v.store(target.at(index * pitch), values)
        return strip


def _places(tile: Tile, target: Int) -> Iterator[tuple[Memory, Vec]]:
    """Each vector of a tile, and its place. `target` moves past their planes."""
    for sums in tile.sums:
        for vector, total in enumerate(sums):
            yield target.at(vector * tile.v.width), total
        target += tile.asm.args["plane_bytes"]
