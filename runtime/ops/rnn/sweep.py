"""Running the forward kernel over a stack's layers. A *sweep* is one layer in one direction."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from jitgen.deferred import DeferredModule
from jitgen.dtypes import F32, DType
from jitgen.isa import CACHE_LINE
from jitgen.kernels.rnn.arguments import ForwardArguments, ForwardConfig, scratch_slot_bytes
from jitgen.kernels.system.jobs import BOARD_BYTES_PER_MEMBER
from jitgen.runtime.machine import cache, dispatch, threads, tuning
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.pool import YIELD_FUNCTION
from jitgen.runtime.machine.sharing import slices
from jitgen.runtime.machine.steps import Steps, Task, View
from jitgen.runtime.ops.rnn.inputs import Layout
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.schedule import Schedule, forward_schedule, step_cost, waves
from jitgen.runtime.ops.rnn.spec import Spec
from jitgen.runtime.ops.rnn.weights import Weights

if TYPE_CHECKING:
    from jitgen.kernels.rnn import forward
else:
    forward = DeferredModule("jitgen.kernels.rnn.forward")


class SequenceAt(NamedTuple):
    """Where a sequence's dense rows are: its address, and the bytes between steps and rows."""

    address: int = 0
    step: int = 0
    row: int = 0

    @classmethod
    def of(cls, layout: Layout, sequence: Array | View | None) -> "SequenceAt":
        if sequence is None:
            return cls()
        start = sequence.address if isinstance(sequence, View) else address(sequence)
        return cls(start, *layout.strides(sequence))

    def halves(self, nbytes: int) -> list["SequenceAt"]:
        return [self, self._replace(address=self.address + nbytes)]


class Operands(NamedTuple):
    """What a stack's forward pass reads and writes."""

    x: SequenceAt
    source: DType
    y: Sequence[SequenceAt]  # for each direction
    target: DType
    states: Sequence[int]  # the addresses of `inputs.fresh_states`, which are updated in place
    attention: SequenceAt = SequenceAt()
    records: Sequence[int] = ()  # for each sweep, when training


class _Sweep(NamedTuple):
    x: SequenceAt
    y: SequenceAt
    position: int  # among the stack's sweeps
    reverse: bool


class _Scheduled(NamedTuple):
    function: Function
    schedule: Schedule
    team: bool  # whether the kernel reads a board
    slot_bytes: int  # of a group's scratch, for each of a chunk's slots


def outputs_in(spec: Spec, y: SequenceAt, dtype: DType, layer: int) -> list[SequenceAt]:
    """Each direction's part of a layer's output: a half of it, or all of a sum."""
    return y.halves(0 if spec.sums_after(layer) else spec.cell.outputs * dtype.size)


@lru_cache(maxsize=256)
def record_offsets(spec: Spec) -> tuple[int, ...]:
    """For one slot: where each sweep's records start in a workspace, and then where all end."""
    strides = [spec.cell_of(layer).record().stride for layer in range(spec.layers)]
    return 0, *accumulate(stride for stride in strides for _ in range(spec.directions))


def records_in(spec: Spec, workspace: int, slots: int) -> list[int]:
    return [workspace + slots * offset for offset in record_offsets(spec)]


def start_states(
    steps: Steps, given: Sequence[View | None], addresses: Sequence[int], spec: Spec, rows: int
) -> None:
    """Fill the kernels' states from dense float32 arrays. None stands for zeros."""
    for state, start, width in zip(given, addresses, spec.state_widths, strict=True):
        nbytes = spec.layers * spec.directions * rows * width * F32.size
        if state is None:
            steps.clear(start, nbytes)
        else:
            steps.copy(start, state.address, nbytes)


def between_layers(
    steps: Steps, spec: Spec, order: RowOrder, more_bytes: int
) -> tuple[list[SequenceAt], int]:
    """Scratch for the output of each layer but the last, and then for so many bytes more.

    The layers take turns with two sequences.
    """
    row_bytes = spec.cell.outputs * spec.directions * F32.size
    step_bytes = row_bytes * (1 if order.unpadded else order.rows)
    nbytes = _aligned(order.slots if order.unpadded else order.steps * order.rows, row_bytes)
    count = min(2, spec.layers - 1)
    start = steps.scratch(count * nbytes + more_bytes)
    starts = [start + layer % 2 * nbytes for layer in range(spec.layers - 1)]
    return [SequenceAt(own, step_bytes, row_bytes) for own in starts], start + count * nbytes


def run_stack(steps: Steps, weights: Weights, order: RowOrder, operands: Operands) -> None:
    packed = weights.worth_packing(order.slots)
    tables = steps.keep(weights.tables(dispatch.target(), packed))
    run_on_tables(steps, weights.spec, packed, tables.addresses, order, operands)


