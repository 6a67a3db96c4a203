"""The backward pass of one layer in one direction.

for each chunk of steps, last first:
    for each step, last first:
        for each phase of the cell, last first: find its product's deltas, then multiply them
    while the chunk's deltas are in the cache: add to the weights' gradients, and find dx
"""

from functools import partial
from itertools import accumulate
from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.expr.graph import Node
from jitgen.expr.lower import Binding, Lowering
from jitgen.isa import Isa
from jitgen.kernels.gemm import scaling, weight_gradient
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.matrix import Multiplication, Rows, Upcoming, round_up, row_stride
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.cell import ATTENTION, H, diagonal, state
from jitgen.kernels.rnn.config import CellConfig, Product
from jitgen.kernels.rnn.phases import DY, BackwardPhase, derivative, gradient_of
from jitgen.kernels.system.team import BOARD_BYTES_PER_MEMBER, Team
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vec, Vectors

_ONE = 0x3F800000  # in float32
_SPARE_SLOTS = 1  # in each buffer, for a row of steps


class BackwardConfig(NamedTuple):
    cell: CellConfig
    team: bool = False
    unpadded: bool = False  # dy, dx and d_attention; see `Batch`


class BackwardArguments(NamedTuple):
    dy: int
    dy_step: int
    dy_row: int
    dx: int  # 0 if not wanted
    dx_step: int
    dx_row: int
    d_attention: int
    d_attention_step: int
    d_attention_row: int
    carries: int  # a row of `carry_offsets` for each entry of `row_table`, updated in place
    records: int
    slot_table: int
    sums: int  # partial weight gradients, which are added to
    add_to_dx: int
    input_weights: int  # transposed and packed
    hidden_weights: int
    second_weights: int  # of the candidate or the projection
    diagonals: int
    row_table: int
    rows: int
    steps: int
    first_step: int
    stop_step: int
    reverse: int
    scratch: int
    chunk_slots: int  # at least `rows`
    members: int
    yield_function: int
    member: int = 0


def carry_offsets(cell: CellConfig) -> tuple[dict[str, int], int]:
    """Where a row's running gradients are, in floats, and the length of the row."""
    sizes = dict(zip("hc", cell.state_widths)) | {"diagonals": cell.graph.diagonals * cell.units}
    sizes |= {product.name: product.depth for product in cell.products[2:]}
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end
        end += size and row_stride(4 * size) // 4
    return offsets, row_stride(4 * end) // 4


def sums_offsets(cell: CellConfig, isa: Isa) -> list[int]:
    """Where each product's partial weight gradients start, and then where they all end."""
    return [0, *accumulate(cell.gradient_sums(product, isa).nbytes for product in cell.products)]


def chunk_strides(cell: CellConfig, isa: Isa) -> dict[str, int]:
    """Each buffer's bytes for one slot of a chunk, in the order that they follow the board."""
    strides = {product.name: row_stride(4 * (product.depth + 1)) for product in cell.products}
    strides["deltas"] = cell.deltas(isa).stride
    for product in cell.products:
        if (matrix := cell.transposed_matrix(product, isa)).format.is_scaled:
            strides[_scaled_deltas(cell, product, isa)] = matrix.left_stride
        if (format := cell.gradient_format(product, isa)).is_scaled:
            strides[f"scaled {product.name}"] = weight_gradient.scaled_stride(product.depth, format)
    strides["dx"] = cell.transposed_matrix(cell.products[0], isa).sums_stride
    return strides | {"stage": max(cell.gradient_sums(p, isa).group_bytes for p in cell.products)}


def _scaled_deltas(cell: CellConfig, product: Product, isa: Isa) -> str:
    """The name of their buffer, which products with the same deltas share."""
    return f"{product.columns} scaled deltas from {cell.deltas(isa).offsets[product.name]}"


def scratch_bytes(cell: CellConfig, isa: Isa, chunk_slots: int, members: int) -> int:
    strides = chunk_strides(cell, isa)
    slot_bytes = sum(strides.values()) + (members - 1) * strides["stage"]  # each has a stage
    return round_up(
        members * BOARD_BYTES_PER_MEMBER + (chunk_slots + _SPARE_SLOTS) * slot_bytes, 64
    )


def generate(config: BackwardConfig, isa: Isa) -> Kernel:
    name = f"{config.cell.name}_backward_{config.cell.weights}"
    asm = Assembler(name, isa, BackwardArguments, flush_subnormals=True)
    _Backward(asm, config).emit()
    return asm.finish()


