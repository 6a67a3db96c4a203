"""The gradients that need no time loop: of the weights and the input, as GEMMs over all steps."""

from typing import NamedTuple

from jitgen.arguments import layout
from jitgen.assembler import Arguments, Assembler, Kernel
from jitgen.dtypes import F32
from jitgen.isa import Isa
from jitgen.kernels.gemm import CACHE_LINE, Operand, Tile, format_for, row_tiles
from jitgen.kernels.matrix import Matrix, Multiplication, Rows, round_up
from jitgen.kernels.rnn.batch import Place
from jitgen.kernels.rnn.cell import Cell, Product
from jitgen.loops import Array, spans
from jitgen.scalars import Int
from jitgen.transpose import transposed
from jitgen.vectors import Vectors

_WEIGHT_BLOCK = 128  # slots summed in registers at a time
INPUT_BLOCK = 48  # slots multiplied at a time


class WeightArguments(NamedTuple):
    panels: int  # a table of `Panel`
    cursor: int  # the next of them, in a counter that the threads share
    stop: int
    records: int
    deltas: int
    slots: int
    scratch: int


class Panel(NamedTuple):
    product: int  # an index into the cell's products
    panel: int
    d_weight: int  # the product's rows of the parameter's gradient
    d_bias: int


class InputConfig(NamedTuple):
    cell: Cell
    add_to_output: bool = False


class InputArguments(NamedTuple):
    dx: int
    dx_step: int
    dx_row: int
    weights: int  # transposed and packed
    records: int
    deltas: int
    first_slot: int
    stop_slot: int
    scratch: int


def weight_matrix(product: Product, isa: Isa) -> Matrix:
    """How a product's deltas are cut into panels."""
    return Matrix(format_for(F32, isa), _WEIGHT_BLOCK, product.columns)


def weight_scratch_bytes(cell: Cell, isa: Isa) -> int:
    """One block of a panel of deltas, and then the panel's sums."""
    format = format_for(F32, isa)
    depth = max(round_up(product.depth + 1, format.lanes) for product in cell.products)
    return round_up((_WEIGHT_BLOCK + depth) * 4 * format.columns, CACHE_LINE)


def input_scratch_bytes(cell: Cell, isa: Isa) -> int:
    return INPUT_BLOCK * cell.transposed_matrix(cell.products[0], isa).sums_stride


def generate_weights(cell: Cell, isa: Isa) -> Kernel:
    """`d_weight = deltas.T @ operands`, where the 1 after each operand gives `d_bias`."""
    asm = Assembler(f"{cell.name}_weight_gradients", isa, WeightArguments, flush_subnormals=True)
    with asm.loop("panels") as loop:
        claimed = asm.integer(1)
        asm.LOCK_XADD(asm.args.cursor.at(), claimed)
        loop.exit_if(claimed >= asm.args["stop"])
        task = Arguments(Panel, claimed * layout(Panel).size + asm.args["panels"])
        for index in asm.switch(task.product, range(len(cell.products)), "product"):
            product, panel = cell.products[index], task.panel
            matrix = weight_matrix(product, isa)
            sums = Rows(asm.args.scratch, matrix.group_bytes).after(_WEIGHT_BLOCK)
            for vectors in matrix.panel_widths(asm, panel):
                _sum_over_slots(asm, cell, product, panel, vectors, sums)
            _store_transposed(asm, product, task, sums)
    return asm.finish()


