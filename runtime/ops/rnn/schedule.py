"""How a sweep (one layer in one direction) is cut up for the caches, the threads and Ctrl-C."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from jitgen.isa import Isa
from jitgen.kernels.rnn.cell import Cell
from jitgen.runtime.machine import cpu

T = TypeVar("T")

# Costs are in multiply-adds, of which a core does some 50,000 a microsecond.
_GATE_COST = 25  # of one activation
_LEAST_ROWS_COST = 2.5  # reading the weights takes as long as multiplying this many rows
THREAD_COST = 200_000  # the least that pays for one more thread
_MEMBER_STEP_COST = 60_000  # the least of each step that pays for a team member's waiting
SLICE_COST = 2_000_000_000  # between returns to Python, under SSE4.1 too

_L1_BYTES = 2**15


class Schedule(NamedTuple):
    groups: int  # runs of rows, which are independent
    group_rows: int  # the most in one of them
    members: int  # threads that share each step of a group
    at_once: int  # groups that run at the same time
    chunk_slots: int
    slice_steps: int


def step_cost(cell: Cell, rows: int) -> float:
    return (
        cell.step_macs * max(rows, _LEAST_ROWS_COST) + _GATE_COST * rows * cell.gates * cell.units
    )


def make_schedule(
    cell: Cell, isa: Isa, steps: int, rows: int, sweeps: int, threads: int
) -> Schedule:
    """For `sweeps` independent sweeps of the same shape."""
    from_input, *recurrent = (cell.matrix(product, isa) for product in cell.products)
    l2_bytes, tile_rows = cpu.l2_bytes(), from_input.format.rows
    weight_bytes = sum(matrix.nbytes for matrix in (from_input, *recurrent))
    threads = max(1, min(threads, int(sweeps * steps * step_cost(cell, rows) // THREAD_COST)))

    # Sharing out columns leaves each core a part of the weights; sharing out rows needs no waiting.
    members = 1
    if weight_bytes > l2_bytes * 3 // 4 or sweeps * rows < threads * tile_rows:
        worth = int(step_cost(cell, rows) // _MEMBER_STEP_COST)
        members = max(1, min(threads // sweeps, worth, recurrent[0].panels))
    at_once = threads // members

    # Light weights stay in the cache, so the rows' own buffers should too. Heavy ones are streamed,
    # and should meet as many rows as fit beside a panel.
    slot_bytes = from_input.left_stride + from_input.sums_stride
    if weight_bytes <= l2_bytes // 2:
        most_rows = max(4 * tile_rows, _L1_BYTES // (3 * slot_bytes))
    else:
        widest = max(matrix.left_stride for matrix in (from_input, *recurrent))
        most_rows = max(4 * tile_rows, min(144, l2_bytes // 2 // widest))
    per_sweep = -(-at_once // sweeps)
    groups = min(rows, -(-rows // (most_rows * per_sweep)) * per_sweep)
    group_rows = -(-rows // groups)
    chunk_slots = max(1, min(steps, most_rows // group_rows)) * group_rows
    slice_steps = max(1, int(SLICE_COST * members // step_cost(cell, group_rows)))
    return Schedule(groups, chunk_slots, members, at_once, chunk_slots, slice_steps)


def waves(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
