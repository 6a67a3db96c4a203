"""The forward pass of one layer in one direction: products, gates and the time loop in one kernel.

for each chunk of steps:
    gather the chunk's inputs and multiply them all by the input weights
    for each step:
        for each phase of the cell: multiply, then emit the part of its graph that follows
"""

from functools import partial
from itertools import takewhile
from typing import NamedTuple

from jitgen.asm.arguments import layout, offset_of
from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, S8, DType
from jitgen.expr.graph import Node
from jitgen.expr.lower import LONG_CHAIN, Binding, Lowering
from jitgen.expr.ops import OPS
from jitgen.isa import Isa
from jitgen.kernels.gemm import scaling
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.matrix import Matrix, Multiplication, Rows, Upcoming, row_stride
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.cell import ATTENTION, H, diagonal, state
from jitgen.kernels.rnn.config import CellConfig, Product
from jitgen.kernels.rnn.phases import ForwardPhase, derivative, forward_phases
from jitgen.kernels.system.team import BOARD_BYTES_PER_MEMBER, Team
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.vectors import Vec, Vectors

_PREFETCH_STEPS = 2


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


class ForwardArguments(NamedTuple):
    x: int
    x_step: int
    x_row: int
    y: int
    y_step: int
    y_row: int
    h: int  # states are float32 rows in the order of `row_table`, updated in place
    c: int  # see `CellConfig.state_widths`
    scratch: int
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
    members: int = 1
    yield_function: int = 0
    member: int = 0


def slot_bytes(cell: CellConfig, isa: Isa) -> int:
    """After the team's board, scratch has each product's operands and results for a chunk."""
    matrices = [cell.matrix(product, isa) for product in cell.products]
    return sum(_unscaled_stride(m) + m.left_stride + m.sums_stride for m in matrices)


