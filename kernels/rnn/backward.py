"""The backward pass of one layer in one direction.

for each chunk of steps, last first:
    for each step, last first:
        for each phase of the cell, last first: find its product's deltas, then multiply them
    while the chunk's deltas are in the cache: add to the weights' gradients, and find dx
"""

from functools import partial
from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.expr.graph import Node
from jitgen.expr.lower import Binding, Lowering
from jitgen.isa import Isa
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.multiplication import Multiplication, Upcoming
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.backward_products import BackwardProduct, scratch_buffers
from jitgen.kernels.rnn.batch import Chunk, Step
from jitgen.kernels.rnn.cell import ATTENTION, H, diagonal, state
from jitgen.kernels.rnn.config import CellConfig
from jitgen.kernels.rnn.phases import DY, BackwardPhase, derivative, gradient_of
from jitgen.kernels.system.team import Team
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vec, Vectors

# How many steps ahead each is fetched.
_DY_PREFETCH_STEPS, _DX_PREFETCH_STEPS = 2, 8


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
    d_attention: int  # added to
    d_attention_step: int
    d_attention_row: int
    input_weights: int  # transposed and packed
    hidden_weights: int
    second_weights: int  # of the candidate or the projection
    diagonals: int
    d_h: int  # these three have a row for each entry of `row_table`, updated in place
    d_c: int
    d_diagonals: int
    records: int
    slot_table: int
    batch_rows: int
    sums: int  # for each product, the addresses of the weights' and the bias's gradients
    starts_sums: int  # if not 0, they are uninitialised; otherwise they are added to
    add_to_dx: int
    row_table: int
    rows: int
    steps: int
    first_step: int
    stop_step: int
    reverse: int
    scratch: int  # see `ScratchSizes`
    chunk_slots: int  # at least `rows`
    members: int
    yield_function: int
    member: int = 0


class _Row(NamedTuple):
    """One row at one step."""

    rank: Int
    place: batch.Place
    record: Array
    deltas: Array


def generate(config: BackwardConfig, isa: Isa) -> Kernel:
    name = f"{config.cell.name}_backward_{config.cell.weights}"
    asm = Assembler(name, isa, BackwardArguments, flush_subnormals=True)
    _Backward(asm, config).emit()
    return asm.finish()


