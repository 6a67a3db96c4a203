"""How a sweep (one layer in one direction) is cut up for the caches, the threads and Ctrl-C."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from jitgen.isa import Isa
from jitgen.kernels.gemm.matrix import GRADIENT_ROWS
from jitgen.kernels.rnn.config import CellConfig
from jitgen.runtime.machine import tuning
from jitgen.runtime.machine.symbols import smaller

T = TypeVar("T")

_GATE_COST = 25  # of one activation
_LEAST_ROWS_COST = 2.5  # reading the weights takes as long as multiplying this many rows
_EDGE_COST = 32  # a product takes as long as if it were this much deeper and wider

_FEW_ROWS = 16  # fewer cannot hide the reading of cached weights
_MANY_ROWS = 144
_LIGHT_GRADIENT_BYTES = 2**21  # of weights whose gradients each group can afford to hold

# Each group of rows sums its own weight gradients; beyond this many, they take turns.
MOST_PARTIALS = 8


class Schedule(NamedTuple):
    groups: int  # runs of rows, which are independent
    group_rows: int  # if the rows are equally long
    members: int  # threads that share each step of a group
    at_once: int  # groups that run at the same time
    chunk_steps: int
    slice_steps: int

    def chunk_slots(self, steps: int) -> int:
        """How many inputs are multiplied at once. No group has more rows than this."""
        return smaller(steps, self.chunk_steps) * self.group_rows


def forward_schedule(
    cell: CellConfig, isa: Isa, single_step: bool, rows: int, sweeps: int, threads: int
) -> Schedule:
    """For `sweeps` independent sweeps of the same shape, which are worth that many threads."""
    from_input, *recurrent = (cell.matrix(product, isa) for product in cell.products)
    l2_bytes, recurrent_bytes = tuning.cache_sizes().l2, sum(matrix.nbytes for matrix in recurrent)
    weight_bytes = from_input.nbytes + recurrent_bytes

    if single_step and rows <= _MANY_ROWS:  # each weight is read once, so by one core
        members = _members(cell, isa, rows, threads // sweeps)
        return Schedule(1, rows, members, threads // members, 1, _slice_steps(cell, rows, 1))

    # Sharing out columns leaves each core a part of the weights; sharing out rows needs no waiting.
    rows_each = sweeps * rows // threads
    light = weight_bytes <= l2_bytes // 2
    # The L3 cache keeps up with a few rows' products in all but the widest vectors.
    fed = recurrent_bytes <= (l2_bytes if isa.avx512 else tuning.UNCACHED_BYTES)
    enough = 4 if light else _FEW_ROWS if fed else _MANY_ROWS // 2
    members = 1 if rows_each >= enough else _members(cell, isa, rows, threads // sweeps)
    at_once = threads // members

    # Heavy weights are streamed, and should meet as many rows as fit beside a panel.
    widest = max(matrix.left_stride for matrix in (from_input, *recurrent))
    most_rows = max(2 * _FEW_ROWS, min(_MANY_ROWS, l2_bytes // 2 // widest))
    if light:
        row_bytes = from_input.left_stride + from_input.sums_stride
        most_rows = max(48, tuning.cache_sizes().l1_data // row_bytes)
    per_sweep = -(-at_once // sweeps)
    groups = min(rows, -(-rows // (most_rows * per_sweep)) * per_sweep)
    group_rows = -(-rows // groups)

    # A long chunk reads the input weights less often, but crowds out weights that only just fit.
    slots = most_rows if light or weight_bytes > l2_bytes else 24
    chunk_steps = max(1, slots // group_rows)
    slice_steps = _slice_steps(cell, group_rows, passes=1)
    return Schedule(groups, group_rows, members, at_once, chunk_steps, slice_steps)


def backward_schedule(cell: CellConfig, isa: Isa, rows: int, threads: int) -> Schedule:
    """Groups, chunks and slices order the weight gradients' sums, so they ignore `threads`."""
    light = 4 * cell.step_macs <= _LIGHT_GRADIENT_BYTES
    groups = -(-rows // (2 * _FEW_ROWS if light else _MANY_ROWS))
    if light and rows >= _FEW_ROWS:
        groups += groups % 2
    group_rows = -(-rows // groups)
    chunk_steps = max(1, GRADIENT_ROWS // group_rows)
    at_once = min(threads, groups, MOST_PARTIALS) if light else 1
    members = _members(cell, isa, group_rows, threads // at_once)
    slice_steps = _slice_steps(cell, group_rows, passes=2)
    slice_steps -= slice_steps % chunk_steps if slice_steps > chunk_steps else 0
    return Schedule(groups, group_rows, members, at_once, chunk_steps, slice_steps)


def step_cost(cell: CellConfig, rows: int) -> int:
    gates = rows * cell.units * max(_GATE_COST * cell.gates, cell.graph.cost)
    return int(cell.step_macs * max(rows, _LEAST_ROWS_COST)) + gates


def _members(cell: CellConfig, isa: Isa, rows: int, threads: int) -> int:
    worth = step_cost(cell, rows) // tuning.TEAM_STEP_COST
    shared = cell.products[:2][-1]  # the hidden product, if there is one
    return max(1, min(threads, worth, cell.matrix(shared, isa).panels))


def _slice_steps(cell: CellConfig, rows: int, passes: int) -> int:
    """Reckoned for one thread, as the others may not turn up."""
    edges = sum(_EDGE_COST * (p.depth + p.columns + _EDGE_COST) for p in cell.products)
    cost = step_cost(cell, rows) + edges * max(rows, _LEAST_ROWS_COST)
    return max(1, int(tuning.SLICE_COST // (passes * cost)))


def waves(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
