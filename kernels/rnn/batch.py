"""What the forward and backward passes share: rows of unequal length, and GEMM operands."""

from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.dtypes import BF16, F32, DType
from jitgen.kernels.gemm.formats import Format
from jitgen.simd.conversion import round_to
from jitgen.simd.loops import Array, Span
from jitgen.simd.vectors import Vec, Vectors

ROW_ENTRY_BYTES = 16  # a row's index in the batch, then its length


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

    def ahead(self, name: str, array: Array, steps: int) -> Array:
        """The same row of that sequence some steps further on, which may be past its end."""
        distance = self.asm.integer(self.asm.args[f"{name}_step"]) * steps
        distance.set_if(self.asm.args.reverse != 0, -distance)
        return array._replace(address=array.address + distance)


class Batch:
    """The rows in the arguments `row_table` and `rows`, longest first.

    Those still running at a step are always a prefix, so padding is never read or computed.
    A reversed row starts at its own last step. `unpadded` sequences hold each step's running rows
    straight after the last step's, as the workspaces do, and are addressed as one long row.
    """

    def __init__(self, asm: Assembler, unpadded: bool) -> None:
        self._asm, self._unpadded = asm, unpadded

    def _entry(self, rank: Int) -> Int:
        return rank * ROW_ENTRY_BYTES + self._asm.args["row_table"]

    def shrink(self, active: Int, step: Int) -> None:
        """Drop the rows that have ended before `step`."""
        with self._asm.loop("drop_ended") as loop:
            loop.exit_if(active == 0)
            loop.exit_if(step < self._entry(active).at(8 - ROW_ENTRY_BYTES))
            active -= 1

    def grow(self, active: Int, step: Int) -> None:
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
            return Place(asm, self.first_slot(time) + entry.at(), asm.integer(0))
        return Place(asm, time, asm.integer(entry.at()))

    def first_slot(self, step: Int) -> Int:
        """Where a step starts in the training workspaces, which hold no padding."""
        return self._asm.integer(self._asm.args.slot_table.at(step, 8))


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
