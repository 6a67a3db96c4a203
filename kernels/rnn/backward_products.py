"""The backward pass's matrix products, and the scratch that they read."""

from functools import partial
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.isa import CACHE_LINE, Isa
from jitgen.kernels.gemm import scaling, weight_gradient
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.matrix import round_up, row_stride
from jitgen.kernels.gemm.multiplication import Rows
from jitgen.kernels.gemm.weight_gradient import Accumulation, PackedOperands
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.config import CellConfig, Product
from jitgen.kernels.system.jobs import BOARD_BYTES_PER_MEMBER
from jitgen.kernels.system.team import Team
from jitgen.simd.loops import Array
from jitgen.simd.vectors import Vectors

_SPARE_SLOTS = 1  # in each of a chunk's buffers, for a row of steps


class ScratchSizes(NamedTuple):
    """In bytes: the team's board, then the buffers of each row, then those of a chunk's slots."""

    board: int
    row: int
    slot: int

    def nbytes(self, rows: int, chunk_slots: int) -> int:
        chunk = (chunk_slots + _SPARE_SLOTS) * self.slot
        return round_up(self.board + rows * self.row + chunk, CACHE_LINE)


def scratch_sizes(cell: CellConfig, isa: Isa, members: int) -> ScratchSizes:
    strides = _chunk_strides(cell, isa)
    slot = sum(strides.values()) + (members - 1) * strides["stage"]  # each member has a stage
    return ScratchSizes(members * BOARD_BYTES_PER_MEMBER, sum(_row_strides(cell).values()), slot)


def _row_strides(cell: CellConfig) -> dict[str, int]:
    """Of the gradients of the operands within a step. That of `h` is there even without one."""
    depths = {"hidden": cell.outputs} | {p.name: p.depth for p in cell.products[1:]}
    return {f"gradient {name}": row_stride(4 * depth) for name, depth in depths.items()}


def _chunk_strides(cell: CellConfig, isa: Isa) -> dict[str, int]:
    strides = {"deltas": cell.deltas(isa).stride}
    for product in cell.products:
        if (matrix := cell.transposed_matrix(product, isa)).format.is_scaled:
            strides[_scaled_deltas(cell, product, isa)] = matrix.left_stride
        format = cell.gradient_format(product, isa)
        strides[f"packed {product.name}"] = weight_gradient.packed_row_bytes(product.depth, format)
        if format.is_scaled:  # each row is followed by its divisor
            strides[f"normalised {product.name}"] = row_stride(4 * (product.depth + 1))
    strides["gradient input"] = cell.transposed_matrix(cell.products[0], isa).sums_stride
    formats = [cell.gradient_format(product, isa) for product in cell.products]
    return strides | {"stage": 4 * max(map(weight_gradient.strip_columns, formats))}


def _scaled_deltas(cell: CellConfig, product: Product, isa: Isa) -> str:
    """The name of their buffer, which products with the same deltas share."""
    return f"{product.columns} scaled deltas from {cell.deltas(isa).offsets[product.name]}"


def scratch_buffers(asm: Assembler, cell: CellConfig) -> dict[str, Rows]:
    """The parts of `ScratchSizes`, by name."""
    buffers, free = {}, asm.args.members * BOARD_BYTES_PER_MEMBER + asm.args["scratch"]
    for strides, count in (
        (_row_strides(cell), asm.args.rows),
        (_chunk_strides(cell, asm.isa), asm.args.chunk_slots + _SPARE_SLOTS),
    ):
        for name, stride in strides.items():
            dtype = format_for(cell.weights, asm.isa).left if name == "deltas" else F32
            buffers[name] = Rows(free, stride, dtype)
            free = buffers[name].row(count).address
    return buffers


class BackwardProduct:
    """What follows from one product's deltas, which are the gradients of its results.

    Its operand's `gradient` is `left @ matrix`, and its weights' is `deltas.T @ operands`.
    """

    def __init__(
        self, asm: Assembler, cell: CellConfig, product: Product, buffers: dict[str, Rows]
    ) -> None:
        self._asm, self._cell, self._product, self.name = asm, cell, product, product.name
        self._format = format_for(cell.weights, asm.isa)
        self._gradient_format = cell.gradient_format(product, asm.isa)
        self._packed, self._stages = buffers[f"packed {product.name}"], buffers["stage"]
        self._normalised = buffers.get(f"normalised {product.name}")
        self._all_deltas = buffers["deltas"]
        self._deltas_offset = cell.deltas(asm.isa).offsets[product.name]
        self.matrix = cell.transposed_matrix(product, asm.isa)
        self.gradient = buffers[f"gradient {product.name}"]
        self.scaled_deltas = None
        if self.matrix.format.is_scaled:
            self.scaled_deltas = buffers[_scaled_deltas(cell, product, asm.isa)]

    def left(self) -> Rows:
        return self.scaled_deltas or self._deltas()

    def _deltas(self) -> Rows:
        return self._all_deltas.skip(self._deltas_offset)

    def _operands(self) -> PackedOperands:
        capacity = self._asm.args.chunk_slots + _SPARE_SLOTS
        return PackedOperands(
            self._gradient_format, self._product.depth, self._packed.address, capacity
        )

    def start_slot(self, slot: Int, record: Array, all_deltas: Array) -> None:
        """Copy the operand out of a record, and fill the deltas' last group."""
        asm, kept = self._asm, record.skip(self._cell.record().offsets[self.name])
        if self._normalised:
            scaling.normalise_row(
                Vectors(asm), kept, self._normalised.row(slot), self._product.depth
            )
        else:
            rounded = partial(batch.rounded_operand, format=self._format)
            self._operands().store_row(asm, slot, kept, rounded)
        deltas = all_deltas.skip(self._deltas_offset)
        batch.end_operand(asm, deltas, self._product.columns, self._format)

    def scale_deltas(self, slot: Int) -> None:
        if self.scaled_deltas:
            source, left = self._deltas().row(slot), self.scaled_deltas.row(slot)
            scaling.scale_row(self._asm, self.matrix, source, left.address)

    def add_weight_gradients(self, team: Team, slots: Int, is_first: Int) -> None:
        asm, cell, product, format = self._asm, self._cell, self._product, self._gradient_format
        asm.comment(f"the {self.name} product's weight gradients")
        operands, divisors = self._operands(), None
        if self._normalised:
            for panels in team.split(operands.panels):
                operands.scale(asm, self._normalised, slots, panels)
            divisors = self._normalised.skip(product.depth)
        for strips in team.split(-(-product.columns // weight_gradient.strip_columns(format))):
            entry = asm.args.sums.at(2 * FIELD_BYTES * cell.products.index(product))
            stage = self._stages.row(operands.capacity * asm.args["member"])
            Accumulation(
                format,
                product.depth,
                product.columns,
                d_weight=asm.integer(entry),
                d_bias=asm.integer(entry + FIELD_BYTES),
                is_first=is_first,
                operands=operands,
                divisors=divisors,
                deltas=self._deltas(),
                rows=slots,
                stage=stage.address,
            ).emit(asm, strips)