def _sum_over_slots(
    asm: Assembler, cell: Cell, product: Product, panel: Int, vectors: int, sums: Rows
) -> None:
    v, format = Vectors(asm), format_for(F32, asm.isa)
    record, deltas = cell.record(), cell.deltas(asm.isa)
    delta_type = format_for(cell.weights, asm.isa).left
    columns = range(0, vectors * v.width, v.width)
    for span in spans(v, (product.depth + 1) * format.columns):
        span.store(Array(sums.address), 0)
    for first in asm.range(0, asm.args["slots"], _WEIGHT_BLOCK, "blocks"):
        count = (asm.args.slots - first).at_most(_WEIGHT_BLOCK)
        asm.comment("copy a block of the deltas, for every tile to read in sequence")
        source = Rows(asm.args.deltas, deltas.stride).row(first).address
        source += (panel * format.columns + deltas.offsets[product.name]) * delta_type.size
        staged = asm.args.scratch
        with asm.repeat(count, "stage"):
            for vector in range(vectors):
                value = v.load(source.at(vector * v.lanes, delta_type.size), delta_type)
                v.store(staged.at(vector * v.width), value)
            source += deltas.stride
            staged += sums.stride
        operands = Rows(asm.args.records, record.stride).row(first).address
        operands += 4 * record.offsets[product.name]
        for row, height in row_tiles(asm, product.depth + 1, format.rows):
            tile = Tile(asm, format, height, vectors)
            left = Operand(operands + row * 4, range(0, 4 * height, 4), record.stride)
            tile.accumulate(left, Operand(asm.args.scratch, columns, sums.stride), count, unroll=1)
            out = sums.row(row).address
            for index, totals in enumerate(tile.sums):
                for column, total in zip(columns, totals, strict=True):
                    place = out.at(index * sums.stride + column)
                    v.store(place, total + v.load(place))


def _store_transposed(asm: Assembler, product: Product, task: Arguments, sums: Rows) -> None:
    """Write a panel's sums, which are `[depth][column]`, as rows of the gradients."""
    v, panel_columns = Vectors(asm).fitting(4), format_for(F32, asm.isa).columns
    start = task.panel * panel_columns
    count = (product.columns - start).at_most(panel_columns)
    d_bias, bias_sums = Array(task.d_bias + start * 4), sums.row(product.depth)
    for span in spans(v, count, tail="scalar"):
        span.store(d_bias, span.load(bias_sums))
    for column in asm.range(0, count, v.lanes, "transpose"):
        # Columns past the end land on the last one, and are written first.
        rows = [(column + ahead).at_most(count - 1) + start for ahead in range(v.lanes)]
        targets = [Array(row * (4 * product.depth) + task["d_weight"]) for row in rows]
        for span in spans(v, product.depth):
            source = sums.row(span.index).address + column * 4
            square = transposed(
                [v.load(source.at(ahead * sums.stride)) for ahead in range(v.lanes)]
            )
            for target, values in reversed(list(zip(targets, square, strict=True))):
                span.store(target, values)


def generate_input(config: InputConfig, isa: Isa) -> Kernel:
    """`dx = deltas @ weights`, each row put back at the time and batch row that it came from."""
    cell = config.cell
    asm = Assembler(f"{cell.name}_input_gradient", isa, InputArguments, flush_subnormals=True)
    matrix, record = cell.transposed_matrix(cell.products[0], isa), cell.record()
    deltas = Rows(asm.args.deltas, cell.deltas(isa).stride, matrix.format.left)
    sums = Rows(asm.args.scratch, matrix.sums_stride)
    for first in asm.range(asm.args["first_slot"], asm.args["stop_slot"], INPUT_BLOCK, "blocks"):
        count = (asm.args.stop_slot - first).at_most(INPUT_BLOCK)
        Multiplication(matrix, deltas.after(first), asm.args.weights, sums).emit(asm, count)
        for row in asm.range(0, count, name="scatter"):
            kept = Rows(asm.args.records, record.stride).row(first + row).address
            place = kept.at(record.offsets["place"], 4)
            dx = Place(asm, asm.integer(place), asm.integer(place + 8)).array("dx")
            _copy_row(asm, sums.row(row), dx, cell.inputs, add=config.add_to_output)
    return asm.finish()


def _copy_row(asm: Assembler, source: Array, target: Array, count: int, *, add: bool) -> None:
    for span in spans(Vectors(asm), count, interleave=2):
        span.store(target, span.load(source) + span.load(target) if add else span.load(source))
