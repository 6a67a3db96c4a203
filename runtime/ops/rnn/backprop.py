"""Running the backward kernels over a stack, from its last layer to its first."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jitgen import _setup_lock
from jitgen.kernels.gemm import weight_gradient
from jitgen.kernels.rnn import backward
from jitgen.kernels.rnn.backward import BackwardArguments, BackwardConfig
from jitgen.kernels.rnn.config import CellConfig
from jitgen.kernels.system.team import BOARD_BYTES_PER_MEMBER
from jitgen.runtime.machine import arrays, cache, dispatch, threads, tuning
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.pool import YIELD_FUNCTION
from jitgen.runtime.machine.steps import Steps
from jitgen.runtime.ops.rnn.rows import ENDLESS, RowOrder
from jitgen.runtime.ops.rnn.schedule import MOST_PARTIALS, Schedule, backward_schedule, waves
from jitgen.runtime.ops.rnn.spec import Spec, suffix
from jitgen.runtime.ops.rnn.sweep import SequenceAt, run_teams
from jitgen.runtime.ops.rnn.weights import Weights, rows_of


def by_direction(spec: Spec, sequence: Array) -> list[Array]:
    """Each direction's part of a layer's output: a half of it, or all of a sum."""
    width = spec.cell.outputs
    if sequence.shape[-1] == width:
        return [sequence] * spec.directions
    return [sequence[..., :width], sequence[..., width:]]


class _BackwardSweep(NamedTuple):
    layer: int
    direction: int
    records: int
    dy: Array
    dx: Array | None
    add_to_dx: bool
    d_attention: Array | None


class _BackwardPlan(NamedTuple):
    function: Function
    schedule: Schedule
    scratch_bytes: int  # of one group
    sums_offsets: list[int]
    carry_offsets: dict[str, int]
    carry_length: int
    record_bytes: int
    totals: list[tuple[Function, int]]  # for each product, with its number of panels


@cache.planned
def _plan(
    cell: CellConfig, target: Target, steps: int, rows: int, unpadded: bool, thread_count: int
) -> _BackwardPlan:
    schedule = backward_schedule(cell, target.isa, steps, rows, thread_count)
    longest = backward_schedule(cell, target.isa, ENDLESS, rows, thread_count)
    return _BackwardPlan(
        cache.load(
            backward.generate,
            BackwardConfig(cell, max(schedule.members, longest.members) > 1, unpadded),
            target,
        ),
        schedule,
        backward.scratch_bytes(cell, target.isa, schedule.chunk_slots(steps), schedule.members),
        backward.sums_offsets(cell, target.isa),
        *backward.carry_offsets(cell),
        cell.record().stride,
        [
            (cache.load(weight_gradient.generate_total, sums, target), sums.panels)
            for sums in (cell.gradient_sums(product, target.isa) for product in cell.products)
        ],
    )


class Backprop:
    """Fills `params`. `d_states` starts as the final states' gradients, and ends as the first's."""

    def __init__(
        self, weights: Weights, order: RowOrder, d_states: list[Array], params: dict[str, Array]
    ) -> None:
        self._weights, self._order, self._d_states, self._params = weights, order, d_states, params
        self._spec, self._target = weights.spec, dispatch.target()
        self._slot_table = order.slot_table()

    def run(
        self, records: Sequence[int], dy: Array, dx: Array | None, d_attention: Array | None
    ) -> None:
        spec, order = self._spec, self._order
        for layer in reversed(range(spec.layers)):
            separate = layer > 0 and not spec.mix_directions
            width = spec.cell_of(layer).inputs * (spec.directions if separate else 1)
            below = arrays.aligned_empty(order.sequence_shape(width), "f4") if layer else dx
            for direction, d_output in enumerate(by_direction(spec, dy)):
                d_input = below
                if separate and below is not None:
                    d_input = by_direction(spec, below)[direction]
                sweep = _BackwardSweep(
                    layer,
                    direction,
                    records[layer * spec.directions + direction],
                    d_output,
                    d_input,
                    add_to_dx=direction > 0 and not separate,
                    d_attention=None if d_attention is None else np.zeros_like(d_attention),
                )
                self._sweep(sweep)
                if d_attention is not None:
                    d_attention += sweep.d_attention
            if below is not None:
                dy = below

    def _sweep(self, sweep: _BackwardSweep) -> None:
        cell, order = self._spec.cell_of(sweep.layer), self._order
        plan = _plan(cell, self._target, order.steps, order.rows, order.unpadded, threads.usable())
        carries = arrays.aligned_empty((order.rows, plan.carry_length), np.float32)
        carries.fill(0)

        def carried(name: str, width: int) -> Array:
            return carries[:, plan.carry_offsets[name] :][:, :width]

        index = sweep.layer * self._spec.directions + sweep.direction
        d_states = {name: states[index] for name, states in zip("hc", self._d_states)}
        for name, d_state in d_states.items():
            carried(name, d_state.shape[-1])[...] = d_state
        groups = order.groups(plan.schedule.groups, plan.schedule.chunk_slots(order.steps))
        partials = min(len(groups), MOST_PARTIALS)
        sums = arrays.take_scratch(partials * plan.sums_offsets[-1])
        sums[: partials * plan.sums_offsets[-1]] = 0
        self._time_loop(plan, sweep, groups, carries, address(sums))
        self._total(plan, sweep, address(sums), partials)
        arrays.return_scratch(sums)
        for name, d_state in d_states.items():
            d_state[...] = carried(name, d_state.shape[-1])
        if cell.graph.diagonals:
            d_diagonals = self._params["weight_ch" + suffix(sweep.layer, sweep.direction)]
            _reductions().sum(carried("diagonals", len(d_diagonals)), axis=0, out=d_diagonals)

    def _time_loop(
        self,
        plan: _BackwardPlan,
        sweep: _BackwardSweep,
        groups: list[range],
        carries: Array,
        sums: int,
    ) -> None:
        order, schedule, (layer, direction) = self._order, plan.schedule, sweep[:2]
        products = self._spec.cell_of(layer).products[sweep.dx is None :]
        packed = {
            p.name: address(self._weights.transposed(self._target, layer, direction, p))
            for p in products
        }
        diagonals = self._weights.diagonals(layer, direction)

        def arguments(group: int, first_step: int, scratch: int) -> BackwardArguments:
            rows = groups[group]
            return BackwardArguments(
                *SequenceAt.of(sweep.dy),
                *SequenceAt.of(sweep.dx),
                *SequenceAt.of(sweep.d_attention),
                carries=address(carries) + rows.start * carries.strides[0],
                records=sweep.records + rows.start * plan.record_bytes,
                slot_table=address(self._slot_table),
                sums=sums + group % MOST_PARTIALS * plan.sums_offsets[-1],
                add_to_dx=sweep.add_to_dx,
                input_weights=packed.get("input", 0),
                hidden_weights=packed.get("hidden", 0),
                second_weights=packed.get("candidate") or packed.get("projection", 0),
                diagonals=0 if diagonals is None else address(diagonals),
                row_table=order.entry(rows.start),
                rows=len(rows),
                steps=order.steps,
                first_step=first_step,
                stop_step=min(first_step + schedule.slice_steps, order.length(rows.start)),
                reverse=self._spec.runs_backward(direction),
                scratch=scratch,
                chunk_slots=schedule.chunk_slots(order.steps),
                members=schedule.members,
                yield_function=YIELD_FUNCTION,
            )

        with Steps() as steps:
            scratch = steps.scratch(schedule.at_once * plan.scratch_bytes)
            for wave in waves(range(len(groups)), schedule.at_once):
                starts = [scratch + n * plan.scratch_bytes for n in range(len(wave))]
                length = order.length(groups[wave[0]].start)
                for step in reversed(range(0, length, schedule.slice_steps)):
                    for start in starts:
                        steps.clear(start, schedule.members * BOARD_BYTES_PER_MEMBER)
                    tasks = [arguments(group, step, start) for group, start in zip(wave, starts)]
                    run_teams(steps, plan.function, tasks, schedule.members, tuning.SLICE_COST)

    def _total(self, plan: _BackwardPlan, sweep: _BackwardSweep, sums: int, partials: int) -> None:
        cell, ending = self._spec.cell_of(sweep.layer), suffix(sweep.layer, sweep.direction)
        partial_bytes = plan.sums_offsets[-1]
        parts = tuning.threads_worth(2 * partials * partial_bytes, threads.usable())
        for product, offset, (function, panels) in zip(
            cell.products, plan.sums_offsets, plan.totals
        ):
            whole_weight = self._params[f"weight_{product.parameter}{ending}"]
            whole_bias = self._params.get(f"bias_{product.parameter}{ending}")
            if whole_bias is None:
                whole_bias = arrays.empty(len(whole_weight), "f4")
            d_weight, d_bias = rows_of(whole_weight, product), rows_of(whole_bias, product)
            shared = sums + offset, partials, partial_bytes, address(d_weight), address(d_bias)
            bounds = [panels * part // parts for part in range(parts + 1)]
            threads.run(function, [function.pack(*shared, *share) for share in pairwise(bounds)])
            if len(product.runs) > 1:  # those were copies
                rows = np.r_[product.runs]
                whole_weight[rows], whole_bias[rows] = d_weight, d_bias


@functools.cache
def _reductions() -> ModuleType:
    """Few cells need them, and importing them would add a fifth to a layer's first call."""
    with _setup_lock:
        from jitgen.runtime.ops.reduce import api
    return api
