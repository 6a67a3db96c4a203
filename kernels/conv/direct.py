"""The direct method: the sums of one piece of a block, by each of the paths."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32
from jitgen.isa import CACHE_LINE
from jitgen.kernels.conv import sliding, tiles
from jitgen.kernels.conv.blocks import Piece
from jitgen.kernels.conv.config import Path, Window
from jitgen.kernels.conv.cursors import ENTRY_BYTES, Cursor, walk, write_list
from jitgen.kernels.conv.items import Item
from jitgen.kernels.conv.prefetching import NextPanel, Prefetcher
from jitgen.kernels.conv.trans import unrolled
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vec, Vectors

_SHORT_PLANAR_TILE = 4  # vectors; fewer would wait for their latency as long
_SCATTERED_PER_TRIP = 8, 4, 2, 2  # pixels, of one to four channels


class _Taps(NamedTuple):
    """The list of a piece's taps."""

    asm: Assembler
    start: Int
    end: Int

    def each(self, weights: Int, every: int = 1) -> Iterator[tuple[Int, Int]]:
        """Generate a `for` body for each tap: (the offset of its input, its weights)."""
        for entry in self.asm.range(self.start, self.end, every * ENTRY_BYTES, "taps"):
            yield self.asm.integer(entry.at(0)), weights + entry.at(8)


