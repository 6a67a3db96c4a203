"""A pointwise layer from planes to planes, with pixels in the lanes so that nothing is transposed.

It reads the channels path's weights, and adds in the same order. So a block whose planes are too
short for it can take that path, and no result shows which one ran.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.isa import CACHE_LINE
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.config import POINTWISE_ROWS
from jitgen.kernels.conv.cursors import Cursor, merge_rows, walk
from jitgen.kernels.conv.items import Item
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vectors

_FEWEST_TILES = 2  # in a run of pixels, whose masked end makes a slow tile


class _Strip(NamedTuple):
    """The pixels of one tile, which are staged as `[channel][vector]`."""

    v: Vectors
    vectors: int
    place: Int  # of the first pixel, in the input or the result
    staged: Int


class Pointwise:
    def __init__(self, item: Item) -> None:
        self.item, self.asm, self.tiling = item, item.asm, item.pipeline.tiling
        vectors = 3 if self.asm.isa.avx2 else 2  # without FMA, a product takes a register
        self.format = format_for(F32, self.asm.isa)._replace(vectors=vectors)
        is_tall = self.asm.isa.avx512 and self.tiling.columns % (2 * POINTWISE_ROWS) == 0
        self.rows = POINTWISE_ROWS * (2 if is_tall else 1)
        self.source, (self.result,) = item.first_input(), item.outputs()
        self.extents = item.block.extents()
        merge_rows(self.asm, self.extents, self.source, self.result)

    def spare_pixels(self) -> Int:
        """Negative if the block's runs of pixels are too short."""
        return self.extents[-1] - _FEWEST_TILES * self.format.columns

    def stage(self) -> None:
        asm, step = self.asm, self.item.block.inputs[0].channel_step
        asm.comment("stage the input in strips")
        for v, vectors, place, staged in self._strips(self.source):
            channels = Cursor(place, [step]), Cursor(staged, [vectors * v.width])
            for read, written in walk(asm, "staged_channels", [self.tiling.depth], *channels):
                for offset in range(0, vectors * v.width, v.width):
                    Vectors(asm).store(written.at(offset), v.load(read.at(offset)))

    def compute(self, ahead: Prefetcher) -> None:
        asm, item, tiling = self.asm, self.item, self.tiling
        asm.comment("direct method; lanes hold neighbouring pixels")
        panel, step = item.weights(), item.block.outputs[0].channel_step
        for first in asm.range(0, item.columns, tiling.panel, "panels"):
            columns = (item.columns - first).at_most(tiling.panel)
            bias = (item.channel + first) * 4 + asm.args["bias"]
            for strip in self._strips(self.result._replace(start=first * step + self.result.start)):
                for offset in asm.range(0, columns * 4, 4 * self.rows, "tiles"):
                    tile = self._multiply(strip, panel + offset, bias + offset, ahead)
                    self._store(tile, strip, step)
            panel += asm.args["panel_bytes"]

    def _multiply(self, strip: _Strip, weights: Int, bias: Int, ahead: Prefetcher) -> Tile:
        tiling, width, staged = self.tiling, self.format.width, strip.staged.copy()
        shape = self.format, self.rows, strip.vectors
        tile = Tile(self.asm, *shape, lambda v, row, _: v.broadcast(bias.at(row, 4)))
        ahead.fetch(tiles.chunks_per_tap(tile, tiling))
        for step in tiles.depth_steps(tile, tiling, staged, strip.vectors * width, weights):
            tile.add_group(
                [weights.at(step * tiling.step_bytes + 4 * row) for row in range(self.rows)],
                [staged.at((step * strip.vectors + n) * width) for n in range(strip.vectors)],
            )
        return tile

    def _store(self, tile: Tile, strip: _Strip, step: Int) -> None:
        """The strip's place moves past the tile's channels."""
        (v, vectors, place, _), post_ops = strip, self.item.pipeline.config.post_ops
        for sums in tile.sums:
            for vector, total in enumerate(sums):
                v.store(place.at(vector * v.width), post_ops.graph.apply(total))
            for line in range(0, vectors * v.width, CACHE_LINE):  # the next strip's
                self.asm.PREFETCHT0(place.at((vectors + 1) * v.width + line).sized(1))
            place += step

    def _strips(self, array: Cursor) -> Iterator[_Strip]:
        """Generate a `for` body for each width of strip. Two narrower ones beat a single vector."""
        asm, v, widest = self.asm, Vectors(self.asm), self.format.vectors
        staged, (*outer, pixels) = asm.args.scratch, self.extents
        whole, taken = pixels // v.lanes, asm.integer()
        for (run,) in walk(asm, "rows", outer, array):
            for first in asm.range(0, whole, taken, "strips"):
                left = whole - first
                taken.set(left.at_most(widest))
                taken.set_if(left == widest + 1, widest - 1)
                for vectors in asm.switch(taken, (widest, widest - 1), "strip"):
                    yield _Strip(v, vectors, first * v.width + run, staged)
                staged += taken * (self.tiling.depth * v.width)
            with asm.when(pixels > whole * v.lanes, "no_tail"):
                yield _Strip(v.first(pixels % v.lanes), 1, whole * v.width + run, staged)
                staged += self.tiling.depth * v.width
