"""What the forward and backward passes share: rows of unequal length, and GEMM operands."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.dtypes import BF16, F32, DType
from jitgen.kernels.gemm.formats import Format
from jitgen.kernels.gemm.multiplication import Rows
from jitgen.kernels.rnn.arguments import ROW_ENTRY_BYTES
from jitgen.kernels.rnn.config import CellConfig
from jitgen.kernels.system.team import Share
from jitgen.simd.conversion import round_to
from jitgen.simd.loops import Array, Span
from jitgen.simd.vectors import Vec, Vectors


class Place(NamedTuple):
    """One row at one time, in the caller's sequences."""

    asm: Assembler
    time: Int
    row: Int

    def array(self, name: str, dtype: DType = F32) -> Array:
        """In the sequence given by the arguments `name`, `name_step` and `name_row`."""
        args = self.asm.args
        address = self.time * args[f"{name}_step"] + self.row * args[f"{name}_row"] + args[name]
        return Array(address, dtype)


class Chunk(NamedTuple):
    """Steps whose slots fit in the scratch together."""

    start: Int
    stop: Int
    rows: Int  # running at `start`
    slots: Int


class Step(NamedTuple):
    index: Int  # type: ignore[assignment]
    rows: Int  # that are running
    first_slot: Int  # in the chunk


class Batch:
    """The rows in the arguments `row_table` and `rows`, longest first.

    Those still running at a step are always a prefix, so padding is never read or computed.
    A reversed row starts at its own last step. `unpadded` sequences hold each step's running rows
    straight after the last step's, as the workspaces do, and are addressed as one long row.
    """

    def __init__(self, asm: Assembler, unpadded: bool) -> None:
        self._asm, self._unpadded = asm, unpadded

    def chunks(self) -> Iterator[Chunk]:
        """Generate a `for` body for the chunks from `first_step` to `stop_step`."""
        asm = self._asm
        start, rows = asm.args.first_step, asm.args.rows
        with asm.loop("chunks") as chunks:
            self._shrink(rows, start)
            chunks.exit_if(start >= asm.args["stop_step"])
            chunks.exit_if(rows == 0)
            stop, running, slots = start.copy(), rows.copy(), asm.integer(0)
            with asm.loop("measure_chunk") as measuring:
                measuring.exit_if(stop >= asm.args["stop_step"])
                self._shrink(running, stop)
                measuring.exit_if(running == 0)
                measuring.exit_if(slots + running > asm.args["chunk_slots"])
                slots += running
                stop += 1
            yield Chunk(start, stop, rows, slots)
            start.set(stop)

    def chunks_backward(self) -> Iterator[Chunk]:
        asm = self._asm
        stop, rows = asm.args.stop_step, asm.integer(0)
        with asm.loop("chunks") as chunks:
            chunks.exit_if(stop <= asm.args["first_step"])
            start, slots = stop.copy(), asm.integer(0)
            with asm.loop("measure_chunk") as measuring:
                measuring.exit_if(start <= asm.args["first_step"])
                running = rows.copy()
                self._grow(running, start - 1)
                measuring.exit_if(slots + running > asm.args["chunk_slots"])
                rows.set(running)
                slots += running
                start -= 1
            yield Chunk(start, stop, rows, slots)
            stop.set(start)

    def steps(self, chunk: Chunk) -> Iterator[Step]:
        rows, slot = chunk.rows.copy(), self._asm.integer(0)
        for index in self._asm.range(chunk.start, chunk.stop, name="steps"):
            self._shrink(rows, index)
            yield Step(index, rows, slot)
            slot += rows

    def steps_backward(self, chunk: Chunk) -> Iterator[Step]:
        index, rows, slot = chunk.stop.copy(), chunk.rows.copy(), chunk.slots.copy()
        self._shrink(rows, index)
        with self._asm.loop("steps") as steps:
            steps.exit_if(index <= chunk.start)
            index -= 1
            self._grow(rows, index)
            slot -= rows
            yield Step(index, rows, slot)

    def slots(self, chunk: Chunk, share: Share) -> Iterator[tuple[Int, Place]]:
        """Generate a `for` body for a share of a chunk's slots."""
        for step in self.steps(chunk):
            first, stop = (self._asm.integer(end) - step.first_slot for end in share)
            for rank in self._asm.range(first.at_least(0), stop.at_most(step.rows), name="slots"):
                yield step.first_slot + rank, self.place(rank, step.index)

    def _entry(self, rank: Int) -> Int:
        return rank * ROW_ENTRY_BYTES + self._asm.args["row_table"]

    def _shrink(self, active: Int, step: Int) -> None:
        """Drop the rows that have ended before `step`."""
        with self._asm.loop("drop_ended") as loop:
            loop.exit_if(active == 0)
            loop.exit_if(step < self._entry(active).at(8 - ROW_ENTRY_BYTES))
            active -= 1

    def _grow(self, active: Int, step: Int) -> None:
        """Add the rows that last until `step`."""
        with self._asm.loop("add_running") as loop:
            loop.exit_if(active == self._asm.args["rows"])
            loop.exit_if(step >= self._entry(active).at(8))
            active += 1

    def place(self, rank: Int, step: Int) -> Place:
        asm, entry = self._asm, self._entry(rank)
        time = asm.args.steps.at_most(entry.at(8)) - step - 1
        time.set_if(asm.args.reverse == 0, step)
        if self._unpadded:
            return Place(asm, self._slots_before(time) + entry.at(), asm.integer(0))
        return Place(asm, time, asm.integer(entry.at()))

    def distance(self, name: str, steps: int) -> Int:
        """The bytes to the same row of a sequence some steps further on, to prefetch it."""
        distance = self._asm.integer(self._asm.args[f"{name}_step"]) * steps
        distance.set_if(self._asm.args.reverse != 0, -distance)
        return distance

    def states(self, cell: CellConfig, arguments: Sequence[str], rank: Int) -> list[Array]:
        """Each state of a row, in the arrays that `CellConfig.state_widths` describes."""
        h, *others = (
            Array(rank * (4 * width) + self._asm.args[name])
            for name, width in zip(arguments, cell.state_widths)
        )
        return [h, *(others[0].skip(index * cell.units) for index in range(cell.states - 1))]

    def records(self, cell: CellConfig, step: Int) -> Rows:
        """A step's rows in the training workspace, which holds no padding."""
        return Rows(self._asm.args.records, cell.record().stride).after(self._slots_before(step))

    def _slots_before(self, step: Int) -> Int:
        """From `slot_table`. Without one, each step has `batch_rows`."""
        slots, table = step * self._asm.args["batch_rows"], self._asm.args.slot_table
        with self._asm.when(table != 0, "equal_lengths"):
            slots.set(table.at(step, 8))
        return slots


def moved(array: Array, distance: Int) -> Array:
    return array._replace(address=array.address + distance)


def rounded_operand(value: Vec, format: Format) -> Vec:
    """The float32 value that a product sees."""
    return round_to(value, BF16) if format.weights == BF16 else value


def store_operand(span: Span, left: Array, value: Vec, format: Format) -> None:
    span.store(left, rounded_operand(value, format) if left.dtype == F32 else value)


def end_operand(asm: Assembler, left: Array, depth: int, format: Format) -> None:
    """Fill an operand's last group, where a stray NaN would survive the zero weights."""
    if format.weights.is_float and depth % format.group:
        Span(Vectors(asm).fitting(1), depth).store(left, 0)


def interleaving(v: Vectors, chains: int) -> int:
    """How many vectors of units fit in the registers, if each has so many chains of its own."""
    return max(1, min(4, v.isa.vector_registers // (4 * chains)))
