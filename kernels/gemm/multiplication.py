"""Whole matrix products on the GEMM tile: a few rows times a matrix of weights."""

import math
from itertools import product
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F32, DType
from jitgen.isa import CACHE_LINE
from jitgen.kernels.gemm.matrix import Matrix
from jitgen.kernels.gemm.tile import CHAINS, Operand, Tile, panel_tiles
from jitgen.kernels.system.team import Share
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vec, Vectors

_PREFETCH_FROM_BYTES = 2**18  # smaller weights are in the L2 cache already
_MOST_PREFETCH_BYTES = 4 * CACHE_LINE  # in one trip of a tile
_FETCHING_TILES = 3  # the fewest of a panel that can fetch all of the next one
_DOT_COLUMNS = 4


class Rows(NamedTuple):
    address: Int
    stride: int  # bytes
    dtype: DType = F32

    def row(self, index: Integer) -> Array:
        return Array(self.address + index * self.stride, self.dtype)

    def skip(self, elements: Integer) -> "Rows":
        """The same rows, from a later column."""
        return self._replace(address=self.address + elements * self.dtype.size)

    def after(self, index: Integer) -> "Rows":
        return self._replace(address=self.row(index).address)


class Upcoming(NamedTuple):
    """Memory to fetch while a product keeps the FMA units busy: so much for each of its rows."""

    cursor: Int
    row_bytes: int


class _NextPanel(NamedTuple):
    cursor: Int
    group_bytes: Int  # to fetch for each group that a tile multiplies


class _Fetch(NamedTuple):
    """What one trip of a tile's loop prefetches."""

    cursor: Int
    nbytes: int
    advance: Integer


