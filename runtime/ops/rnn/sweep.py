"""Running the forward kernel over one layer."""

from collections.abc import Sequence
from typing import NamedTuple

from jitgen.kernels.rnn import forward
from jitgen.kernels.rnn.forward import ForwardArguments, ForwardConfig
from jitgen.kernels.system.team import BOARD_BYTES_PER_MEMBER
from jitgen.runtime.machine import arrays, cache, threads
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.pool import YIELD_FUNCTION
from jitgen.runtime.ops.rnn.rows import ENDLESS, RowOrder
from jitgen.runtime.ops.rnn.schedule import Schedule, forward_schedule, waves


class Sweep(NamedTuple):
    """One direction of one layer. Sequences have `RowOrder.sequence_shape`, with dense rows."""

    x: Array
    y: Array
    states: Sequence[Array]  # float32, in the rows' order; updated in place
    weights: int
    reverse: bool
    records: int = 0


class ForwardPlan(NamedTuple):
    function: Function
    schedule: Schedule
    scratch_bytes: int  # of one group
    team: bool  # whether the kernel reads a board


@cache.planned
def plan(
    config: ForwardConfig, target: Target, steps: int, rows: int, sweeps: int, thread_count: int
) -> ForwardPlan:
    schedule = forward_schedule(config.cell, target.isa, steps, rows, sweeps, thread_count)
    # The kernel for a team also runs alone, so that a new length never needs new code.
    team = any(
        forward_schedule(config.cell, target.isa, length, rows, sweeps, thread_count).members > 1
        for length in (1, steps, ENDLESS)
    )
    function = cache.load(forward.generate, config._replace(team=team), target)
    size = forward.scratch_bytes(
        config.cell, target.isa, schedule.group_rows, schedule.chunk_slots, schedule.members
    )
    return ForwardPlan(function, schedule, size, team)


class Crew:
    """The threads and scratch of the groups that run at once."""

    def __init__(self, function: Function, schedule: Schedule, scratch_bytes: int) -> None:
        self._function, self._members = function, schedule.members
        self._scratch = arrays.take_scratch(schedule.at_once * scratch_bytes)
        self._offsets = range(0, schedule.at_once * scratch_bytes, scratch_bytes)
        self.starts = [address(self._scratch) + offset for offset in self._offsets]

    def run(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Give each group's arguments, whose last is `member`, to a team."""
        pack, members = self._function.pack, range(self._members)
        for offset in self._offsets:
            self._scratch[offset : offset + len(members) * BOARD_BYTES_PER_MEMBER] = 0
        threads.run(self._function, [pack(*group[:-1], m) for group in groups for m in members])

    def release(self) -> None:
        arrays.return_scratch(self._scratch)


def sequence_arguments(sequence: Array | None) -> tuple[int, int, int]:
    """Its address, and the bytes between steps and between rows."""
    if sequence is None:
        return 0, 0, 0
    return address(sequence), sequence.strides[0], sequence.strides[1]


def run(
    config: ForwardConfig,
    target: Target,
    sweeps: Sequence[Sweep],
    order: RowOrder,
    attention: Array | None,
) -> None:
    """Run sweeps that are independent of one another."""
    function, schedule, scratch_bytes, _ = plan(
        config, target, order.steps, order.rows, len(sweeps), threads.usable()
    )
    slot_table = order.slot_table() if config.training or config.unpadded else None
    record_bytes = config.cell.record().stride if config.training else 0

    def arguments(sweep: Sweep, rows: range, first_step: int, scratch: int) -> ForwardArguments:
        h, c = sweep.states[0], sweep.states[-1]
        return ForwardArguments(
            *sequence_arguments(sweep.x),
            *sequence_arguments(sweep.y),
            h=address(h) + rows.start * h.strides[0],
            c=address(c) + rows.start * c.strides[0],
            weights=sweep.weights,
            scratch=scratch,
            row_table=order.entry(rows.start),
            rows=len(rows),
            steps=order.steps,
            first_step=first_step,
            stop_step=min(first_step + schedule.slice_steps, order.steps),
            reverse=sweep.reverse,
            chunk_slots=schedule.chunk_slots,
            attention=0 if attention is None else address(attention),
            attention_step=0 if attention is None else attention.strides[0],
            attention_row=0 if attention is None else attention.strides[1],
            records=sweep.records + rows.start * record_bytes,
            slot_table=0 if slot_table is None else address(slot_table),
            members=schedule.members,
            yield_function=YIELD_FUNCTION,
        )

    crew = Crew(function, schedule, scratch_bytes)
    groups = order.groups(schedule.groups, schedule.group_rows)
    for wave in waves([(sweep, rows) for rows in groups for sweep in sweeps], schedule.at_once):
        for step in range(0, order.length(wave[0][1].start), schedule.slice_steps):
            crew.run([arguments(*work, step, start) for work, start in zip(wave, crew.starts)])
    crew.release()
