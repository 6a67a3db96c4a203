"""The multiplications: one piece of a block, by each of the three paths."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgen import post_ops
from jitgen.assembler import Assembler
from jitgen.dtypes import F32
from jitgen.kernels.conv.blocks import ENTRY_BYTES, Block, Cursor, Piece, advanced, walk, write_list
from jitgen.kernels.conv.config import MAX_TILE_ROWS, Path, Shape, tile_heights
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.gemm import CACHE_LINE, Tile
from jitgen.operands import Memory
from jitgen.scalars import Int, Integer
from jitgen.vectors import Vec, Vectors

_PRODUCTS_PER_TRIP = 48
_PRODUCT_BYTES_PER_CHUNK = 64 * 160  # about 160 cycles, which leaves memory time to answer


class Section(NamedTuple):
    """The output channels that are being computed."""

    columns: int
    bias: Int
    scales: Int


class Products:
    def __init__(
        self, asm: Assembler, shape: Shape, block: Block, section: Section, prefetcher: Prefetcher
    ) -> None:
        self.prefetcher = prefetcher
        self.asm, self.shape, self.block, self.section = asm, shape, block, section
        self.tiling, self.format = shape.tiling, shape.tiling.format
        self.v = Vectors(asm, self.format.sums, self.format.width)

    def compute(self, piece: Piece) -> None:
        asm = self.asm
        self.taps = self.block.scratch("taps")
        self.taps_end = write_list(asm, self.taps, piece.taps, piece.tap_staged, piece.tap_weights)
        if self.tiling.path is Path.PLANAR:
            self._across_pixels(piece)
        elif self.tiling.path is Path.DEPTHWISE:
            self._across_groups(piece)
        else:
            self._across_channels(piece)

    def _across_channels(self, piece: Piece) -> None:
        """A GEMM tile, whose rows are any pixels of the piece."""
        format, counts = self.format, self._lane_counts(self.section.columns)
        for pixels, rows in self._pixel_tiles(piece, len(counts)):
            self._prefetch_outputs(pixels, len(rows), len(counts))
            tile = self._tile(len(rows), counts, 0)
            for staged, weights in self._each_tap():
                for step in self._depth(tile, staged, format.left_bytes, weights):
                    first = weights.at(step * self.tiling.step_bytes)
                    tile.add_group(
                        [row.at(staged) + step * format.left_bytes for row in rows],
                        [first + vector * format.vector_bytes for vector in range(len(counts))],
                    )
            self._store(tile, pixels, counts, 0)

    def _across_groups(self, piece: Piece) -> None:
        """Depthwise: the same tile, with both operands read as vectors."""
        asm, format, v = self.asm, self.format, self.v
        columns = self.section.columns
        whole = columns - columns % format.columns
        for pixels, rows in self._pixel_tiles(piece, format.vectors):
            for start, stop in (0, whole), (whole, columns):
                counts = self._lane_counts(min(stop - start, format.columns))
                for offset in asm.range(4 * start, 4 * stop, 4 * format.columns) if counts else ():
                    tile = self._tile(len(rows), counts, offset)
                    for staged, weights in self._each_tap():
                        staged += offset
                        for vector, count in enumerate(counts):
                            factor = v.load(weights.at(offset) + vector * v.width)
                            for sums, row in zip(tile.sums, rows, strict=True):
                                place = row.at(staged) + vector * v.width
                                if v.dtype == F32 and count == v.lanes:
                                    sums[vector].add_product(factor, place)
                                else:
                                    tile.add_product(
                                        sums[vector], factor, v.first(count).load(place)
                                    )
                    self._store(tile, pixels, counts, offset)

    def _across_pixels(self, piece: Piece) -> None:
        """Few channels: the tile is turned, and sweeps the staged planes from end to end.

        Its sums are then dealt out to their pixels. Those that fell on padding are dropped.
        """
        asm, format, v = self.asm, self.format, self.v
        channels, plane = range(self.section.columns), self.block.geometry.plane_bytes
        strip, start = self.block.scratch("strip"), piece.staged.start
        last = advanced(start, [count - 1 for count in piece.pixels], piece.staged.steps)
        written = strip.copy()
        for pixels in asm.range(start, last + 4, 4 * format.columns, "tiles"):
            bias = [self.section.bias.at(4 * channel) for channel in channels]
            tile = Tile(
                asm,
                format,
                len(channels),
                format.vectors,
                lambda v, row, _, bias=bias: (
                    v.zeros() if self._scaled_or_exact else v.broadcast(bias[row])
                ),
            )
            for staged, weights in self._each_tap():
                staged += pixels
                for step in self._depth(tile, staged, 0, weights):
                    first = weights.at(step * self.tiling.step_bytes)
                    tile.add_group(
                        [first + 4 * channel for channel in channels],
                        [staged.at(vector * v.width) for vector in range(format.vectors)],
                    )
                    staged += plane
            target = written.copy()
            for channel, sums in enumerate(tile.sums):
                for vector, total in enumerate(sums):
                    total = self._finished(total, None, 0, 4 * channel)
                    total.v.store(target.at(vector * v.width), total)
                target += plane
            written += 4 * format.columns

        step = asm.integer(4 if self.shape.buffers else self.block.geometry["target_channel_step"])
        apart = [(plane * channel, step * channel) if channel else (0, 0) for channel in channels]
        for source, target in walk(
            asm, piece.pixels, Cursor(strip, piece.staged.steps), piece.sums
        ):
            for source_offset, target_offset in apart:
                value = asm.integer().low(4)
                asm.MOV(value, source.at(source_offset))
                asm.MOV(target.at(target_offset), value)

    def _pixel_tiles(self, piece: Piece, vectors: int) -> Iterator[tuple[Int, list[Int]]]:
        """Generate a `for` body for each height of tile: (its list entries, its staged pixels)."""
        asm, first = self.asm, self.block.scratch("pixels")
        end = write_list(asm, first, piece.pixels, piece.staged, piece.sums)
        asm.comment("a tile that is too tall computes the last pixel again")
        entries = Vectors(asm, F32, ENTRY_BYTES)
        last = entries.load(end.at(-ENTRY_BYTES))
        for extra in range(MAX_TILE_ROWS - 1):
            entries.store(end.at(extra * ENTRY_BYTES), last)
        heights = tile_heights(vectors, asm.isa)
        taken = asm.integer()
        for pixels in asm.range(first, end, taken, "tiles"):
            left = end - pixels
            taken.set(heights[0] * ENTRY_BYTES)
            for shorter in heights[1:]:
                taken.set_if(left <= shorter * ENTRY_BYTES, shorter * ENTRY_BYTES)
            for size in asm.switch(taken, [n * ENTRY_BYTES for n in heights], "tile"):
                yield pixels, [asm.integer(pixels.at(row)) for row in range(0, size, ENTRY_BYTES)]

    def _prefetch_outputs(self, pixels: Int, rows: int, vectors: int) -> None:
        for row in range(0 if self.shape.buffers else rows):
            target = self.asm.integer(pixels.at(row * ENTRY_BYTES + 8))
            for line in range(0, vectors * self.v.width, CACHE_LINE):
                self.asm.PREFETCHT0(target.at(line).sized(1))

    def _each_tap(self) -> Iterator[tuple[Int, Int]]:
        asm = self.asm
        for entry in asm.range(self.taps, self.taps_end, ENTRY_BYTES, "taps"):
            yield asm.integer(entry.at(0)), asm.integer(entry.at(8))

    def _depth(self, tile: Tile, staged: Int, staged_step: int, weights: Int) -> Iterator[int]:
        """Generate a `for` body for each step along the depth, counted from the two addresses."""
        products = len(tile.sums) * len(tile.sums[0]) * self.format.left_bytes // 4
        work = products * self.tiling.steps * self.v.width
        self.prefetcher.fetch(-(-work // _PRODUCT_BYTES_PER_CHUNK))
        unroll = min(4, max(1, _PRODUCTS_PER_TRIP // products))
        trips, rest = divmod(self.tiling.steps, unroll)
        with self.asm.repeat(trips, "depth", align=True):
            yield from range(unroll)
            staged += unroll * staged_step
            weights += unroll * self.tiling.step_bytes
        yield from range(rest)

    def _lane_counts(self, columns: int) -> list[int]:
        return [min(self.v.lanes, columns - first) for first in range(0, columns, self.v.lanes)]

    @property
    def _scaled_or_exact(self) -> bool:
        """Whether sums start from zero rather than from the bias."""
        return self.shape.config.scaled or self.format.sums != F32

    def _tile(self, rows: int, counts: Sequence[int], offset: Integer) -> Tile:
        if self._scaled_or_exact:
            return Tile(self.asm, self.format, rows, len(counts))
        place = self.section.bias.at(offset)
        bias = [self.v.first(n).load(place + i * self.v.width) for i, n in enumerate(counts)]
        return Tile(self.asm, self.format, rows, len(counts), lambda v, row, i: bias[i].copy())

    def _store(self, tile: Tile, pixels: Int, counts: Sequence[int], offset: Integer) -> None:
        for row, sums in enumerate(tile.sums):
            target = self.asm.integer(pixels.at(row * ENTRY_BYTES + 8))
            for vector, (total, count) in enumerate(zip(sums, counts, strict=True)):
                total = self._finished(total, count, offset, vector * self.v.width)
                stored = total.v if self.shape.buffers else total.v.first(count)
                stored.store(target.at(offset) + vector * self.v.width, total)

    def _finished(self, total: Vec, channels: int | None, offset: Integer, ahead: int) -> Vec:
        """Scale sums, and apply the post-ops of a kernel that has no finishing pass.

        The lanes hold `channels` channels, or pixels of one if that is None.
        """
        config, v = self.shape.config, self.v.of(F32)

        def by_channel(values: Int) -> Vec:
            place: Memory = values.at(offset) + ahead
            return v.broadcast(place) if channels is None else v.first(channels).load(place)

        if config.scaled:
            total = total if total.v.dtype == F32 else v.unary("CVTDQ2PS", total)
            # Not fused, so that every ISA rounds integer sums alike.
            total = total * by_channel(self.section.scales) + by_channel(self.section.bias)
        if self.shape.buffers:
            return total
        return post_ops.apply(config.chain, total, _no_operand, _no_operand)


def _no_operand(*_: int) -> Vec:
    raise AssertionError("post-ops that read memory belong to the finishing pass")
