"""Weight gradients: `operands.T @ deltas`, as one GEMM over many rows.

Each operand is followed by a 1, which makes its bias one more weight. A backward kernel adds its
rows to partial sums, in panels of `[depth + 1][column]`, and a last kernel totals them.
"""

from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.isa import Isa
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.matrix import Matrix, Rows
from jitgen.kernels.gemm.tile import Operand, Tile, row_tiles
from jitgen.kernels.system.team import Share
from jitgen.simd.loops import Array, spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vectors

_STAGE_FROM_STRIDE = 2048  # rows further apart than this miss the TLB and defeat the prefetchers


class TotalArguments(NamedTuple):
    sums: int
    partials: int
    partial_bytes: int
    d_weight: int  # [column][depth]
    d_bias: int
    first_panel: int
    stop_panel: int


def sums_matrix(depth: int, columns: int, isa: Isa) -> Matrix:
    """The partial sums for weights `[column][depth]` and their bias."""
    return Matrix(format_for(F32, isa), depth + 1, columns)


def accumulate(
    asm: Assembler,
    matrix: Matrix,
    sums: Int,
    operands: Rows,
    deltas: Rows,
    count: Int,
    panels: Share,
    stage: Int,
) -> None:
    """Add `count` rows' terms to some panels. `stage` has room for one panel of the deltas."""
    format = matrix.format
    for panel in asm.range(*panels, name="gradient_panels"):
        for columns in matrix.panel_columns(asm, panel):
            source = deltas.address + panel * (format.columns * deltas.dtype.size)
            right = deltas._replace(address=source)
            if deltas.stride > _STAGE_FROM_STRIDE or deltas.dtype != F32:
                right = _staged(asm, right, count, columns, Rows(stage, matrix.group_bytes))
            out = Rows(sums + panel * matrix.panel_bytes, matrix.group_bytes)
            for row, height in row_tiles(asm, matrix.depth, format.rows):
                asm.comment(f"weight gradients, {height} rows x {columns} columns")
                tile = Tile.over(asm, format, height, columns)
                offsets = range(0, len(tile.sums[0]) * format.width, format.width)
                left = Operand(operands.address + row * 4, range(0, 4 * height, 4), operands.stride)
                first = out.row(row).address
                for offset in range(0, height * out.stride, 64):
                    asm.PREFETCHT0(first.at(offset))
                tile.accumulate(
                    left, Operand(right.address, offsets, right.stride), count, unroll=1
                )
                for index, totals in enumerate(tile.sums):
                    for offset, total in zip(offsets, totals, strict=True):
                        place = first.at(index * out.stride + offset)
                        total.v.store(place, total + total.v.load(place))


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
    v, depth = Vectors(asm), matrix.depth - 1
    for panel in asm.range(asm.args["first_panel"], asm.args["stop_panel"], name="panels"):
        total = Array(asm.args.sums + panel * matrix.panel_bytes)
        for partial in asm.range(1, asm.args["partials"], name="partials"):
            other = Array(total.address + partial * asm.args["partial_bytes"])
            for span in spans(v, matrix.depth * matrix.format.columns):
                span.store(total, span.load(total) + span.load(other))
        start = panel * matrix.format.columns
        count = (matrix.columns - start).at_most(matrix.format.columns)
        _store_transposed(asm, Rows(total.address, matrix.group_bytes), depth, start, count)
    return asm.finish()


def _store_transposed(asm: Assembler, sums: Rows, depth: int, start: Int, count: Int) -> None:
    """Write `count` columns of sums as rows of the gradients, from row `start` on."""
    v = Vectors(asm).fitting(4)
    d_bias, bias_sums = Array(asm.args.d_bias + start * 4), sums.row(depth)
    for span in spans(v, count, tail="scalar"):
        span.store(d_bias, span.load(bias_sums))
    for column in asm.range(0, count, v.lanes, "transpose"):
        # Columns past the end land on the last one, and are written first.
        rows = [(column + ahead).at_most(count - 1) + start for ahead in range(v.lanes)]
        targets = [Array(row * (4 * depth) + asm.args["d_weight"]) for row in rows]
        for span in spans(v, depth):
            source = sums.row(span.index).address + column * 4
            square = [v.load(source.at(ahead * sums.stride)) for ahead in range(v.lanes)]
            for target, values in reversed(list(zip(targets, transposed(square), strict=True))):
                span.store(target, values)
