"""Weight gradients: `operands.T @ deltas`, as one GEMM over many rows.

Each operand is followed by a 1, which makes its bias one more weight. A backward kernel adds its
rows to partial sums, in panels of `[depth + 1][column]`, and a last kernel totals them.

In a scaled format, the rows are the depth, so they share their steps. Lest a loud operand drown the
others, each is normalised and its deltas grow to match. Its divisor takes the place of the 1, and
the biases' gradients are summed in float32.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.isa import Isa
from jitgen.kernels.gemm import scaling
from jitgen.kernels.gemm.formats import Format
from jitgen.kernels.gemm.matrix import Matrix, Rows, round_up, row_stride
from jitgen.kernels.gemm.tile import CACHE_LINE, Operand, Tile, panel_tiles, row_tiles
from jitgen.kernels.system.team import Share
from jitgen.simd.loops import Array, spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vec, Vectors

USUAL_ROWS = 128  # summed in registers at a time

_MOST_FETCHED_ROWS = 8  # before one tile
_UNROLL = 4  # rows in one trip of a tile
_STAGE_FROM_STRIDE = 2048  # rows further apart than this miss the TLB and defeat the prefetchers


class TotalArguments(NamedTuple):
    sums: int
    partials: int
    partial_bytes: int
    d_weight: int  # [column][depth]
    d_bias: int
    first_panel: int
    stop_panel: int


def sums_matrix(depth: int, columns: int, format: Format) -> Matrix:
    """The partial sums for weights `[column][depth]` and their bias."""
    return Matrix(format.in_float32, depth + 1, columns)


def scaled_stride(depth: int, format: Format) -> int:
    """Of the rows that `scale_operands` writes. It needs no more of them than it reads, and one."""
    return row_stride(4 * round_up(depth, format.columns))


def scale_operands(
    asm: Assembler, format: Format, operands: Rows, count: Int, panels: Share, scaled: Rows
) -> None:
    """Write some panels of normalised operands as a row of steps, and then rows of pairs."""
    for panel in asm.range(*panels, name="operand_panels"):
        source, target = (
            rows._replace(address=rows.address + panel * (4 * format.columns))
            for rows in (operands, scaled)
        )
        v, pairs = Vectors(asm, F32, format.width), target.after(1)
        scaling.scale_columns(
            v, source, count, format.vectors, pairs, target.address, scaling.LEFT_NORM
        )


class Accumulation(NamedTuple):
    """Adds the terms of so many `rows` to some panels of the partial sums."""

    matrix: Matrix  # from `sums_matrix`
    sums: Int
    is_first: Int  # if not 0, the sums are uninitialised
    deltas: Rows
    rows: Int
    stage: Int  # room for one panel of the deltas, and one row more

    def emit(self, asm: Assembler, operands: Rows, panels: Share) -> None:
        format, deltas = self.matrix.format, self.deltas
        for columns, right, out in self._panels(asm, panels):
            upcoming = right.skip(format.columns)
            if deltas.stride > _STAGE_FROM_STRIDE or deltas.dtype != F32:
                right = _staged(asm, right, self.rows, columns, Rows(self.stage, out.stride))
            for row, height in panel_tiles(asm, format, self.matrix.depth, columns):
                asm.comment(f"weight gradients, {height} rows x {columns} columns")
                self._fetch_deltas(asm, upcoming)
                sums = self._prepared(asm, out.after(row), height)
                tile = Tile.over(asm, format, height, columns)
                tile.accumulate(
                    Operand(operands.address + row * 4, range(0, 4 * height, 4), operands.stride),
                    Operand(right.address, range(0, 4 * columns, format.width), right.stride),
                    self.rows,
                    unroll=_UNROLL,
                )
                for index, totals in enumerate(tile.sums):
                    for vector, total in enumerate(totals):
                        place = sums.place(index, vector)
                        total.v.store(place, total + total.v.load(place))

    def emit_scaled(
        self, asm: Assembler, format: Format, scaled: Rows, divisors: Rows, panels: Share
    ) -> None:
        """After `scale_operands`."""
        v, depth, steps = Vectors(asm, F32, format.width), self.matrix.depth - 1, self.stage
        pairs = Rows(self.stage, self.matrix.group_bytes).after(1)
        for columns, deltas, out in self._panels(asm, panels):
            offsets, upcoming = range(0, 4 * columns, format.width), deltas.skip(format.columns)
            bias_sums = self._prepared(asm, out.after(depth), 1)
            biases = [v.zeros() for _ in offsets]
            scaling.scale_columns(
                v,
                deltas,
                self.rows,
                len(offsets),
                pairs,
                steps,
                scaling.RIGHT_NORM,
                factors=divisors,
                totals=biases,
            )
            for vector, total in enumerate(biases):
                v.store(bias_sums.place(0, vector), total + bias_sums.load(v, 0, vector))
            for row, height in row_tiles(asm, depth, format.rows):
                asm.comment(f"weight gradients, {height} rows x {columns} columns")
                self._fetch_deltas(asm, upcoming)
                sums = self._prepared(asm, out.after(row), height)
                tile, row_steps = Tile.over(asm, format, height, columns), scaled.address + row * 4
                left = Operand(row_steps + scaled.stride, range(0, 4 * height, 4), scaled.stride)
                right = Operand(pairs.address, offsets, pairs.stride)
                tile.accumulate(left, right, (self.rows + 1) // 2, unroll=_UNROLL // 2)
                tile.unscale(
                    [row_steps.at(offset) for offset in left.offsets],
                    [steps.at(offset) for offset in offsets],
                    sums.load,
                    sums.place,
                )

    def _panels(self, asm: Assembler, panels: Share) -> Iterator[tuple[int, Rows, Rows]]:
        """Generate a `for` body for each panel's number of columns, its deltas and its sums."""
        matrix, panel_bytes = self.matrix, self.matrix.format.columns * self.deltas.dtype.size
        for panel in asm.range(*panels, name="gradient_panels"):
            for columns in matrix.panel_columns(asm, panel):
                deltas = self.deltas._replace(address=self.deltas.address + panel * panel_bytes)
                yield (
                    columns,
                    deltas,
                    Rows(self.sums + panel * matrix.panel_bytes, matrix.group_bytes),
                )

    def _prepared(self, asm: Assembler, sums: Rows, height: int) -> "_TileSums":
        """Bring a tile's partial sums to the cache, or start them, while the tile is computed."""
        v = Vectors(asm, F32, self.matrix.format.width)
        for is_first in asm.switch(self.is_first, (0, 1), "first"):
            if is_first:
                zeros = v.zeros()
                for offset in range(0, height * sums.stride, v.width):
                    v.store(sums.address.at(offset), zeros)
            else:
                for offset in range(0, height * sums.stride, CACHE_LINE):
                    asm.PREFETCHT0(sums.address.at(offset))
        return _TileSums(sums, v.width)

    def _fetch_deltas(self, asm: Assembler, upcoming: Rows) -> None:
        """A tile's share of the next panel's rows. It advances `upcoming`."""
        if upcoming.stride <= _STAGE_FROM_STRIDE:
            return
        format, cursor = self.matrix.format, upcoming.address
        rows = min(_MOST_FETCHED_ROWS, -(-USUAL_ROWS * format.rows // self.matrix.depth))
        # Counting from the end leaves out a line that this panel shares.
        offsets = range(format.columns * upcoming.dtype.size - 1, -1, -CACHE_LINE)
        for row, offset in product(range(rows), offsets):
            asm.PREFETCHT1(cursor.at(row * upcoming.stride + offset))
        cursor += rows * upcoming.stride


class _TileSums(NamedTuple):
    rows: Rows
    width: int

    def place(self, row: int, vector: int) -> Memory:
        return self.rows.address.at(row * self.rows.stride + vector * self.width)

    def load(self, v: Vectors, row: int, vector: int) -> Vec:
        return v.load(self.place(row, vector))


def _staged(asm: Assembler, source: Rows, count: Int, columns: int, stage: Rows) -> Rows:
    asm.comment("copy a panel of the deltas, for every tile to read in sequence")
    for row in asm.range(0, count, name="stage"):
        values, copy = source.row(row), stage.row(row)
        for span in spans(Vectors(asm), columns, interleave=4):
            span.store(copy, span.load(values))
    return stage


def generate_total(matrix: Matrix, isa: Isa) -> Kernel:
    """Total the partial sums that `sums_matrix` describes."""
    asm = Assembler("total_weight_gradients", isa, TotalArguments, flush_subnormals=True)
    v = Vectors(asm)
    for panel in asm.range(asm.args["first_panel"], asm.args["stop_panel"], name="panels"):
        total = Array(asm.args.sums + panel * matrix.panel_bytes)
        for partial in asm.range(1, asm.args["partials"], name="partials"):
            other = Array(total.address + partial * asm.args["partial_bytes"])
            for span in spans(v, matrix.depth * matrix.format.columns):
                span.store(total, span.load(total) + span.load(other))
        start = panel * matrix.format.columns
        count = (matrix.columns - start).at_most(matrix.format.columns)
        _store_transposed(asm, matrix, total.address, start, count)
    return asm.finish()


def _store_transposed(asm: Assembler, matrix: Matrix, panel: Int, start: Int, count: Int) -> None:
    """Write `count` columns of sums as rows of the gradients, from row `start` on."""
    v, sums, depth = Vectors(asm).fitting(4), Rows(panel, matrix.group_bytes), matrix.depth - 1
    d_bias, bias_sums = Array(asm.args.d_bias + start * 4), sums.row(depth)
    for span in spans(v, count, tail="scalar"):
        span.store(d_bias, span.load(bias_sums))
    # The next panel's sums and gradients, which are as large as this one's.
    upcoming = panel + matrix.panel_bytes, (start + count) * (4 * depth) + asm.args["d_weight"]
    for column in asm.range(0, count, v.lanes, "transpose"):
        # Columns past the end land on the last one, and are written first.
        rows = [(column + ahead).at_most(count - 1) + start for ahead in range(v.lanes)]
        targets = [Array(row * (4 * depth) + asm.args["d_weight"]) for row in rows]
        for span in spans(v, depth):
            for cursor in upcoming:
                asm.PREFETCHT1(cursor.at())
                cursor += v.lanes * v.width
            source = sums.row(span.index).address + column * 4
            square = [v.load(source.at(ahead * sums.stride)) for ahead in range(v.lanes)]
            for target, values in reversed(list(zip(targets, transposed(square), strict=True))):
                span.store(target, values)
