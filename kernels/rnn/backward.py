"""The reverse time loop of one layer in one direction.

It carries the states' gradients back, and leaves each product's deltas for `gradients`.
"""

from collections.abc import Callable
from typing import NamedTuple

from jitgen.assembler import Assembler, Kernel
from jitgen.isa import Isa
from jitgen.kernels.gemm import format_for
from jitgen.kernels.matrix import Multiplication, Rows, row_stride
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.cell import Cell, Product
from jitgen.kernels.rnn.derivatives import BackStep, derivatives
from jitgen.kernels.team import Team
from jitgen.loops import Array, Span, spans
from jitgen.scalars import Int
from jitgen.vectors import Lanewise, Vec, Vectors


class BackwardConfig(NamedTuple):
    cell: Cell
    team: bool = False


class BackwardArguments(NamedTuple):
    dy: int
    dy_step: int
    dy_row: int
    d_attention: int
    d_attention_step: int
    d_attention_row: int
    carries: int  # a row of `carry_offsets` for each entry of `row_table`, updated in place
    records: int
    deltas: int
    slot_table: int
    hidden_weights: int  # transposed and packed
    second_weights: int  # of the candidate or the projection
    peephole: int
    row_table: int
    rows: int
    steps: int
    first_step: int
    stop_step: int
    reverse: int
    board: int
    members: int
    yield_function: int
    member: int = 0


def carry_offsets(cell: Cell) -> tuple[dict[str, int], int]:
    """Where a row's running gradients are, in floats, and the length of the row."""
    sizes = {"h": cell.outputs, "c": cell.units * (cell.kind == "lstm")}
    sizes["peephole"] = 3 * cell.units * cell.peephole
    sizes |= {product.name: product.depth for product in cell.products[2:]}
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end
        end += size and row_stride(4 * size) // 4
    return offsets, row_stride(4 * end) // 4


def generate(config: BackwardConfig, isa: Isa) -> Kernel:
    name = f"{config.cell.name}_backward_{config.cell.weights}"
    asm = Assembler(name, isa, BackwardArguments, flush_subnormals=True)
    _Backward(asm, config).emit()
    return asm.finish()


class _Backward:
    def __init__(self, asm: Assembler, config: BackwardConfig) -> None:
        self.asm, self.cell = asm, config.cell
        self.v, self.format = Vectors(asm), format_for(self.cell.weights, asm.isa)
        self.batch, self.team = batch.Batch(asm), Team(asm, asm.args.board if config.team else None)
        self.record, self.deltas = self.cell.record(), self.cell.deltas(asm.isa)
        self.carry_offsets, length = carry_offsets(self.cell)
        self.carries = Rows(asm.args.carries, 4 * length)

    def emit(self) -> None:
        asm = self.asm
        step, active = asm.args.stop_step, asm.integer(0)
        with asm.repeat(step - asm.args["first_step"], "steps"):
            step -= 1
            self.batch.grow(active, step)
            slot = self.batch.first_slot(step)
            records = Rows(asm.args.records, self.record.stride).after(slot)
            deltas = Rows(asm.args.deltas, self.deltas.stride, self.format.left).after(slot)
            stages = zip(self.cell.products[:0:-1], derivatives(self.cell), strict=True)
            for index, (product, derivative) in enumerate(stages):
                asm.comment(f"the deltas of the {product.name} product")
                for share in self.team.split(active):
                    for rank in asm.range(*share, name="gate_rows"):
                        row = _Row(
                            self.batch.place(rank, step),
                            records.row(rank),
                            deltas.row(rank),
                            self.carries.row(rank),
                        )
                        self._apply(derivative, product, row, first=index == 0)
                self._multiply(product, deltas, active, step)

    def _apply(
        self, derivative: Callable[[BackStep], None], product: Product, row: "_Row", *, first: bool
    ) -> None:
        cell, v = self.cell, self.v
        dy = row.place.array("dy")
        d_attention = v.zeros() if first and cell.attention else None
        units = cell.projection if product.name == "projection" else cell.units
        for span in spans(v, units, interleave=batch.interleaving(v) // 2):
            derivative(_BackStep(self, row, span, dy, d_attention))
        if first:
            for each in cell.products:
                deltas = row.deltas.skip(self.deltas.offsets[each.name])
                batch.end_operand(self.asm, deltas, each.columns, self.format)
        if d_attention is not None:
            total = v.fold(d_attention, Vec.__add__)
            total.v.store(row.place.array("d_attention").address.at(), total)

    def _multiply(self, product: Product, deltas: Rows, rows: Int, step: Int) -> None:
        asm, matrix = self.asm, self.cell.transposed_matrix(product, self.asm.isa)
        asm.comment(f"the gradient of the {product.name} product's operand")
        to_state = product.name == "hidden"
        for panels in self.team.split(matrix.panels):
            left = deltas.address + self.deltas.offsets[product.name] * deltas.dtype.size
            out = self.carries.address + 4 * self.carry_offsets["h" if to_state else product.name]
            Multiplication(
                matrix,
                deltas._replace(address=left),
                asm.args.hidden_weights if to_state else asm.args.second_weights,
                self.carries._replace(address=out),
                accumulate=to_state,
            ).emit(asm, rows, panels, step)


class _Row(NamedTuple):
    place: batch.Place
    record: Array
    deltas: Array
    carries: Array


class _BackStep:
    """The `BackStep` that the derivatives see."""

    def __init__(
        self, kernel: _Backward, row: _Row, span: Span, dy: Array, d_attention: Vec | None
    ) -> None:
        self.cell, self._kernel, self._row, self._span = kernel.cell, kernel, row, span
        self._dy, self._d_attention = dy, d_attention

    def _carry(self, name: str) -> Array:
        return self._row.carries.skip(self._kernel.carry_offsets[name])

    def kept(self, field: str, gate: int = 0) -> Vec:
        offset = self._kernel.record.offsets[field] + gate * self.cell.units
        return self._span.load(self._row.record.skip(offset))

    def d_output(self) -> Vec:
        return self._span.load(self._dy) + self.carried("h")

    def carried(self, name: str) -> Vec:
        return self._span.load(self._carry(name))

    def carry(self, name: str, value: Lanewise) -> None:
        self._span.store(self._carry(name), value)

    def unclipped(self, gate: int, d_z: Vec) -> Vec:
        if self.cell.clip is None:
            return d_z
        return d_z.v.where(abs(self.kept("preactivations", gate)) > self.cell.clip, 0, d_z)

    def delta(self, product: str, gate: int, value: Vec) -> None:
        offset = self._kernel.deltas.offsets[product] + gate * self.cell.units
        batch.store_operand(self._span, self._row.deltas.skip(offset), value, self._kernel.format)

    def peephole(self, index: int) -> Vec:
        return self._span.load(Array(self._kernel.asm.args.peephole).skip(index * self.cell.units))

    def add_d_peephole(self, index: int, d_z: Vec, c: Vec) -> None:
        total = self._carry("peephole").skip(index * self.cell.units)
        self._span.store(total, d_z.v.fma(d_z, c, self._span.load(total)))

    def attention(self) -> Vec | None:
        if not self.cell.attention:
            return None
        offset = self._kernel.record.offsets["attention"]
        return self._span.v.broadcast(self._row.record.address.at(offset, 4))

    def add_d_attention(self, terms: Vec) -> None:
        assert self._d_attention is not None
        self._d_attention += self._d_attention.v.widened(terms)  # inactive lanes hold zeros