class Direct:
    """Emits the tiles of an item."""

    def __init__(self, item: Item, ahead: Prefetcher) -> None:
        self.item, self.ahead = item, ahead
        self.asm, self.pipeline, self.block = item.asm, item.pipeline, item.block
        self.tiling, self.format = self.pipeline.tiling, self.pipeline.tiling.format
        self.v = Vectors(self.asm, self.format.sums, self.format.width)
        self.bias, self.scales = (item.channel * 4 + self.asm.args[f] for f in ("bias", "scales"))
        self.weights = item.weights()
        self.starts_from_bias = self.format.sums == F32 and not self.pipeline.config.scaled

    def compute(self, sums: Int) -> None:
        asm, item = self.asm, self.item
        asm.comment(f"direct method; lanes hold {self.tiling.path.value}")
        emit = {
            Path.CHANNELS: self._across_bundle if self.tiling.bundle > 1 else self._across_channels,
            Path.DEPTHWISE: self._across_groups,
            Path.PLANAR: self._across_pixels,
            Path.SPREAD: self._gather_products,
        }
        staged = asm.args.scratch if self.pipeline.reads_scratch else item.first_input().start
        for piece in self.block.pieces(staged, sums):
            start = self.block.scratch("taps")
            end = write_list(asm, start, piece.taps, piece.tap_staged, piece.tap_weights)
            emit[self.tiling.path](piece, _Taps(asm, start, end))

    def _across_channels(self, piece: Piece, taps: _Taps) -> None:
        asm, tiling, listed = self.asm, self.tiling, self._list_pixels(piece)
        for first, columns in tiles.panels(asm, tiling, self.item.columns):
            counts, offset = tiles.lane_counts(columns, self.v.lanes), first * 4
            panel = first // tiling.panel * asm.args["panel_bytes"] + self.weights
            is_deep = tiling.panels > 1 and tiling.tap_bytes > 4 * CACHE_LINE
            next_panel = NextPanel(asm, panel, asm.args["panel_bytes"]) if is_deep else None
            for pixels, rows in tiles.pixel_tiles(asm, *listed, len(counts)):
                fetched = 0 if self.pipeline.buffers else len(rows)
                for output in islice(tiles.outputs_of(pixels), fetched):
                    target = output.at(offset)
                    for line in range(0, 4 * columns, CACHE_LINE):
                        asm.PREFETCHT0((target + line).sized(1))
                if next_panel:
                    next_panel.start_tile()
                tile = self._tile(len(rows), counts, offset)
                chunks = tiles.chunks_per_tap(tile, tiling)
                self.ahead.fetch(chunks)
                for staged, weights in taps.each(panel):
                    if is_deep:
                        self.ahead.fetch(chunks)
                    inputs = [row.at(staged) for row in rows]
                    tiles.add_channels(tile, tiling, inputs, staged, weights, next_panel)
                self._store(tile, tiles.outputs_of(pixels), counts, offset)

    def _across_bundle(self, piece: Piece, taps: _Taps) -> None:
        """Each group is a panel. A tile's pixels take them all in turn, to use whole lines."""
        asm, tiling, listed = self.asm, self.tiling, self._list_pixels(piece)
        counts = tiles.lane_counts(tiling.panel, self.v.lanes)
        for pixels, rows in tiles.pixel_tiles(asm, *listed, len(counts)):
            groups = (
                Cursor(asm.integer(0), [tiling.depth * tiling.staged.size]),
                Cursor(asm.integer(0), [4 * tiling.panel]),
                Cursor(self.weights, [asm.args["panel_bytes"]]),
            )
            for channels, offset, panel in walk(asm, "groups", [tiling.bundle], *groups):
                tile = self._tile(len(rows), counts, offset)
                self.ahead.fetch(tiles.chunks_per_tap(tile, tiling))
                for staged, weights in taps.each(panel):
                    staged += channels
                    inputs = [row.at(staged) for row in rows]
                    tiles.add_channels(tile, tiling, inputs, staged, weights)
                self._store(tile, tiles.outputs_of(pixels), counts, offset)

    def _across_groups(self, piece: Piece, taps: _Taps) -> None:
        """Depthwise: the same tile, with both operands read as vectors."""
        asm, window = self.asm, self.pipeline.config.window
        if window is None:
            self._lanewise(piece, taps)
            return
        with asm.when(sliding.misfit(asm, window, piece) == 0):
            self._slide(window, piece, taps)
        with asm.otherwise():
            self._lanewise(piece, taps)

    def _lanewise(self, piece: Piece, taps: _Taps) -> None:
        listed = self._list_pixels(piece)
        for columns in self.item.widths():
            for pixels, rows in tiles.pixel_tiles(self.asm, *listed, self.format.vectors):
                for offset, counts in self._channel_runs(columns):
                    tile = self._tile(len(rows), counts, offset)
                    for staged, weights in taps.each(self.weights + offset):
                        self._add_lanewise(tile, counts, rows, staged + offset, weights)
                    self._store(tile, tiles.outputs_of(pixels), counts, offset)

    def _slide(self, window: Window, piece: Piece, taps: _Taps) -> None:
        asm, tap_step = self.asm, window.tap_period * self.tiling.tap_bytes
        pitch, sums_pitch = (asm.integer(each.steps[-1]) for each in (piece.tap_staged, piece.sums))
        for columns in self.item.widths():
            for inputs, sums, width in sliding.row_tiles(asm, piece):
                for offset, counts in self._channel_runs(columns):
                    tile, first = self._tile(width, counts, offset), inputs + offset
                    for staged, weights in taps.each(self.weights + offset, every=window.taps):
                        staged += first
                        sliding.add_row(tile, window, counts, staged, pitch, weights, tap_step)
                    self._store(tile, sliding.stepping(sums, sums_pitch), counts, offset)

    def _channel_runs(self, columns: int) -> Iterator[tuple[Int, list[int]]]:
        """Generate a `for` body for each width of tile: (its offset, each vector's lanes)."""
        format = self.format
        whole = columns - columns % format.columns
        for start, stop in (0, whole), (whole, columns):
            if counts := tiles.lane_counts(min(stop - start, format.columns), format.lanes):
                for offset in self.asm.range(4 * start, 4 * stop, 4 * format.columns, "channels"):
                    yield offset, counts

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

    def _gather_products(self, piece: Piece, taps: _Taps) -> None:
        """The second half of the spread path. A tap's "weights" are the offset of its products."""
        v, counts = self.v, tiles.lane_counts(self.tiling.columns, self.v.lanes)
        for pixels, rows in tiles.pixel_tiles(self.asm, *self._list_pixels(piece), len(counts)):
            tile = self._tile(len(rows), counts, 0)
            for staged, products in taps.each(self.asm.integer(0)):
                staged += products
                for sums, row in zip(tile.sums, rows, strict=True):
                    for vector, total in enumerate(sums):
                        total += v.load(row.at(staged) + vector * v.width)
            self._store(tile, tiles.outputs_of(pixels), counts, 0)

    def _across_pixels(self, piece: Piece, taps: _Taps) -> None:
        """The tile is transposed: its rows are channels. It runs along the staged planes.

        The sums are then copied to their pixels, and those that fell between rows are dropped.
        """
        asm, format, v = self.asm, self.format, self.v
        plane, strip = asm.args.plane_bytes, self.block.scratch("strip")
        to_strip = strip - piece.staged.start

        def initial(v: Vectors, channel: int, _vector: int) -> Vec:
            return v.broadcast(self.bias.at(channel, 4)) if self.starts_from_bias else v.zeros()

        for columns in self.item.widths():
            for pixels, vectors in self._planar_tiles(piece):
                tile = Tile(asm, format, columns, vectors, initial)
                if self.pipeline.config.layer.spreads:
                    self._gather_planes(tile, taps, pixels, plane)
                else:
                    self._multiply_planes(tile, taps, pixels, plane)
                target = pixels + to_strip
                for channel, sums in enumerate(tile.sums):
                    for vector, total in enumerate(sums):
                        finished = self._finished(total, 0, 4 * channel)
                        finished.v.store(target.at(vector * v.width), finished)
                    target += plane
            self._scatter(piece, columns, strip, plane)

    def _multiply_planes(self, tile: Tile, taps: _Taps, pixels: Int, plane: Int) -> None:
        for staged, weights in taps.each(self.weights):
            staged += pixels
            for step in tiles.depth_steps(tile, self.tiling, staged, 0, weights, self.ahead):
                first = weights.at(step * self.tiling.step_bytes)
                tile.add_group(
                    [first + 4 * channel for channel in range(len(tile.sums))],
                    [staged.at(vector * self.v.width) for vector in range(len(tile.sums[0]))],
                )
                staged += plane

    def _gather_planes(self, tile: Tile, taps: _Taps, pixels: Int, plane: Int) -> None:
        """A tap's "weights" are the number of its first plane of products."""
        self.ahead.fetch(1)
        for staged, first_plane in taps.each(self.asm.integer(0)):
            staged += first_plane * plane + pixels
            for sums in tile.sums:
                for vector, total in enumerate(sums):
                    total += self.v.load(staged.at(vector * self.v.width))
                staged += plane

    def _planar_tiles(self, piece: Piece) -> Iterator[tuple[Int, int]]:
        """Generate a `for` body for each width of tile: (its first pixel, its vectors)."""
        asm, format, steps = self.asm, self.format, piece.staged.steps
        asm.comment("rows that lie close together are taken as one")
        *outer, width = (count.copy() for count in piece.pixels)
        length = (width - 1) * steps[-1] + 4
        for count, step in reversed([*zip(outer, steps)]):
            with asm.when(length * 2 + 4 * format.columns >= step, "far_apart"):
                length += (count - 1) * step
                count.set(1)
        for (start,) in walk(asm, "rows", outer, piece.staged):
            stop = start + length
            for pixels in asm.range(start, stop, 4 * format.columns, "tiles"):
                if format.vectors <= _SHORT_PLANAR_TILE:
                    yield pixels, format.vectors
                    continue
                with asm.when(stop - pixels <= _SHORT_PLANAR_TILE * format.width):
                    yield pixels, _SHORT_PLANAR_TILE
                with asm.otherwise():
                    yield pixels, format.vectors

    def _scatter(self, piece: Piece, columns: int, strip: Int, plane: Int) -> None:
        asm = self.asm
        step = asm.integer(4 if self.pipeline.buffers else self.block.outputs[0]["channel_step"])
        apart: list[tuple[Integer, Integer]] = [(0, 0)]
        apart += [(plane * channel, step * channel) for channel in range(1, columns)]
        *outer, width = piece.pixels
        read_step, write_step = (asm.integer(each.steps[-1]) for each in (piece.staged, piece.sums))
        for row in walk(
            asm, "scattered_rows", outer, Cursor(strip, piece.staged.steps), piece.sums
        ):
            source, target = (place.copy() for place in row)
            for together, trips in unrolled(width, _SCATTERED_PER_TRIP[columns - 1]):
                with asm.repeat(trips, "scatter"):
                    for _ in range(together):
                        for source_offset, target_offset in apart:
                            value = asm.integer().low(4)
                            asm.MOV(value, source.at(source_offset))
                            asm.MOV(target.at(target_offset), value)
                        source += read_step
                        target += write_step

    def _list_pixels(self, piece: Piece) -> tuple[Int, Int]:
        first = self.block.scratch("pixels")
        end = write_list(self.asm, first, piece.pixels, piece.staged, piece.sums)
        tiles.close_pixel_list(self.asm, end)
        return first, end

    def _tile(self, rows: int, counts: Sequence[int], offset: Integer) -> Tile:
        if not self.starts_from_bias:
            return Tile(self.asm, self.format, rows, len(counts))
        place = self.bias.at(offset)
        bias = [self.v.load(place + vector * self.v.width) for vector in range(len(counts))]
        return Tile(self.asm, self.format, rows, len(counts), lambda v, row, i: bias[i].copy())

    def _store(
        self, tile: Tile, outputs: Iterator[Int], counts: Sequence[int], offset: Integer
    ) -> None:
        for sums, output in zip(tile.sums, outputs):
            target = output.at(offset)
            for vector, (total, count) in enumerate(zip(sums, counts, strict=True)):
                finished = self._finished(total, offset, vector * self.v.width)
                stored = finished.v if self.pipeline.buffers else finished.v.first(count)
                stored.store(target + vector * self.v.width, finished)

    def _finished(self, total: Vec, offset: Integer, further: int) -> Vec:
        """Scale sums, and apply the post-ops of a kernel that has no finishing pass."""
        config, v = self.pipeline.config, self.v.of(F32)

        def by_channel(values: Int) -> Vec:
            place = values.at(offset) + further
            return v.broadcast(place) if self.tiling.path is Path.PLANAR else v.load(place)

        if config.scaled:
            total = total if total.v.dtype == F32 else v.unary("CVTDQ2PS", total)
            # Not fused, so that every ISA rounds integer sums alike.
            total = total * by_channel(self.scales) + by_channel(self.bias)
        return total if self.pipeline.buffers else config.post_ops.graph.apply(total)
