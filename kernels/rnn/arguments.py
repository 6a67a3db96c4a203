"""What the forward kernel takes: its config, its arguments, and the tables that they point to."""

from typing import NamedTuple

from jitgen.dtypes import F32, DType
from jitgen.isa import Isa
from jitgen.kernels.gemm.matrix import Matrix, row_stride
from jitgen.kernels.rnn.config import CellConfig

ROW_ENTRY_BYTES = 16  # a row's index in the batch, then its length


class ForwardConfig(NamedTuple):
    cell: CellConfig
    source: DType = F32  # of x; an integer type holds quantised values
    target: DType = F32  # of y
    activations: DType | None = None  # u8 or s8, with int8 weights
    add_to_output: bool = False
    training: bool = False
    packed: bool = True
    team: bool = False
    unpadded: bool = False  # x, y and attention; see `Batch`


class ForwardArguments(NamedTuple):
    x: int
    x_step: int
    x_row: int
    y: int
    y_step: int
    y_row: int
    h: int  # states are float32 rows in the order of `row_table`, updated in place
    c: int  # see `CellConfig.state_widths`
    scratch: int  # the team's board, then `scratch_slot_bytes` for each of the `chunk_slots`
    weights: int
    row_table: int
    rows: int
    steps: int
    first_step: int
    stop_step: int
    reverse: int
    chunk_slots: int  # how many inputs are multiplied at once; at least `rows`
    attention: int = 0
    attention_step: int = 0
    attention_row: int = 0
    records: int = 0
    slot_table: int = 0
    batch_rows: int = 0
    members: int = 1
    yield_function: int = 0
    member: int = 0


class CellEntry(NamedTuple):
    """The argument `weights` points to one of these, followed by an entry for each product."""

    diagonals: int
    scale: float = 1.0  # the output's quantisation
    shift: float = 0.0


class ProductEntry(NamedTuple):
    weights: int
    bias: int
    column_scales: int = 0
    scale: float = 1.0  # the operand's quantisation
    shift: float = 0.0


def scratch_slot_bytes(cell: CellConfig, isa: Isa) -> int:
    """The scratch for one row of every product's operand and results."""
    matrices = [cell.matrix(product, isa) for product in cell.products]
    return sum(unscaled_stride(m) + m.left_stride + m.sums_stride for m in matrices)


def unscaled_stride(matrix: Matrix) -> int:
    """A scaled operand is written as floats first, since its steps depend on the whole row."""
    return row_stride(4 * matrix.depth) if matrix.format.is_scaled else 0