def run_on_tables(
    steps: Steps,
    spec: Spec,
    packed: bool,
    tables: Sequence[int],
    order: RowOrder,
    operands: Operands,
) -> None:
    """As `run_stack`, for a caller who keeps the weights' tables alive."""
    target = dispatch.target()
    configs = [
        ForwardConfig(
            spec.cell_of(layer)._replace(precision=spec.cell.precision if packed else "highest"),
            source=F32 if layer else operands.source,
            target=operands.target if layer == spec.layers - 1 else F32,
            activations=spec.activations,
            training=bool(operands.records),
            packed=packed,
            unpadded=order.unpadded,
        )
        for layer in range(spec.layers)
    ]
    runs = [
        _LayerRun(config, target, order, 1 if spec.sums_after(layer) else spec.directions)
        for layer, config in enumerate(configs)
    ]
    between, scratch = between_layers(steps, spec, order, max(run.scratch_bytes for run in runs))
    context = steps, operands, tables, scratch

    sources = [operands.x] * spec.directions
    for layer, run in enumerate(runs):
        is_last = layer == spec.layers - 1
        parts = operands.y if is_last else outputs_in(spec, between[layer], F32, layer)
        sweeps = [
            _Sweep(sources[n], parts[n], layer * spec.directions + n, spec.runs_backward(n))
            for n in range(spec.directions)
        ]
        if spec.sums_after(layer):
            run.run(sweeps[:1], *context)
            adding = _LayerRun(configs[layer]._replace(add_to_output=True), target, order, 1)
            adding.run(sweeps[1:], *context)
        else:
            run.run(sweeps, *context)
        sources = [parts[0]] * spec.directions if spec.mix_directions else list(parts)


def run_teams(
    steps: Steps,
    function: Function,
    groups: Sequence[Task],
    schedule: Schedule,
    span: tuple[int, int],
) -> None:
    """Give each group's arguments, whose last is `member`, to a team, for a span of steps."""
    tasks = [(*group[:-1], n) for group in groups for n in range(schedule.members)]
    steps.run(function, tasks, (span[1] - span[0]) * (tuning.SLICE_COST // schedule.slice_steps))


class _LayerRun:
    """For sweeps of one layer that are independent of one another."""

    def __init__(self, config: ForwardConfig, target: Target, order: RowOrder, sweeps: int) -> None:
        self._config, self._order = config, order
        cost, available = order.steps * step_cost(config.cell, order.rows), threads.usable()
        worth = tuning.threads_worth(sweeps * cost, available)
        self._function, self._schedule, self._team, slot_bytes = _scheduled(
            config, target, order.steps == 1, order.rows, sweeps, worth, available
        )
        self._chunk_slots = self._schedule.chunk_slots(order.steps)
        board_bytes = self._schedule.members * BOARD_BYTES_PER_MEMBER
        self._group_bytes = board_bytes + self._chunk_slots * slot_bytes
        self.scratch_bytes = self._schedule.at_once * self._group_bytes

    def run(
        self,
        sweeps: list[_Sweep],
        steps: Steps,
        operands: Operands,
        tables: Sequence[int],
        scratch: int,
    ) -> None:
        config, order, schedule = self._config, self._order, self._schedule
        slot_table = steps.keep(order.slot_table()) if config.training or config.unpadded else None
        steps.keep(order.table)

        def arguments(sweep: _Sweep, rows: range, span: tuple[int, int], own: int) -> Task:
            row = sweep.position * order.rows + rows.start
            h, c = (operands.states[n] + row * config.cell.state_widths[n] * 4 for n in (0, -1))
            records = 0
            if config.training:
                records = (
                    operands.records[sweep.position] + rows.start * config.cell.record().stride
                )
            return ForwardArguments(
                *sweep.x,
                *sweep.y,
                h=h,
                c=c,
                scratch=own,
                weights=tables[sweep.position],
                row_table=order.entry(rows.start),
                rows=len(rows),
                steps=order.steps,
                first_step=span[0],
                stop_step=span[1],
                reverse=sweep.reverse,
                chunk_slots=self._chunk_slots,
                attention=operands.attention.address,
                attention_step=operands.attention.step,
                attention_row=operands.attention.row,
                records=records,
                slot_table=0 if slot_table is None else address(slot_table),
                batch_rows=order.rows,
                members=schedule.members,
                yield_function=YIELD_FUNCTION,
            )

        groups = order.groups(schedule.groups, self._chunk_slots)
        for wave in waves([(sweep, rows) for rows in groups for sweep in sweeps], schedule.at_once):
            starts = [scratch + n * self._group_bytes for n in range(len(wave))]
            for span in slices(order.length(wave[0][1].start), schedule.slice_steps):
                for start in starts if self._team else ():
                    steps.clear(start, schedule.members * BOARD_BYTES_PER_MEMBER)
                tasks = [arguments(*work, span, start) for work, start in zip(wave, starts)]
                run_teams(steps, self._function, tasks, schedule, span)


@cache.planned
def _scheduled(
    config: ForwardConfig,
    target: Target,
    single_step: bool,
    rows: int,
    sweeps: int,
    worth: int,
    available: int,
) -> _Scheduled:
    def schedule(single_step: bool, count: int) -> Schedule:
        return forward_schedule(config.cell, target.isa, single_step, rows, sweeps, count)

    # The kernel for a team also runs alone, so that a new length never needs new code.
    first = tuning.threads_worth(sweeps * step_cost(config.cell, rows), available)
    own = schedule(single_step, worth)
    team = any(s.members > 1 for s in (own, schedule(True, first), schedule(False, available)))
    function = cache.load(forward.generate, config._replace(team=team), target)
    return _Scheduled(function, own, team, scratch_slot_bytes(config.cell, target.isa))


def _aligned(count: int, size: int) -> int:
    return (count * size + CACHE_LINE - 1) & -CACHE_LINE
