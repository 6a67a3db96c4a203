"""How a sweep (one layer in one direction) is cut up for the caches, the threads and Ctrl-C."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from jitgen.isa import Isa
from jitgen.kernels.rnn.config import CellConfig
from jitgen.runtime.machine import cpu

T = TypeVar("T")

# Costs are in multiply-adds, of which a core does some 50,000 a microsecond.
_GATE_COST = 25  # of one activation
_LEAST_ROWS_COST = 2.5  # reading the weights takes as long as multiplying this many rows
_THREAD_COST = 200_000  # the least that pays for one more thread
_MEMBER_STEP_COST = 60_000  # the least of each step that pays for a team member's waiting
_SLICE_COST = 2_000_000_000  # between returns to Python, under SSE4.1 too
_EDGE_COST = 32  # a product takes as long as if it were this much deeper and wider

_L1_BYTES = 2**15
_FEW_ROWS = 16  # fewer cannot hide the reading of weights from the L2 cache
_MANY_ROWS = 144
_LIGHT_GRADIENT_BYTES = 2**21  # of weights whose gradients each group can afford to hold
_GRADIENT_SLOTS = 128  # summed in registers at a time

# Each group of rows sums its own weight gradients; beyond this many, they take turns.
MOST_PARTIALS = 8


class Schedule(NamedTuple):
    groups: int  # runs of rows, which are independent
    group_rows: int  # the most in one of them
    members: int  # threads that share each step of a group
    at_once: int  # groups that run at the same time
    chunk_slots: int
    slice_steps: int


def forward_schedule(
    cell: CellConfig, isa: Isa, steps: int, rows: int, sweeps: int, threads: int
) -> Schedule:
    """For `sweeps` independent sweeps of the same shape."""
    from_input, *recurrent = (cell.matrix(product, isa) for product in cell.products)
    l2_bytes, recurrent_bytes = cpu.cache_sizes().l2, sum(matrix.nbytes for matrix in recurrent)
    weight_bytes = from_input.nbytes + recurrent_bytes
    threads = _worthwhile(threads, sweeps * steps * _step_cost(cell, rows))

    if steps == 1 and rows <= _MANY_ROWS:  # each weight is read once, so by one core
        members = _members(cell, isa, rows, threads // sweeps)
        return Schedule(1, rows, members, threads // members, rows, 1)

    # Sharing out columns leaves each core a part of the weights; sharing out rows needs no waiting.
    rows_each = sweeps * rows // threads
    light = weight_bytes <= l2_bytes // 2
    enough = 4 if light else _FEW_ROWS if recurrent_bytes <= l2_bytes else _MANY_ROWS // 2
    members = 1 if rows_each >= enough else _members(cell, isa, rows, threads // sweeps)
    at_once = threads // members

    # Heavy weights are streamed, and should meet as many rows as fit beside a panel.
    widest = max(matrix.left_stride for matrix in (from_input, *recurrent))
    most_rows = max(2 * _FEW_ROWS, min(_MANY_ROWS, l2_bytes // 2 // widest))
    if light:
        most_rows = max(48, _L1_BYTES // (from_input.left_stride + from_input.sums_stride))
    per_sweep = -(-at_once // sweeps)
    groups = min(rows, -(-rows // (most_rows * per_sweep)) * per_sweep)
    group_rows = -(-rows // groups)

    # A long chunk reads the input weights less often, but crowds the others out of the cache.
    slots = most_rows if light or weight_bytes > 2 * l2_bytes else 24
    chunk_slots = max(1, min(steps, slots // group_rows)) * group_rows
    slice_steps = _slice_steps(cell, group_rows, passes=1)
    return Schedule(groups, chunk_slots, members, at_once, chunk_slots, slice_steps)


def backward_schedule(cell: CellConfig, isa: Isa, steps: int, rows: int, threads: int) -> Schedule:
    """Groups, chunks and slices order the weight gradients' sums, so they ignore `threads`."""
    light = 4 * cell.step_macs <= _LIGHT_GRADIENT_BYTES
    groups = -(-rows // (2 * _FEW_ROWS if light else _MANY_ROWS))
    if light and rows >= _FEW_ROWS:
        groups += groups % 2
    group_rows = -(-rows // groups)
    chunk_steps = max(1, _GRADIENT_SLOTS // group_rows)
    chunk_slots = min(steps, chunk_steps) * group_rows
    threads = _worthwhile(threads, 2 * steps * _step_cost(cell, rows))
    at_once = min(threads, groups, MOST_PARTIALS) if light else 1
    members = _members(cell, isa, group_rows, threads // at_once)
    slice_steps = _slice_steps(cell, group_rows, passes=2)
    slice_steps -= slice_steps % chunk_steps if slice_steps > chunk_steps else 0
    return Schedule(groups, chunk_slots, members, at_once, chunk_slots, slice_steps)


def _step_cost(cell: CellConfig, rows: int) -> float:
    gates = rows * cell.units * max(_GATE_COST * cell.gates, cell.graph.cost)
    return cell.step_macs * max(rows, _LEAST_ROWS_COST) + gates


def _worthwhile(threads: int, cost: float) -> int:
    return max(1, min(threads, int(cost // _THREAD_COST)))


def _members(cell: CellConfig, isa: Isa, rows: int, threads: int) -> int:
    worth = int(_step_cost(cell, rows) // _MEMBER_STEP_COST)
    shared = cell.products[:2][-1]  # the hidden product, if there is one
    return max(1, min(threads, worth, cell.matrix(shared, isa).panels))


def _slice_steps(cell: CellConfig, rows: int, passes: int) -> int:
    """Reckoned for one thread, as the others may not turn up."""
    edges = sum(_EDGE_COST * (p.depth + p.columns + _EDGE_COST) for p in cell.products)
    cost = _step_cost(cell, rows) + edges * max(rows, _LEAST_ROWS_COST)
    return max(1, int(_SLICE_COST // (passes * cost)))


def waves(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
