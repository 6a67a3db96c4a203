"""The forward pass of one layer in one direction: products, gates and the time loop in one kernel.

for each chunk of steps:
    gather the chunk's inputs and multiply them all by the input weights
    for each step:
        for each phase of the cell: multiply, then emit the part of its graph that follows
"""

from functools import partial
from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.expr.graph import Node
from jitgen.expr.lower import Binding, Lowering
from jitgen.isa import Isa
from jitgen.kernels.gemm.multiplication import Upcoming
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.arguments import CellEntry, ForwardArguments, ForwardConfig
from jitgen.kernels.rnn.batch import Chunk, Step
from jitgen.kernels.rnn.cell import ATTENTION, diagonal, state
from jitgen.kernels.rnn.forward_products import Entry, ForwardProduct
from jitgen.kernels.rnn.phases import ForwardPhase, forward_phases
from jitgen.kernels.system.jobs import BOARD_BYTES_PER_MEMBER
from jitgen.kernels.system.team import Team
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.vectors import Vec, Vectors

_X_PREFETCH_STEPS, _Y_PREFETCH_STEPS = 2, 1


class _Row(NamedTuple):
    """Where one row's vectors are at one step."""

    sums: dict[str, Array]  # of each product
    operands: dict[str, Array]  # of the products within a step
    states: list[Array]
    y: Array
    upcoming_y: Array
    attention: Array | None
    diagonals: list[Array]
    record: Array | None  # for the backward pass


def generate(config: ForwardConfig, isa: Isa) -> Kernel:
    name = f"{config.cell.name}_forward_{config.cell.weights}"
    asm = Assembler(name, isa, ForwardArguments, flush_subnormals=True)
    for equation in str(config.cell.graph).splitlines():
        asm.comment(equation)
    _Forward(asm, config).emit()
    return asm.finish()


