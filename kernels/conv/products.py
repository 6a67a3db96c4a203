"""The sums of one piece of a block, by each of the paths."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.blocks import ENTRY_BYTES, Block, Cursor, Piece, advanced, walk, write_list
from jitgen.kernels.conv.config import Path, Shape
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.gemm.tile import CACHE_LINE, Tile
from jitgen.simd.vectors import Vec, Vectors


class Products:
    """Emits the tiles of a section of `columns` output channels, from `channel` on."""

    def __init__(
        self, shape: Shape, block: Block, channel: Int, columns: int, ahead: Prefetcher
    ) -> None:
        self.asm = asm = block.asm
        self.shape, self.block, self.columns, self.ahead = shape, block, columns, ahead
        self.tiling, self.format = shape.tiling, shape.tiling.format
        self.v = Vectors(asm, self.format.sums, self.format.width)
        self.bias, self.scales = (channel * 4 + asm.args[field] for field in ("bias", "scales"))
        self.starts_from_bias = self.format.sums == F32 and not shape.config.scaled

    def compute(self, piece: Piece) -> None:
        start = self.block.scratch("taps")
        end = write_list(self.asm, start, piece.taps, piece.tap_staged, piece.tap_weights)
        emit = {
            Path.CHANNELS: self._across_channels,
            Path.DEPTHWISE: self._across_groups,
            Path.PLANAR: self._across_pixels,
            Path.SPREAD: self._gather_products,
        }
        emit[self.tiling.path](piece, _Taps(self.asm, start, end))

    def _across_channels(self, piece: Piece, taps: "_Taps") -> None:
        counts = tiles.lane_counts(self.columns, self.v.lanes)
        for pixels, rows in self._pixel_tiles(piece, len(counts)):
            for row in range(0 if self.shape.buffers else len(rows)):
                target = tiles.output_of(pixels, row)
                for line in range(0, 4 * self.columns, CACHE_LINE):
                    self.asm.PREFETCHT0(target.at(line).sized(1))
            tile = self._tile(len(rows), counts, 0)
            for staged, weights in taps.each():
                tiles.add_channels(tile, self.tiling, rows, staged, weights, self.ahead)
            self._store(tile, pixels, counts, 0)

    def _across_groups(self, piece: Piece, taps: "_Taps") -> None:
        """Depthwise: the same tile, with both operands read as vectors."""
        format = self.format
        whole = self.columns - self.columns % format.columns
        for pixels, rows in self._pixel_tiles(piece, format.vectors):
            for start, stop in (0, whole), (whole, self.columns):
                counts = tiles.lane_counts(min(stop - start, format.columns), format.lanes)
                offsets = self.asm.range(4 * start, 4 * stop, 4 * format.columns, "channels")
                for offset in offsets if counts else ():
                    tile = self._tile(len(rows), counts, offset)
                    for staged, weights in taps.each():
                        self._add_lanewise(tile, counts, rows, staged + offset, weights + offset)
                    self._store(tile, pixels, counts, offset)

    def _add_lanewise(
        self, tile: Tile, counts: Sequence[int], rows: Sequence[Int], offset: Int, weights: Int
    ) -> None:
        v = self.v
        for vector, count in enumerate(counts):
            factor = v.load(weights.at(vector * v.width))
            for sums, row in zip(tile.sums, rows, strict=True):
                place = row.at(offset) + vector * v.width
                if v.dtype == F32 and count == v.lanes:
                    sums[vector].add_product(factor, place)
                else:
                    tile.add_product(sums[vector], factor, v.first(count).load(place))

    def _gather_products(self, piece: Piece, taps: "_Taps") -> None:
        """The second half of the spread path. A tap's "weights" are the offset of its products."""
        v, counts = self.v, tiles.lane_counts(self.columns, self.v.lanes)
        for pixels, rows in self._pixel_tiles(piece, len(counts)):
            tile = self._tile(len(rows), counts, 0)
            for staged, products in taps.each():
                staged += products
                for sums, row in zip(tile.sums, rows, strict=True):
                    for vector, total in enumerate(sums):
                        total += v.load(row.at(staged) + vector * v.width)
            self._store(tile, pixels, counts, 0)

    def _across_pixels(self, piece: Piece, taps: "_Taps") -> None:
        """The tile is turned, and sweeps the staged planes from end to end.

        Its sums are then dealt out to their pixels. Those that fell on padding are dropped.
        """
        asm, format, v = self.asm, self.format, self.v
        channels, plane = range(self.columns), self.block.geometry.plane_bytes
        strip, start = self.block.scratch("strip"), piece.staged.start
        last = advanced(start, [count - 1 for count in piece.pixels], piece.staged.steps)
        written = strip.copy()

        def initial(v: Vectors, channel: int, _vector: int) -> Vec:
            return v.broadcast(self.bias.at(channel, 4)) if self.starts_from_bias else v.zeros()

        for pixels in asm.range(start, last + 4, 4 * format.columns, "tiles"):
            tile = Tile(asm, format, len(channels), format.vectors, initial)
            for staged, weights in taps.each():
                staged += pixels
                for step in tiles.depth_steps(tile, self.tiling, staged, 0, weights, self.ahead):
                    first = weights.at(step * self.tiling.step_bytes)
                    tile.add_group(
                        [first + 4 * channel for channel in channels],
                        [staged.at(vector * v.width) for vector in range(format.vectors)],
                    )
                    staged += plane
            target = written.copy()
            for channel, sums in enumerate(tile.sums):
                for vector, total in enumerate(sums):
                    finished = self._finished(total, None, 0, 4 * channel)
                    finished.v.store(target.at(vector * v.width), finished)
                target += plane
            written += 4 * format.columns
        self._deal(piece, strip, plane)

    def _deal(self, piece: Piece, strip: Int, plane: Int) -> None:
        asm = self.asm
        step = asm.integer(4 if self.shape.buffers else self.block.geometry["target_channel_step"])
        apart: list[tuple[Integer, Integer]] = [(0, 0)]
        apart += [(plane * channel, step * channel) for channel in range(1, self.columns)]
        sums = Cursor(strip, piece.staged.steps)
        for source, target in walk(asm, piece.pixels, sums, piece.sums):
            for source_offset, target_offset in apart:
                value = asm.integer().low(4)
                asm.MOV(value, source.at(source_offset))
                asm.MOV(target.at(target_offset), value)

    def _pixel_tiles(self, piece: Piece, vectors: int) -> Iterator[tuple[Int, list[Int]]]:
        first = self.block.scratch("pixels")
        end = write_list(self.asm, first, piece.pixels, piece.staged, piece.sums)
        return tiles.pixel_tiles(self.asm, first, end, vectors)

    def _tile(self, rows: int, counts: Sequence[int], offset: Integer) -> Tile:
        if not self.starts_from_bias:
            return Tile(self.asm, self.format, rows, len(counts))
        place = self.bias.at(offset)
        bias = [self.v.first(n).load(place + i * self.v.width) for i, n in enumerate(counts)]
        return Tile(self.asm, self.format, rows, len(counts), lambda v, row, i: bias[i].copy())

    def _store(self, tile: Tile, pixels: Int, counts: Sequence[int], offset: Integer) -> None:
        for row, sums in enumerate(tile.sums):
            target = tiles.output_of(pixels, row).at(offset)
            for vector, (total, count) in enumerate(zip(sums, counts, strict=True)):
                finished = self._finished(total, count, offset, vector * self.v.width)
                stored = finished.v if self.shape.buffers else finished.v.first(count)
                stored.store(target + vector * self.v.width, finished)

    def _finished(self, total: Vec, channels: int | None, offset: Integer, further: int) -> Vec:
        """Scale sums, and apply the post-ops of a kernel that has no finishing pass.

        The lanes hold `channels` channels, or pixels of one if that is None.
        """
        config, v = self.shape.config, self.v.of(F32)

        def by_channel(values: Int) -> Vec:
            place = values.at(offset) + further
            return v.broadcast(place) if channels is None else v.first(channels).load(place)

        if config.scaled:
            total = total if total.v.dtype == F32 else v.unary("CVTDQ2PS", total)
            # Not fused, so that every ISA rounds integer sums alike.
            total = total * by_channel(self.scales) + by_channel(self.bias)
        if self.shape.buffers:
            return total
        return config.post_ops.apply(total)


class _Taps(NamedTuple):
    """The list of a piece's taps."""

    asm: Assembler
    start: Int
    end: Int

    def each(self) -> Iterator[tuple[Int, Int]]:
        """Generate a `for` body for each tap: (the offset of its input, its weights)."""
        for entry in self.asm.range(self.start, self.end, ENTRY_BYTES, "taps"):
            yield self.asm.integer(entry.at(0)), self.asm.integer(entry.at(8))
