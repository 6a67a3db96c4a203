"""The forward pass of one layer in one direction: products, gates and the time loop in one kernel.

for each chunk of steps:
    gather the chunk's inputs and multiply them all by the input weights
    for each step:
        for each product of the cell: multiply, then apply the equations that follow it
"""

from collections.abc import Callable
from typing import NamedTuple

from jitgen.asm.arguments import layout, offset_of
from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, S8, DType
from jitgen.isa import Isa
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.matrix import Multiplication, Rows, Upcoming
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.cell import Cell, Product
from jitgen.kernels.rnn.equations import Activation, Step, equations
from jitgen.kernels.system.team import BOARD_BYTES_PER_MEMBER, Team
from jitgen.simd.loops import Array, Span, spans
from jitgen.simd.vectors import Vec, Vectors

_PREFETCH_STEPS = 2


class ForwardConfig(NamedTuple):
    cell: Cell
    source: DType = F32  # of x; an integer type holds quantised values
    target: DType = F32  # of y
    activations: DType | None = None  # u8 or s8, with int8 weights
    add_to_output: bool = False
    training: bool = False
    packed: bool = True
    team: bool = False
    unpadded: bool = False  # x, y and attention; see `Batch`


class ProductEntry(NamedTuple):
    """The argument `weights` points to one of these for each product."""

    weights: int
    bias: int
    column_scales: int = 0
    peephole: int = 0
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
    c: int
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


def scratch_bytes(cell: Cell, isa: Isa, rows: int, chunk_slots: int, members: int) -> int:
    """The team's board, and then each product's operands and results."""
    total = members * BOARD_BYTES_PER_MEMBER
    for product in cell.products:
        matrix = cell.matrix(product, isa)
        count = chunk_slots if product.name == "input" else rows
        total += count * (matrix.left_stride + matrix.sums_stride)
    return total


def generate(config: ForwardConfig, isa: Isa) -> Kernel:
    name = f"{config.cell.name}_forward_{config.cell.weights}"
    asm = Assembler(name, isa, ForwardArguments, flush_subnormals=True)
    _Forward(asm, config).emit()
    return asm.finish()