class _Forward:
    def __init__(self, asm: Assembler, config: ForwardConfig) -> None:
        self.asm, self.config, self.cell = asm, config, config.cell
        self.v, self.entry = Vectors(asm), Entry(asm, CellEntry)
        self.batch = batch.Batch(asm, config.unpadded)
        self.team = Team(asm, asm.args.scratch if config.team else None)
        self.x_ahead = self.batch.distance("x", _X_PREFETCH_STEPS)
        self.y_ahead = self.batch.distance("y", _Y_PREFETCH_STEPS)
        self.products: dict[str, ForwardProduct] = {}
        free = asm.args.members * BOARD_BYTES_PER_MEMBER + asm.args["scratch"]
        for product in self.cell.products:
            count = asm.args.chunk_slots if product.name == "input" else asm.args.rows
            made = ForwardProduct(asm, self.cell, product, config.activations, free, count)
            self.products[product.name], free = made, made.end
        self.input, *self.recurrent = self.products.values()

    def emit(self) -> None:
        for chunk in self.batch.chunks():
            self._stage_operands(chunk)
            self._multiply(self.input, chunk.slots, chunk.start)
            for step in self.batch.steps(chunk):
                for index, phase in enumerate(forward_phases(self.cell.graph)):
                    if phase.product:
                        self._multiply(self.products[phase.product], step.rows, step.index)
                    self._apply(phase, step, is_first=index == 0)

    def _stage_operands(self, chunk: Chunk) -> None:
        asm = self.asm
        for share in self.team.split(chunk.slots):
            if "hidden" in self.products:
                with asm.when(chunk.start == asm.args["first_step"], "resumed"):
                    asm.comment("the initial state, as the first product's operand")
                    for rank in asm.range(share.start, chunk.rows.at_most(share.stop), name="h"):
                        self._stage_state(rank)
            asm.comment("the chunk's inputs, in consecutive rows")
            for slot, place in self.batch.slots(chunk, share):
                self._stage_input(slot, place)

    def _stage_state(self, rank: Int) -> None:
        hidden = self.products["hidden"]
        h, operand = self._states(rank)[0], hidden.operands.row(rank)
        for span in spans(self.v, self.cell.outputs):
            hidden.store(span, operand, span.load(h))
        for product in self.recurrent:
            product.pad(product.operands.row(rank))
        hidden.scale(rank)

    def _stage_input(self, slot: Int, place: batch.Place) -> None:
        x, operand = place.array("x", self.config.source), self.input.operands.row(slot)
        upcoming = batch.moved(x, self.x_ahead)
        for span in spans(self.v, self.cell.inputs, interleave=2):
            span.prefetch(upcoming)
            self.input.store(span, operand, span.load(x), is_quantised=not x.dtype.is_float)
        self.input.pad(operand)
        self.input.scale(slot)

    def _multiply(self, product: ForwardProduct, rows: Int, step: Int) -> None:
        asm, config = self.asm, self.config
        asm.comment(f"the {product.name} product")
        for panels in self.team.split(product.matrix.panels):
            upcoming = None
            if config.training and product.name == "hidden" and not config.team:
                records = self.batch.records(self.cell, step)
                upcoming = Upcoming(records.address, records.stride)
            if config.packed:
                product.multiplication(upcoming).emit(asm, rows, panels, step)
            else:
                product.multiplication(upcoming).emit_unpacked(asm, rows, panels)

    def _apply(self, phase: ForwardPhase, step: Step, *, is_first: bool) -> None:
        asm, width = self.asm, self.cell.result_width(phase.product)
        asm.comment(f"the gates after the {phase.product or 'input'} product")
        interleave = batch.interleaving(self.v, phase.long_chains // 2 + 1)  # half can overlap
        for share in self.team.split(step.rows):
            records = self.batch.records(self.cell, step.index) if self.config.training else None
            for rank in asm.range(*share, name="gate_rows"):
                row = self._row(phase, step, rank, records and records.row(rank))
                if is_first and row.record:
                    x = self.input.operands.row(step.first_slot + rank)
                    self._record_inputs(row.record, x, row.attention)
                for span in spans(self.v, width, interleave=interleave):
                    self._emit_phase(phase, span, row)
            for name in [*phase.operands, *["hidden"] * (0 in phase.states)]:
                if name in self.products and self.products[name].matrix.format.is_scaled:
                    for rank in asm.range(*share, name="scale_rows"):
                        self.products[name].scale(rank)

    def _emit_phase(self, phase: ForwardPhase, span: Span, row: _Row) -> None:
        stores = {}
        if row.record:
            offsets = self.cell.recorded_in(phase).items()
            stores = {node: partial(span.store, row.record.skip(at)) for node, at in offsets}
        lowering = Lowering(span.v, self._loads(span, row), stores)
        lowering.overlap(phase.roots)
        # All are computed before any is stored, because the states change in place.
        values = {node: lowering.value(node) for node in [*phase.roots, *stores]}
        for name, node in phase.operands.items():
            self.products[name].store(span, row.operands[name], values[node])
        for index, node in phase.states.items():
            span.store(row.states[index], values[node])
        if 0 in phase.states:
            self._output(span, row, values[phase.states[0]])

    def _loads(self, span: Span, row: _Row) -> dict[Node, Binding]:
        def result(name: str, sums: Array) -> Vec:
            if name == "input":  # made a while ago, so the next row's may have left the cache
                span.prefetch(sums.skip(self.input.sums.stride // 4))
            return span.load(sums)

        places = {state(index): place for index, place in enumerate(row.states)}
        places |= {diagonal(index): place for index, place in enumerate(row.diagonals)}
        loads: dict[Node, Binding] = {node: partial(span.load, places[node]) for node in places}
        for name, results in self.cell.graph.products.items():
            for index, node in enumerate(results):
                loads[node] = partial(result, name, row.sums[name].skip(index * self.cell.units))
        if row.attention is not None:
            loads[ATTENTION] = partial(span.v.broadcast, row.attention.address.at())
        return loads

    def _output(self, span: Span, row: _Row, h: Vec) -> None:
        if "hidden" in self.products:
            self.products["hidden"].store(span, row.operands["hidden"], h)
        span.prefetch(row.upcoming_y, write=True)
        if self.config.add_to_output:
            h = h + span.load(row.y)
        span.store(row.y, h if row.y.dtype.is_float else self.entry.quantised(h))

    def _row(self, phase: ForwardPhase, step: Step, rank: Int, record: Array | None) -> _Row:
        cell, place, slot = self.cell, self.batch.place(rank, step.index), step.first_slot + rank
        y = place.array("y", self.config.target)
        return _Row(
            sums={"input": self.input.sums.row(slot)}
            | {product.name: product.sums.row(rank) for product in self.recurrent},
            operands={product.name: product.operands.row(rank) for product in self.recurrent},
            states=self._states(rank),
            y=y,
            upcoming_y=batch.moved(y, self.y_ahead),
            attention=place.array("attention") if cell.attention else None,
            diagonals=self._diagonals(),
            record=record,
        )

    def _record_inputs(self, record: Array, x: Array, attention: Array | None) -> None:
        offsets = self.cell.record().offsets
        for span in spans(self.v, self.cell.inputs, interleave=2):
            span.store(record.skip(offsets["input"]), span.load(x))
        if attention is not None:
            one = Span(self.v.fitting(1), 0)
            one.store(record.skip(offsets["attention"]), one.load(attention))

    def _states(self, rank: Int) -> list[Array]:
        return self.batch.states(self.cell, ("h", "c"), rank)

    def _diagonals(self) -> list[Array]:
        if not self.cell.graph.diagonals:
            return []
        first = Array(self.asm.integer(self.entry.field("diagonals")))
        return [first.skip(i * self.cell.units) for i in range(self.cell.graph.diagonals)]