def _unscaled_stride(matrix: Matrix) -> int:
    """A scaled operand is written as floats first, since its steps depend on the whole row."""
    return row_stride(4 * matrix.depth) if matrix.format.is_scaled else 0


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
        self.v, self.format = Vectors(asm), format_for(self.cell.weights, asm.isa)
        self.batch = batch.Batch(asm, config.unpadded)
        self.products = {product.name: product for product in self.cell.products}
        self.team = Team(asm, asm.args.scratch if config.team else None)
        self.operands: dict[str, Rows] = {}
        self.scaled: dict[str, Rows] = {}
        self.sums: dict[str, Rows] = {}
        free = asm.args.members * BOARD_BYTES_PER_MEMBER + asm.args["scratch"]
        for product in self.cell.products:
            matrix = self.cell.matrix(product, asm.isa)
            count = asm.args.chunk_slots if product.name == "input" else asm.args.rows
            left = Rows(free, _unscaled_stride(matrix) or matrix.left_stride, self.format.left)
            self.operands[product.name] = left
            if matrix.format.is_scaled:
                left = Rows(left.row(count).address, matrix.left_stride, matrix.format.left)
                self.scaled[product.name] = left
            self.sums[product.name] = sums = Rows(left.row(count).address, matrix.sums_stride)
            free = sums.row(count).address

    def emit(self) -> None:
        asm = self.asm
        step, active = asm.args.first_step, asm.args.rows
        with asm.loop("chunks") as chunks:
            self.batch.shrink(active, step)
            chunks.exit_if(step >= asm.args["stop_step"])
            chunks.exit_if(active == 0)
            chunk_end, slots = self._measure_chunk(step, active)
            for _ in self.team.split(1):
                if "hidden" in self.products:
                    with asm.when(step == asm.args["first_step"], "resumed"):
                        self._load_states()
                self._gather_inputs(step, chunk_end, active)
            self._multiply(self.products["input"], slots, step)
            slot = asm.integer(0)
            for now in asm.range(step, chunk_end, name="steps"):
                self.batch.shrink(active, now)
                for index, phase in enumerate(forward_phases(self.cell.graph)):
                    if phase.product:
                        self._multiply(self.products[phase.product], active, now)
                    self._apply(phase, active, now, slot, first=index == 0)
                slot += active
            step.set(chunk_end)

    def _measure_chunk(self, step: Int, active: Int) -> tuple[Int, Int]:
        """Where the steps that fit in the scratch end, and how many inputs they have."""
        asm = self.asm
        end, running, slots = step.copy(), active.copy(), asm.integer(0)
        with asm.loop("measure_chunk") as loop:
            loop.exit_if(end >= asm.args["stop_step"])
            self.batch.shrink(running, end)
            loop.exit_if(running == 0)
            loop.exit_if(slots + running > asm.args["chunk_slots"])
            slots += running
            end += 1
        return end, slots

    def _load_states(self) -> None:
        self.asm.comment("the initial state, as the first product's operand")
        for rank in self.asm.range(0, self.asm.args["rows"], name="states"):
            h, left = self._states(rank)[0], self.operands["hidden"].row(rank)
            for span in spans(self.v, self.cell.outputs):
                self._store_operand(span, "hidden", left, span.load(h))
            for product in self.cell.products[1:]:
                left = self.operands[product.name].row(rank)
                batch.end_operand(self.asm, left, product.depth, self.format)
            self._scale("hidden", rank)

    def _gather_inputs(self, start: Int, stop: Int, active: Int) -> None:
        asm, source = self.asm, self.config.source
        asm.comment("the chunk's inputs, in consecutive rows")
        running, slot = active.copy(), asm.integer(0)
        for step in asm.range(start, stop, name="gather_steps"):
            self.batch.shrink(running, step)
            for rank in asm.range(0, running, name="gather_rows"):
                place = self.batch.place(rank, step)
                x, left = place.array("x", source), self.operands["input"].row(slot)
                upcoming = place.ahead("x", x, _PREFETCH_STEPS)
                for span in spans(self.v, self.cell.inputs, interleave=2):
                    span.prefetch(upcoming)
                    value = span.load(x)
                    self._store_operand(span, "input", left, value, quantised=not source.is_float)
                batch.end_operand(asm, left, self.cell.inputs, self.format)
                self._scale("input", slot)
                slot += 1

    def _scale(self, name: str, row: Int) -> None:
        """Follow the writing of a row of a product's operand, if the product is a scaled one."""
        if name in self.scaled:
            matrix = self.cell.matrix(self.products[name], self.asm.isa)
            source, left = self.operands[name].row(row), self.scaled[name].row(row)
            scaling.scale_row(self.asm, matrix, source, left.address)

    def _multiply(self, product: Product, rows: Int, step: Int) -> None:
        asm, config, matrix = self.asm, self.config, self.cell.matrix(product, self.asm.isa)
        asm.comment(f"the {product.name} product")
        for panels in self.team.split(matrix.panels):
            weights, bias, scales = (
                asm.integer(self._entry(product.name, field))
                for field in ("weights", "bias", "column_scales")
            )
            records = None
            if config.training and product.name == "hidden" and not config.team:
                records = Upcoming(*self._records(step)[:2])
            multiplication = Multiplication(
                matrix,
                (self.operands | self.scaled)[product.name],
                weights,
                self.sums[product.name],
                bias,
                scales if config.activations else None,
                upcoming=records,
            )
            if config.packed:
                multiplication.emit(asm, rows, panels, step)
            else:
                multiplication.emit_unpacked(asm, rows, panels)

    def _apply(self, phase: ForwardPhase, rows: Int, step: Int, slot: Int, *, first: bool) -> None:
        self.asm.comment(f"the gates after the {phase.product or 'input'} product")
        costly = sum(node.op in OPS and OPS[node.op].cost >= LONG_CHAIN for node in phase.nodes)
        interleave = batch.interleaving(self.v, costly // 2 + 1)  # about half can overlap
        for share in self.team.split(rows):
            for rank in self.asm.range(*share, name="gate_rows"):
                row = self._row(rank, step, slot)
                if first and row.record is not None:
                    self._record_inputs(row, row.record, self.operands["input"].row(slot + rank))
                recorded = {} if row.record is None else self._recorded(phase, row.record)
                width = self.cell.result_width(phase.product)
                for span in spans(self.v, width, interleave=interleave):
                    self._emit_phase(phase, span, row, recorded)
            written = [*phase.operands, *["hidden"] * (0 in phase.states)]
            for name in filter(self.scaled.__contains__, written):
                for rank in self.asm.range(*share, name="scale_rows"):
                    self._scale(name, rank)

    def _emit_phase(
        self, phase: ForwardPhase, span: Span, row: "_Row", recorded: dict[Node, Array]
    ) -> None:
        stores = {node: partial(span.store, place) for node, place in recorded.items()}
        lowering = Lowering(span.v, self._loads(span, row), stores)
        lowering.overlap(phase.roots)
        # All are computed before any is stored, because the states change in place.
        values = {node: lowering.value(node) for node in [*phase.roots, *recorded]}
        for name, node in phase.operands.items():
            self._store_operand(span, name, row.operands[name], values[node])
        for index, node in phase.states.items():
            span.store(row.states[index], values[node])
        if 0 in phase.states:
            self._output(span, row, values[phase.states[0]])

    def _loads(self, span: Span, row: "_Row") -> dict[Node, Binding]:
        def result(name: str, sums: Array) -> Vec:
            if name == "input":  # made a while ago, so the next row's may have left the cache
                span.prefetch(sums.skip(self.sums[name].stride // 4))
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

    def _output(self, span: Span, row: "_Row", h: Vec) -> None:
        if "hidden" in row.operands:
            self._store_operand(span, "hidden", row.operands["hidden"], h)
        span.prefetch(row.upcoming_y, write=True)
        if self.config.add_to_output:
            h = h + span.load(row.y)
        span.store(row.y, h if row.y.dtype.is_float else self._scaled(h, None))

    def _recorded(self, phase: ForwardPhase, record: Array) -> dict[Node, Array]:
        """The values that a phase stores for the backward pass, and their places."""
        cell, offsets = self.cell, self.cell.record().offsets
        places = {node: offsets[name] for name, node in phase.operands.items()}
        if 0 in phase.states and "hidden" in self.products:
            places[H] = offsets["hidden"]
        earlier = takewhile(phase.__ne__, forward_phases(cell.graph))
        own = set(phase.nodes).difference(*(each.nodes for each in earlier))
        for index, node in enumerate(derivative(cell.graph).recorded):
            if node in own:
                places[node] = offsets["values"] + index * cell.units
        return {node: record.skip(offset) for node, offset in places.items()}

    def _record_inputs(self, row: "_Row", record: Array, x: Array) -> None:
        offsets = self.cell.record().offsets
        for span in spans(self.v, self.cell.inputs, interleave=2):
            span.store(record.skip(offsets["input"]), span.load(x))
        if row.attention is not None:
            one = Span(self.v.fitting(1), 0)
            one.store(record.skip(offsets["attention"]), one.load(row.attention))

    def _row(self, rank: Int, step: Int, slot: Int) -> "_Row":
        cell, place = self.cell, self.batch.place(rank, step)
        recurrent = [product.name for product in cell.products[1:]]
        y = place.array("y", self.config.target)
        return _Row(
            sums={"input": self.sums["input"].row(slot + rank)}
            | {name: self.sums[name].row(rank) for name in recurrent},
            operands={name: self.operands[name].row(rank) for name in recurrent},
            states=self._states(rank),
            y=y,
            upcoming_y=place.ahead("y", y, 1),
            attention=place.array("attention") if cell.attention else None,
            diagonals=self._diagonals(),
            record=self._records(step).row(rank) if self.config.training else None,
        )

    def _states(self, rank: Int) -> list[Array]:
        h, *others = (
            Array(rank * (4 * width) + self.asm.args[name])
            for name, width in zip("hc", self.cell.state_widths)
        )
        return [h, *(others[0].skip(i * self.cell.units) for i in range(self.cell.states - 1))]

    def _diagonals(self) -> list[Array]:
        if not self.cell.graph.diagonals:
            return []
        first = Array(Int(self.asm, self._entry(None, "diagonals")))
        return [first.skip(i * self.cell.units) for i in range(self.cell.graph.diagonals)]

    def _entry(self, product: str | None, field: str) -> Memory:
        """A field of a product's entry, or of the cell's."""
        if product is None:
            return self.asm.args.weights.at(offset_of(CellEntry, field))
        start = layout(CellEntry).size + [*self.products].index(product) * layout(ProductEntry).size
        return self.asm.args.weights.at(start + offset_of(ProductEntry, field))

    def _records(self, step: Int) -> Rows:
        records = Rows(self.asm.args.records, self.cell.record().stride)
        return records.after(self.batch.first_slot(step))

    def _scaled(self, value: Vec, product: str | None) -> Vec:
        """The value on an operand's or the output's scale. Unfused, so all ISAs round alike."""
        scale, shift = (value.v.broadcast(self._entry(product, f)) for f in ("scale", "shift"))
        return value * scale + shift

    def _store_operand(
        self, span: Span, product: str, left: Array, value: Vec, *, quantised: bool = False
    ) -> None:
        activations, v = self.config.activations, span.v
        if activations is None:
            batch.store_operand(span, left, value, self.format)
            return
        if not quantised:
            value = v.where(v.is_nan(value), 0, v.round(self._scaled(value, product)))
            value = v.clamp(value, *activations.limits)
        span.store(left, value + 128 if activations == S8 else value)  # the GEMM takes u8


class _Row(NamedTuple):
    sums: dict[str, Array]
    operands: dict[str, Array]
    states: list[Array]
    y: Array
    upcoming_y: Array
    attention: Array | None
    diagonals: list[Array]
    record: Array | None