class _Backward:
    def __init__(self, asm: Assembler, config: BackwardConfig) -> None:
        self.asm, self.cell, self.derivative = asm, config.cell, derivative(config.cell.graph)
        self.v, self.format = Vectors(asm), format_for(self.cell.weights, asm.isa)
        self.batch = batch.Batch(asm, config.unpadded)
        self.team = Team(asm, asm.args.scratch if config.team else None)
        self.dy_ahead = self.batch.distance("dy", -_DY_PREFETCH_STEPS)
        self.dx_ahead = self.batch.distance("dx", -_DX_PREFETCH_STEPS)
        buffers = scratch_buffers(asm, self.cell)
        self.deltas, self.d_h = buffers["deltas"], buffers["gradient hidden"]
        self.products = {
            product.name: BackwardProduct(asm, self.cell, product, buffers)
            for product in self.cell.products
        }
        self.input, *self.recurrent = self.products.values()

    def emit(self) -> None:
        starts_sums = self.asm.integer(self.asm.args["starts_sums"])
        self._move_d_h(into_scratch=True)
        for chunk in self.batch.chunks_backward():
            for step in self.batch.steps_backward(chunk):
                for index, phase in enumerate(self.derivative.phases):
                    self._find_deltas(phase, step, is_first=index == 0)
                    if phase.product:
                        self._carry_back(self.products[phase.product], step)
            for product in self.products.values():
                product.add_weight_gradients(self.team, chunk.slots, starts_sums)
            starts_sums.set(0)
            with self.asm.when(self.asm.args.dx != 0, "no_dx"):
                self._input_gradient(chunk)
        self._move_d_h(into_scratch=False)

    def _move_d_h(self, *, into_scratch: bool) -> None:
        self.asm.comment("the gradient of h, which a product writes in whole vectors")
        for share in self.team.split(self.asm.args.rows):
            for rank in self.asm.range(*share, name="d_h"):
                given, own = self._d_states(rank)[0], self.d_h.row(rank)
                source, target = (given, own) if into_scratch else (own, given)
                for span in spans(self.v, self.cell.outputs):
                    span.store(target, span.load(source))

    def _find_deltas(self, phase: BackwardPhase, step: Step, *, is_first: bool) -> None:
        self.asm.comment(f"the deltas of the {phase.product or 'input'} product")
        for share in self.team.split(step.rows):
            records = self.batch.records(self.cell, step.index)
            for rank in self.asm.range(*share, name="gate_rows"):
                slot, place = step.first_slot + rank, self.batch.place(rank, step.index)
                row = _Row(rank, place, records.row(rank), self.deltas.row(slot))
                for product in self.products.values() if is_first else ():
                    product.start_slot(slot, row.record, row.deltas)
                self._emit_phase(phase, row, is_first=is_first)
                if phase.product:
                    self.products[phase.product].scale_deltas(slot)

    def _emit_phase(self, phase: BackwardPhase, row: _Row, *, is_first: bool) -> None:
        v, places, deltas = self.v, self._places(row), self._delta_places(phase, row)
        upcoming_dy = batch.moved(places[DY], self.dy_ahead)
        attention = row.record.address.at(self.cell.record().offsets["attention"], 4)
        d_attention = None if phase.d_attention is None else v.zeros()
        width = self.cell.result_width(phase.product)
        for span in spans(v, width, interleave=batch.interleaving(v, 4)):
            if is_first:
                span.prefetch(upcoming_dy)
            loads: dict[Node, Binding] = {node: partial(span.load, places[node]) for node in places}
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
            total, target = v.fold(d_attention, Vec.__add__), row.place.array("d_attention").address
            total.v.store(target.at(), total + total.v.load(target.at()))

    def _places(self, row: _Row) -> dict[Node, Array]:
        """Where each vector is that the derivative reads."""
        cell, units, args = self.cell, self.cell.units, self.asm.args
        record = {name: row.record.skip(offset) for name, offset in cell.record().offsets.items()}
        places = {DY: row.place.array("dy"), gradient_of(H): self.d_h.row(row.rank)}
        for index, place in enumerate(self._d_states(row.rank)[1:], 1):
            places[gradient_of(state(index))] = place
        for name, operand in cell.graph.operands.items():
            places[operand] = record[name]
            if name not in ("input", "hidden"):
                places[gradient_of(operand)] = self.products[name].gradient.row(row.rank)
        for index, node in enumerate(self.derivative.recorded):
            places[node] = record["values"].skip(index * units)
        if count := cell.graph.diagonals:
            diagonals = Array(args.diagonals)
            gradients = Array(row.rank * (4 * count * units) + args["d_diagonals"])
            for index in range(count):
                places[diagonal(index)] = diagonals.skip(index * units)
                places[gradient_of(diagonal(index))] = gradients.skip(index * units)
        return places

    def _delta_places(self, phase: BackwardPhase, row: _Row) -> list[tuple[Array, Node]]:
        """A place that two products share is listed once."""
        offsets = self.cell.deltas(self.asm.isa).offsets
        deltas = {
            offsets[name] + index * self.cell.units: phase.deltas[result]
            for name, results in self.cell.graph.products.items()
            for index, result in enumerate(results)
            if result in phase.deltas
        }
        return [(row.deltas.skip(offset), delta) for offset, delta in deltas.items()]

    def _d_states(self, rank: Int) -> list[Array]:
        return self.batch.states(self.cell, ("d_h", "d_c"), rank)

    def _carry_back(self, product: BackwardProduct, step: Step) -> None:
        asm, to_state = self.asm, product.name == "hidden"
        asm.comment(f"the gradient of the {product.name} product's operand")
        deltas = product.left().after(step.first_slot)
        for panels in self.team.split(product.matrix.panels):
            upcoming = None
            if to_state and not self.team.is_shared:
                records = self.batch.records(self.cell, (step.index - 1).at_least(0))
                upcoming = Upcoming(records.address, records.stride)
            Multiplication(
                product.matrix,
                deltas,
                asm.args.hidden_weights if to_state else asm.args.second_weights,
                product.gradient,
                accumulate=to_state and self.derivative.h_is_direct,
                upcoming=upcoming,
            ).emit(asm, step.rows, panels, step.index)

    def _input_gradient(self, chunk: Chunk) -> None:
        asm, product = self.asm, self.input
        asm.comment("the input's gradient")
        is_shared = any(product.scaled_deltas is other.scaled_deltas for other in self.recurrent)
        for share in self.team.split(chunk.slots):
            first = asm.integer(share.start)
            if product.scaled_deltas and not is_shared:
                for slot in asm.range(*share, name="scale_deltas"):
                    product.scale_deltas(slot)
            deltas, dx = product.left().after(first), product.gradient.after(first)
            multiplication = Multiplication(product.matrix, deltas, asm.args.input_weights, dx)
            multiplication.emit(asm, share.stop - first)
            asm.comment("put each row of it at its own time and place")
            for slot, place in self.batch.slots(chunk, share):
                self._store_dx(place, product.gradient.row(slot))

    def _store_dx(self, place: batch.Place, values: Array) -> None:
        dx = place.array("dx")
        upcoming = batch.moved(dx, self.dx_ahead)
        for add in self.asm.switch(self.asm.args.add_to_dx, (1, 0), "add"):
            for span in spans(self.v, self.cell.inputs, interleave=2):
                span.prefetch(upcoming, write=True)
                span.store(dx, span.load(values) + span.load(dx) if add else span.load(values))