class _Forward:
    def __init__(self, asm: Assembler, config: ForwardConfig) -> None:
        self.asm, self.config, self.cell = asm, config, config.cell
        self.v, self.format = Vectors(asm), format_for(self.cell.weights, asm.isa)
        self.batch, self.record = batch.Batch(asm, config.unpadded), self.cell.record()
        self.team = Team(asm, asm.args.scratch if config.team else None)
        self.operands: dict[str, Rows] = {}
        self.sums: dict[str, Rows] = {}
        free = asm.args.members * BOARD_BYTES_PER_MEMBER + asm.args["scratch"]
        for product in self.cell.products:
            matrix = self.cell.matrix(product, asm.isa)
            count = asm.args.chunk_slots if product.name == "input" else asm.args.rows
            self.operands[product.name] = left = Rows(free, matrix.left_stride, self.format.left)
            self.sums[product.name] = sums = Rows(left.row(count).address, matrix.sums_stride)
            free = sums.row(count).address

    def emit(self) -> None:
        asm = self.asm
        from_input, *recurrent = self.cell.products
        step, active = asm.args.first_step, asm.args.rows
        with asm.loop("chunks") as chunks:
            self.batch.shrink(active, step)
            chunks.exit_if(step >= asm.args["stop_step"])
            chunks.exit_if(active == 0)
            chunk_end, slots = self._measure_chunk(step, active)
            for _ in self.team.split(1):
                with asm.when(step == asm.args["first_step"], "resumed"):
                    self._load_states()
                self._gather_inputs(step, chunk_end, active)
            self._multiply(from_input, slots, step)
            slot = asm.integer(0)
            for now in asm.range(step, chunk_end, name="steps"):
                self.batch.shrink(active, now)
                for product, equation in zip(recurrent, equations(self.cell), strict=True):
                    self._multiply(product, active, now)
                    self._apply(equation, product, active, now, slot)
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
            h, left = self.state_row("h", rank), self.operands["hidden"].row(rank)
            for span in spans(self.v, self.cell.outputs):
                self.store_operand(span, "hidden", left, span.load(h))
            for product in self.cell.products[1:]:
                left = self.operands[product.name].row(rank)
                batch.end_operand(self.asm, left, product.depth, self.format)

    def _gather_inputs(self, start: Int, stop: Int, active: Int) -> None:
        asm, source = self.asm, self.config.source
        asm.comment("the chunk's inputs, in consecutive rows")
        running, left = active.copy(), self.operands["input"].row(0)
        for step in asm.range(start, stop, name="gather_steps"):
            self.batch.shrink(running, step)
            for rank in asm.range(0, running, name="gather_rows"):
                place = self.batch.place(rank, step)
                x = place.array("x", source)
                upcoming = place.ahead("x", x, _PREFETCH_STEPS)
                for span in spans(self.v, self.cell.inputs, interleave=2):
                    span.prefetch(upcoming)
                    value = span.load(x)
                    self.store_operand(span, "input", left, value, quantised=not source.is_float)
                batch.end_operand(asm, left, self.cell.inputs, self.format)
                left.address.__iadd__(self.operands["input"].stride)

    def _multiply(self, product: Product, rows: Int, step: Int) -> None:
        asm, config, matrix = self.asm, self.config, self.cell.matrix(product, self.asm.isa)
        asm.comment(f"the {product.name} product")
        for panels in self.team.split(matrix.panels):
            weights, bias, scales = (
                asm.integer(self.entry(product.name, field))
                for field in ("weights", "bias", "column_scales")
            )
            records = None
            if config.training and product.name == "hidden" and not config.team:
                records = Upcoming(self._records(step).address, self.record.stride)
            multiplication = Multiplication(
                matrix,
                self.operands[product.name],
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

    def _apply(
        self, equation: Callable[[Step], None], product: Product, rows: Int, step: Int, slot: Int
    ) -> None:
        self.asm.comment(f"the gates after the {product.name} product")
        units = self.cell.projection if product.name == "projection" else self.cell.units
        interleave = batch.interleaving(self.v, max(1, self.cell.gates - 1))
        for share in self.team.split(rows):
            for rank in self.asm.range(*share, name="gate_rows"):
                row = self._row(rank, step, slot)
                if self.config.training and product.name == "hidden":
                    self._keep_inputs(row, self.operands["input"].row(slot + rank))
                for span in spans(self.v, units, interleave=interleave):
                    equation(_Step(self, row, span))

    def _keep_inputs(self, row: "_Row", x: Array) -> None:
        for span in spans(self.v, self.cell.inputs, interleave=2):
            self.keep(span, row.record, "input", span.load(x))
        if row.attention is not None:
            one = Span(self.v.fitting(1), 0)
            self.keep(one, row.record, "attention", one.load(row.attention))

    def _row(self, rank: Int, step: Int, slot: Int) -> "_Row":
        cell, place = self.cell, self.batch.place(rank, step)
        recurrent = [product.name for product in cell.products[1:]]
        y = place.array("y", self.config.target)
        return _Row(
            sums={"input": self.sums["input"].row(slot + rank)}
            | {name: self.sums[name].row(rank) for name in recurrent},
            operands={name: self.operands[name].row(rank) for name in recurrent},
            states={name: self.state_row(name, rank) for name in "hc"[: 1 + (cell.kind == "lstm")]},
            y=y,
            upcoming_y=place.ahead("y", y, 1),
            attention=place.array("attention") if cell.attention else None,
            peephole=Array(Int(self.asm, self.entry("hidden", "peephole")))
            if cell.peephole
            else None,
            record=self._records(step).row(rank) if self.config.training else None,
        )

    def entry(self, product: str, field: str) -> Memory:
        index = [known.name for known in self.cell.products].index(product)
        offset = index * layout(ProductEntry).size + offset_of(ProductEntry, field)
        return self.asm.args.weights.at(offset)

    def state_row(self, name: str, rank: Int) -> Array:
        width = self.cell.outputs if name == "h" else self.cell.units
        return Array(rank * (4 * width) + self.asm.args[name])

    def _records(self, step: Int) -> Rows:
        return Rows(self.asm.args.records, self.record.stride).after(self.batch.first_slot(step))

    def keep(self, span: Span, record: Array | None, field: str, value: Vec, gate: int = 0) -> None:
        if record is not None:
            span.store(record.skip(self.record.offsets[field] + gate * self.cell.units), value)

    def scaled(self, value: Vec, product: str) -> Vec:
        """The value on the scale of a product's operand. Unfused, so that all ISAs round alike."""
        scale, shift = (value.v.broadcast(self.entry(product, f)) for f in ("scale", "shift"))
        return value * scale + shift

    def store_operand(
        self, span: Span, product: str, left: Array, value: Vec, *, quantised: bool = False
    ) -> None:
        activations, v = self.config.activations, span.v
        if activations is None:
            batch.store_operand(span, left, value, self.format)
            return
        if not quantised:
            value = v.where(v.is_nan(value), 0, v.round(self.scaled(value, product)))
            value = v.clamp(value, *activations.limits)
        span.store(left, value + 128 if activations == S8 else value)  # the GEMM takes u8


class _Row(NamedTuple):
    sums: dict[str, Array]
    operands: dict[str, Array]
    states: dict[str, Array]
    y: Array
    upcoming_y: Array
    attention: Array | None
    peephole: Array | None
    record: Array | None


class _Step:
    """The `Step` that the equations see."""

    def __init__(self, kernel: _Forward, row: _Row, span: Span) -> None:
        self.cell, self._kernel, self._row, self._span = kernel.cell, kernel, row, span

    def sums(self, product: str, gate: int = 0) -> Vec:
        sums = self._row.sums[product].skip(gate * self.cell.units)
        if product == "input":  # made a while ago, so the next row's may have left the cache
            self._span.prefetch(sums.skip(self._kernel.sums[product].stride // 4))
        return self._span.load(sums)

    def state(self, name: str) -> Vec:
        return self._span.load(self._row.states[name])

    def peephole(self, index: int) -> Vec:
        assert self._row.peephole is not None
        return self._span.load(self._row.peephole.skip(index * self.cell.units))

    def attention(self) -> Vec:
        assert self._row.attention is not None
        return self._span.v.broadcast(self._row.attention.address.at())

    def activate(self, gate: int, z: Vec, activation: Activation) -> Vec:
        if self.cell.keeps_preactivations:
            self.keep("preactivations", z, gate)
        if self.cell.clip is not None:
            z = z.v.clamp(z, -self.cell.clip, self.cell.clip)
        value = activation(z)
        self.keep("gates", value, gate)
        return value

    def keep(self, field: str, value: Vec, gate: int = 0) -> None:
        self._kernel.keep(self._span, self._row.record, field, value, gate)

    def hand_on(self, gate: int, value: Vec) -> None:
        self._span.store(self._row.sums["hidden"].skip(gate * self.cell.units), value)

    def feed(self, product: str, value: Vec) -> None:
        self._kernel.store_operand(self._span, product, self._row.operands[product], value)
        self.keep(product, value)

    def set_cell_state(self, c: Vec) -> None:
        self._span.store(self._row.states["c"], c)

    def output(self, h: Vec) -> None:
        kernel, span, row = self._kernel, self._span, self._row
        kernel.store_operand(span, "hidden", row.operands["hidden"], h)
        if row.record is not None:
            self.keep("hidden", self.state("h"))
        span.store(row.states["h"], h)
        span.prefetch(row.upcoming_y, write=True)
        if kernel.config.add_to_output:
            h = h + span.load(row.y)
        span.store(row.y, h if row.y.dtype.is_float else kernel.scaled(h, "hidden"))

    def together(self, *chains: Callable[[], Vec]) -> list[Vec]:
        return [chain() for chain in self._kernel.asm.interleaved(chains)]
