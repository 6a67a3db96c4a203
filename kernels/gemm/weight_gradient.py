"""Weight gradients: `operands.T @ deltas`, as one GEMM over many rows.

Each operand is followed by a 1, which makes its bias one more weight. A backward kernel adds its
rows to partial sums, in panels of `[depth + 1][column]`, and a last kernel totals them.

In a scaled format, the rows are the depth, so they share their steps. Lest a loud operand drown the
others, each is normalised and its deltas grow to match. Its divisor takes the place of the 1, and
the biases' gradients are summed in float32.
"""

from collections.abc import Callable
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
from jitgen.simd.vectors import Vectors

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


def accumulate_scaled(
    asm: Assembler,
    format: Format,
    matrix: Matrix,
    sums: Int,
    scaled: Rows,
    divisors: Rows,
    deltas: Rows,
    count: Int,
    panels: Share,
    stage: Int,
) -> None:
    """As `accumulate`, after `scale_operands`. The stage needs one row more."""
    v, depth = Vectors(asm, F32, format.width), matrix.depth - 1
    pairs = Rows(stage, matrix.group_bytes).after(1)
    for panel in asm.range(*panels, name="gradient_panels"):
        for columns in matrix.panel_columns(asm, panel):
            offsets = range(0, 4 * columns, format.width)
            out = Rows(sums + panel * matrix.panel_bytes, matrix.group_bytes)
            biases = [v.zeros() for _ in offsets]
            scaling.scale_columns(
                v,
                deltas._replace(address=deltas.address + panel * (4 * format.columns)),
                count,
                len(offsets),
                pairs,
                stage,
                scaling.RIGHT_NORM,
                factors=divisors,
                totals=biases,
            )
            for offset, total in zip(offsets, biases, strict=True):
                place = out.address.at(depth * out.stride + offset)
                v.store(place, total + v.load(place))
            right = Operand(pairs.address, offsets, pairs.stride)
            for row, height in row_tiles(asm, depth, format.rows):
                asm.comment(f"weight gradients, {height} rows x {columns} columns")
                tile, steps = Tile.over(asm, format, height, columns), scaled.address + row * 4
                left = Operand(steps + scaled.stride, range(0, 4 * height, 4), scaled.stride)
                place_of = _fetched(asm, out.after(row), height, format)
                tile.accumulate(left, right, (count + 1) // 2, unroll=_UNROLL // 2)
                tile.unscale(
                    [steps.at(offset) for offset in left.offsets],
                    [stage.at(offset) for offset in offsets],
                    lambda v, row, vector, place_of=place_of: v.load(place_of(row, vector)),  # type: ignore[misc]
                    place_of,
                )


def _fetched(
    asm: Assembler, sums: Rows, height: int, format: Format
) -> Callable[[int, int], Memory]:
    """Prefetch a tile's partial sums, and give the place of each row and vector."""
    for offset in range(0, height * sums.stride, CACHE_LINE):
        asm.PREFETCHT0(sums.address.at(offset))
    return lambda row, vector: sums.address.at(row * sums.stride + vector * format.width)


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
            for row, height in panel_tiles(asm, format, matrix.depth, columns):
                asm.comment(f"weight gradients, {height} rows x {columns} columns")
                tile = Tile.over(asm, format, height, columns)
                offsets = range(0, len(tile.sums[0]) * format.width, format.width)
                left = Operand(operands.address + row * 4, range(0, 4 * height, 4), operands.stride)
                place_of = _fetched(asm, out.after(row), height, format)
                tile.accumulate(
                    left, Operand(right.address, offsets, right.stride), count, unroll=_UNROLL
                )
                for index, totals in enumerate(tile.sums):
                    for vector, total in enumerate(totals):
                        place = place_of(index, vector)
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