class _Backward:
    def __init__(self, asm: Assembler, config: BackwardConfig) -> None:
        self.asm, self.cell = asm, config.cell
        self.v, self.format = Vectors(asm), format_for(self.cell.weights, asm.isa)
        self.batch = batch.Batch(asm, config.unpadded)
        self.team = Team(asm, asm.args.scratch if config.team else None)
        self.record, self.deltas = self.cell.record(), self.cell.deltas(asm.isa)
        self.derivative = derivative(self.cell.graph)
        self.carry_offsets, length = carry_offsets(self.cell)
        self.carries = Rows(asm.args.carries, 4 * length)
        self.chunk: dict[str, Rows] = {}
        free = asm.args.members * BOARD_BYTES_PER_MEMBER + asm.args["scratch"]
        for name, stride in chunk_strides(self.cell, asm.isa).items():
            self.chunk[name] = Rows(free, stride, self.format.left if name == "deltas" else F32)
            free = self.chunk[name].row(asm.args.chunk_slots + _SPARE_SLOTS).address

    def emit(self) -> None:
        asm = self.asm
        step, active = asm.args.stop_step, asm.integer(0)
        with asm.loop("chunks") as chunks:
            chunks.exit_if(step <= asm.args["first_step"])
            chunk_end, slots = step.copy(), asm.integer(0)
            with asm.loop("steps") as steps:
                steps.exit_if(step <= asm.args["first_step"])
                self.batch.grow(active, step - 1)
                steps.exit_if(slots + active > asm.args["chunk_slots"])
                step -= 1
                self._step(step, active, slots)
                slots += active
            self._weight_gradients(slots)
            with asm.when(asm.args.dx != 0, "no_dx"):
                self._input_gradient(step, chunk_end, active, slots)

    def _step(self, step: Int, active: Int, slot: Int) -> None:
        asm, products = self.asm, {product.name: product for product in self.cell.products}
        for index, phase in enumerate(self.derivative.phases):
            asm.comment(f"the deltas of the {phase.product or 'input'} product")
            for share in self.team.split(active):
                records = self._records(step)
                for rank in asm.range(*share, name="gate_rows"):
                    row = _Row(
                        self.batch.place(rank, step),
                        records.row(rank),
                        self.chunk["deltas"].row(slot + rank),
                        self.carries.row(rank),
                    )
                    if index == 0:
                        self._copy_operands(row, slot + rank)
                    self._apply(phase, row, first=index == 0)
                    if phase.product:
                        self._scale_deltas(products[phase.product], slot + rank)
            if phase.product:
                product = products[phase.product]
                self._carry_back(product, self._left(product).after(slot), active, step)

    def _records(self, step: Int) -> Rows:
        return Rows(self.asm.args.records, self.record.stride).after(self.batch.first_slot(step))

    def _deltas(self, product: Product) -> Rows:
        return self.chunk["deltas"].skip(self.deltas.offsets[product.name])

    def _left(self, product: Product) -> Rows:
        """The deltas, as the transposed product reads them."""
        if self.cell.transposed_matrix(product, self.asm.isa).format.is_scaled:
            return self.chunk[_scaled_deltas(self.cell, product, self.asm.isa)]
        return self._deltas(product)

    def _scale_deltas(self, product: Product, slot: Int) -> None:
        if (matrix := self.cell.transposed_matrix(product, self.asm.isa)).format.is_scaled:
            source, left = self._deltas(product).row(slot), self._left(product).row(slot)
            scaling.scale_row(self.asm, matrix, source, left.address)

    def _copy_operands(self, row: "_Row", slot: Int) -> None:
        for product in self.cell.products:
            kept = row.record.skip(self.record.offsets[product.name])
            copy = self.chunk[product.name].row(slot)
            if self.cell.gradient_format(product, self.asm.isa).is_scaled:
                scaling.normalise_row(self.v, kept, copy, product.depth)
            else:
                for span in spans(self.v, product.depth, interleave=2):
                    span.store(copy, batch.rounded_operand(span.load(kept), self.format))
                self.asm.MOV(copy.address.at(product.depth, 4).sized(4), _ONE)
            deltas = row.deltas.skip(self.deltas.offsets[product.name])
            batch.end_operand(self.asm, deltas, product.columns, self.format)

    def _apply(self, phase: BackwardPhase, row: "_Row", *, first: bool) -> None:
        v, places = self.v, self._places(row)
        upcoming_dy = row.place.ahead("dy", places[DY], -2)
        deltas = self._delta_places(phase, row)
        d_attention = None if phase.d_attention is None else v.zeros()
        width = self.cell.result_width(phase.product)
        for span in spans(v, width, interleave=batch.interleaving(v, 4)):
            if first:
                span.prefetch(upcoming_dy)
            loads: dict[Node, Binding] = {node: partial(span.load, places[node]) for node in places}
            attention = row.record.address.at(self.record.offsets["attention"], 4)
            lowering = Lowering(span.v, loads | {ATTENTION: partial(span.v.broadcast, attention)})
            for place, delta in deltas:
                batch.store_operand(span, place, lowering.value(delta), self.format)
            if d_attention is not None and phase.d_attention is not None:
                d_attention += v.widened(lowering.value(phase.d_attention))  # zeros past the tail
            # All are computed before any is stored, because they change in place.
            sums = {node: lowering.value(total) for node, total in phase.sums.items()}
            for node, total in sums.items():
                span.store(places[gradient_of(node)], total)
        if d_attention is not None:
            total = v.fold(d_attention, Vec.__add__)
            total.v.store(row.place.array("d_attention").address.at(), total)

    def _places(self, row: "_Row") -> dict[Node, Array]:
        """Where each vector is that the derivative reads."""
        cell, units = self.cell, self.cell.units
        record = {name: row.record.skip(offset) for name, offset in self.record.offsets.items()}
        carries = {name: row.carries.skip(offset) for name, offset in self.carry_offsets.items()}
        places = {DY: row.place.array("dy"), gradient_of(H): carries["h"]}
        for index in range(1, cell.states):
            places[gradient_of(state(index))] = carries["c"].skip((index - 1) * units)
        for name, operand in cell.graph.operands.items():
            places[operand] = record[name]
            if name in carries:
                places[gradient_of(operand)] = carries[name]
        for index, node in enumerate(self.derivative.recorded):
            places[node] = record["values"].skip(index * units)
        if cell.graph.diagonals:
            diagonals = Array(self.asm.args.diagonals)
            for index in range(cell.graph.diagonals):
                places[diagonal(index)] = diagonals.skip(index * units)
                places[gradient_of(diagonal(index))] = carries["diagonals"].skip(index * units)
        return places

    def _delta_places(self, phase: BackwardPhase, row: "_Row") -> list[tuple[Array, Node]]:
        """A place that two products share is listed once."""
        deltas = {
            self.deltas.offsets[name] + index * self.cell.units: phase.deltas[result]
            for name, results in self.cell.graph.products.items()
            for index, result in enumerate(results)
            if result in phase.deltas
        }
        return [(row.deltas.skip(offset), delta) for offset, delta in deltas.items()]

    def _carry_back(self, product: Product, deltas: Rows, rows: Int, step: Int) -> None:
        asm, matrix = self.asm, self.cell.transposed_matrix(product, self.asm.isa)
        asm.comment(f"the gradient of the {product.name} product's operand")
        to_state = product.name == "hidden"
        for panels in self.team.split(matrix.panels):
            records = None
            if to_state and not self.team.is_shared:
                earlier = self._records((step - 1).at_least(0))
                records = Upcoming(earlier.address, earlier.stride)
            Multiplication(
                matrix,
                deltas,
                asm.args.hidden_weights if to_state else asm.args.second_weights,
                self.carries.skip(self.carry_offsets["h" if to_state else product.name]),
                accumulate=to_state and self.derivative.h_is_direct,
                upcoming=records,
            ).emit(asm, rows, panels, step)

    def _weight_gradients(self, slots: Int) -> None:
        asm = self.asm
        for product, offset in zip(self.cell.products, sums_offsets(self.cell, asm.isa)):
            asm.comment(f"the {product.name} product's weight gradients")
            format = self.cell.gradient_format(product, asm.isa)
            matrix, operands = self.cell.gradient_sums(product, asm.isa), self.chunk[product.name]
            if scaled := self.chunk.get(f"scaled {product.name}"):
                for panels in self.team.split(-(-product.depth // format.columns)):
                    weight_gradient.scale_operands(asm, format, operands, slots, panels, scaled)
            for panels in self.team.split(matrix.panels):
                own = (asm.args.chunk_slots + _SPARE_SLOTS) * asm.args["member"]
                stage, sums = self.chunk["stage"].row(own).address, asm.args.sums + offset
                terms = self._deltas(product), slots, panels, stage
                if scaled:
                    divisors = operands.skip(product.depth)
                    weight_gradient.accumulate_scaled(
                        asm, format, matrix, sums, scaled, divisors, *terms
                    )
                else:
                    weight_gradient.accumulate(asm, matrix, sums, operands, *terms)

    def _input_gradient(self, first_step: Int, stop_step: Int, active: Int, slots: Int) -> None:
        asm, product, sums = self.asm, self.cell.products[0], self.chunk["dx"]
        asm.comment("the input's gradient")
        matrix = self.cell.transposed_matrix(product, asm.isa)
        for start, stop in self.team.split(slots):
            first = asm.integer(start)
            if matrix.format.is_scaled and not any(
                self._left(product) is self._left(other) for other in self.cell.products[1:]
            ):
                for slot in asm.range(first, stop, name="scale_deltas"):
                    self._scale_deltas(product, slot)
            deltas, out = self._left(product).after(first), sums.after(first)
            Multiplication(matrix, deltas, asm.args.input_weights, out).emit(asm, stop - first)
        for _ in self.team.split(1):
            asm.comment("put each row of it at its own time and place")
            running, slot = active.copy(), slots.copy()
            for step in asm.range(first_step, stop_step, name="scatter_steps"):
                self.batch.shrink(running, step)
                slot -= running
                for rank in asm.range(0, running, name="scatter_rows"):
                    self._store_dx(self.batch.place(rank, step), sums.row(slot + rank))

    def _store_dx(self, place: batch.Place, values: Array) -> None:
        dx = place.array("dx")
        upcoming = place.ahead("dx", dx, -8)
        for add in self.asm.switch(self.asm.args.add_to_dx, (1, 0), "add"):
            for span in spans(self.v, self.cell.inputs, interleave=2):
                span.prefetch(upcoming, write=True)
                span.store(dx, span.load(values) + span.load(dx) if add else span.load(values))


class _Row(NamedTuple):
    place: batch.Place
    record: Array
    deltas: Array
    carries: Array