class Multiplication(NamedTuple):
    """`out = left @ weights * scales + bias`, or `out += left @ weights`."""

    matrix: Matrix
    left: Rows
    weights: Int
    out: Rows
    bias: Int | None = None
    scales: Int | None = None  # with int8 weights only
    accumulate: bool = False
    upcoming: Upcoming | None = None

    def emit(
        self, asm: Assembler, rows: Int, panels: Share | None = None, parity: Int | None = None
    ) -> None:
        """Multiply by packed weights.

        An odd `parity` walks them backward for a lone row, to start on those still in the cache.
        """
        upcoming = self.upcoming
        if upcoming:
            upcoming = upcoming._replace(row_bytes=upcoming.row_bytes // self.matrix.block_count)
        for index, block in enumerate(self.matrix.blocks(asm)):
            self._replace(
                matrix=block.matrix,
                left=self.left._replace(address=self.left.address + block.left_offset),
                weights=self.weights + block.offset,
                accumulate=self.accumulate or index > 0,
                upcoming=upcoming,
            )._emit_block(asm, rows, panels or Share(0, self.matrix.panels), parity)

    def _emit_block(self, asm: Assembler, rows: Int, panels: Share, parity: Int | None) -> None:
        matrix, (start, stop) = self.matrix, panels
        whole_panels = matrix.columns // matrix.format.columns
        # One row has too few sums in one panel, so it takes a band of them at once.
        band = min(-(-CHAINS // matrix.format.vectors), whole_panels)
        if band < 2:
            self._emit_panels(asm, rows, start, stop)
            return
        for first in asm.range(start, stop, band, "bands"):
            count = (stop - first).at_most(band)
            first = first.copy()
            if parity is not None:
                with asm.when(rows == 1), asm.when(parity & 1 != 0, "forward"):
                    first.set(stop - first - count + start)
            end = first + count
            with asm.when(rows == 1), asm.when(first + band <= end.at_most(whole_panels)):
                self._emit_tile(asm, first, 0, 1, band * matrix.format.columns)
                end.set(first)
            self._emit_panels(asm, rows, first, end)

    def _emit_panels(self, asm: Assembler, rows: Int, start: Integer, stop: Integer) -> None:
        matrix, format = self.matrix, self.matrix.format
        share = None
        if matrix.nbytes >= _PREFETCH_FROM_BYTES:  # the tiles of a panel fetch the next evenly
            tiles = ((rows + (format.rows - 1)) // format.rows).at_least(_FETCHING_TILES)
            share = (tiles + (matrix.group_bytes - 1)) // tiles
        for panel in asm.range(start, stop, name="panels"):
            next_panel = None
            if share is not None:
                next_panel = _NextPanel(self.weights + (panel + 1) * matrix.panel_bytes, share)
            for columns in matrix.panel_columns(asm, panel):
                for first, height in panel_tiles(asm, format, rows, columns):
                    self._emit_tile(asm, panel, first, height, columns, next_panel)

    def _emit_tile(
        self,
        asm: Assembler,
        panel: Int,
        first_row: Integer,
        height: int,
        columns: int,
        next_panel: _NextPanel | None = None,
    ) -> None:
        matrix, format = self.matrix, self.matrix.format
        asm.comment(f"{height} rows x {columns} columns over {matrix.depth}")
        column_bytes = panel * (4 * format.columns)
        out = self.out.row(first_row).address + column_bytes

        def of_column(v: Vectors, values: Int, vector: int) -> Vec:
            return v.load(values.at(column_bytes) + vector * format.width)

        def addend(v: Vectors, row: int, vector: int) -> Vec:
            if self.accumulate:
                return v.load(out.at(row * self.out.stride + vector * format.width))
            return v.zeros() if self.bias is None else of_column(v, self.bias, vector)

        def start(v: Vectors, row: int, vector: int) -> Vec:
            return addend(v, row, vector) if format.sums.is_float else v.zeros()

        if next_panel is not None:  # the results of wide weights outgrow the cache too
            for row, offset in product(range(height), range(0, 4 * format.columns, CACHE_LINE)):
                asm.PREFETCHT0(out.at(row * self.out.stride + 4 * format.columns + offset))
        tile = Tile.over(asm, format, height, columns, start)
        places = [divmod(vector, format.vectors) for vector in range(len(tile.sums[0]))]
        left = Operand(
            self.left.row(first_row).address,
            [row * self.left.stride for row in range(height)],
            format.left_bytes,
        )
        right = Operand(
            self.weights + panel * matrix.panel_bytes,
            [ahead * matrix.panel_bytes + vector * format.vector_bytes for ahead, vector in places],
            matrix.group_bytes,
        )
        groups = -(-matrix.depth // format.group)
        unroll = 2 if height * len(places) * format.left_bytes > 48 else 4
        fetched = []
        if next_panel is not None and height > format.rows // 2:
            most = unroll * matrix.group_bytes // _FETCHING_TILES
            fetched.append(_Fetch(next_panel.cursor, most, next_panel.group_bytes * unroll))
        if self.upcoming and groups >= unroll:
            share = self.upcoming.row_bytes * height * columns / matrix.columns / (groups // unroll)
            nbytes = min(math.ceil(share), _MOST_PREFETCH_BYTES)
            fetched.append(_Fetch(self.upcoming.cursor, nbytes, nbytes))
        tile.accumulate(left, right, groups, unroll=unroll, each_trip=lambda _: _fetch(fetched))

        if format.is_scaled:
            tile.unscale(
                [left.address.at(offset + matrix.left_step_offset) for offset in left.offsets],
                [right.address.at(o + matrix.panel_bytes - right.step) for o in right.offsets],
                addend,
                lambda row, vector: out.at(row * self.out.stride + vector * format.width),
            )
            return
        for row, sums in enumerate(tile.sums):
            for vector, total in enumerate(sums):
                v = total.v.of(F32)
                if self.scales is not None:
                    total = v.unary("CVTDQ2PS", total) * of_column(v, self.scales, vector)
                    total += addend(v, row, vector)
                v.store(out.at(row * self.out.stride + vector * format.width), total)

    def emit_unpacked(self, asm: Assembler, rows: Int, panels: Share) -> None:
        """Multiply by float32 weights as they are stored, `[column][depth]`, for a few rows."""
        columns, panel_columns = self.matrix.columns, self.matrix.format.columns
        count = min(_DOT_COLUMNS, columns)
        stop = asm.integer(panels.stop * panel_columns).at_most(columns)
        tile_rows = 4 if asm.isa.avx512 else 2
        tiled = rows - rows % tile_rows
        for next_column in asm.range(panels.start * panel_columns, stop, count, "columns"):
            # The last group overlaps the one before, and writes the same values there.
            column = next_column.at_most(columns - count)
            weights = Array(self.weights + column * (4 * self.matrix.depth))
            for first, last, height in ((0, tiled, tile_rows), (tiled, rows, 1)):
                for row in asm.range(first, last, height, "rows"):
                    self._dot_products(asm, row, height, weights, column)

    def _dot_products(
        self, asm: Assembler, row: Int, height: int, weights: Array, column: Int
    ) -> None:
        v, depth, count = Vectors(asm), self.matrix.depth, min(_DOT_COLUMNS, self.matrix.columns)
        left, out = self.left.row(row), self.out.row(row)
        tile = [[v.zeros() for _ in range(_DOT_COLUMNS)] for _ in range(height)]
        for span in spans(v, depth):
            factors = [span.load(left.skip(i * self.left.stride // 4)) for i in range(height)]
            for index in range(count):
                weight = v.widened(span.load(weights.skip(index * depth)))
                for sums, factor in zip(tile, factors, strict=True):
                    sums[index].add_product(v.widened(factor), weight)
        four = v.fitting(count)
        for i, sums in enumerate(tile):
            for index, total in enumerate(sums):
                while total.v.width > 16:
                    low, high = total.v.halves(total)
                    total = sums[index] = low + high
            a, b, c, d = sums
            total = four.op("HADDPS", four.op("HADDPS", a, b), four.op("HADDPS", c, d))
            if self.bias is not None:
                total += four.load(self.bias.at(column, 4))
            four.store(out.address.at(column, 4) + i * self.out.stride, total)


def _fetch(fetches: list[_Fetch]) -> None:
    for cursor, nbytes, advance in fetches:
        for offset in range(0, nbytes, CACHE_LINE):
            cursor.builder.PREFETCHT1(cursor.at(offset))
        cursor += advance
