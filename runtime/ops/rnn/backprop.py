"""The planner of a stack's backward pass, from its last layer to its first."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jitgen import _setup_lock
from jitgen.dtypes import F32
from jitgen.isa import CACHE_LINE
from jitgen.kernels.gemm import weight_gradient
from jitgen.kernels.gemm.matrix import round_up
from jitgen.kernels.rnn import backward, backward_products
from jitgen.kernels.rnn.backward import BackwardArguments, BackwardConfig
from jitgen.kernels.rnn.config import CellConfig, Product
from jitgen.kernels.system.jobs import BOARD_BYTES_PER_MEMBER
from jitgen.runtime.machine import cache, dispatch, threads, tuning
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.native import Function
from jitgen.runtime.machine.pool import YIELD_FUNCTION
from jitgen.runtime.machine.sharing import slices
from jitgen.runtime.machine.steps import Held, Steps, View
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.rnn import sweep
from jitgen.runtime.ops.rnn.inputs import Layout, has_dense_rows
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.schedule import (
    MOST_PARTIALS,
    Schedule,
    backward_schedule,
    step_cost,
    waves,
)
from jitgen.runtime.ops.rnn.spec import Spec, suffix
from jitgen.runtime.ops.rnn.sweep import SequenceAt

_FLOAT32 = NUMPY_TYPES[F32]
_SweepWeights = tuple[int, int, int, int]


@cache.planned
def launch(spec: Spec) -> Launch:
    """For rows of one length. It serves any weights, as training keeps changing them.

    It gives `plan`'s results with the caller's states, or False for arguments that need more care.
    """

    def plan_equal_rows(
        steps: Steps, sizes: Any, dy: View, d_finals: Any, workspace: View, *weights: Any
    ) -> Any:
        layout = Layout(*sizes)
        order = RowOrder(layout.steps, int(layout.rows), None)
        needed = order.slots * sweep.record_offsets(spec)[-1]
        if not (
            layout.batched
            and spec.cell.states == len(spec.state_widths)
            and dy.shape == layout.shape(spec.outputs)
            and dy.dtype.kind == "f"
            and workspace.is_dense
            and workspace.size * workspace.dtype.itemsize >= needed
        ):
            return False
        dy = dy if has_dense_rows(dy, _FLOAT32) else steps.converted(dy, _FLOAT32)
        dx, d_states, *others = plan(spec, layout, order, steps, dy, d_finals, workspace, *weights)
        return dx, d_states if len(d_states) > 1 else d_states[0], *others

    return Launch(plan_equal_rows)


def plan(
    spec: Spec,
    layout: Layout,
    order: RowOrder,
    steps: Steps,
    dy: View,
    d_finals: Sequence[View | None] | None,
    workspace: View,
    weights: Sequence[_SweepWeights],
    input_gradient: bool,
) -> tuple[View | None, tuple[View, ...], View | None, Held]:
    """The gradients of the input, the states and the attention, and a dict of the parameters'.

    States are as the kernels hold them, and `weights` is `Weights.transposed`.
    """

    def gradient(shape: tuple[int, ...], *, zeros: bool) -> View:
        view = steps.empty(shape, _FLOAT32)
        if zeros:
            steps.clear(view.address, view.size * F32.size)
        return view

    dx = d_attention = None
    if input_gradient:
        dx = gradient(layout.shape(spec.cell.inputs), zeros=order.has_padding)
    if spec.cell.attention:
        d_attention = gradient(layout.shape(), zeros=True)
    has_gaps = not order.slots or spec.cell.graph.skips_products
    # If a step freed several large arrays, malloc would give their pages back to the system.
    shapes = spec.parameter_shapes()
    sizes = (round_up(math.prod(shape) * F32.size, CACHE_LINE) for shape in shapes.values())
    *offsets, nbytes = accumulate(sizes, initial=0)
    block = gradient((nbytes // F32.size,), zeros=has_gaps)
    params = {
        name: steps.dense(steps.before(np.ndarray, shape, _FLOAT32, block, offset), shape, _FLOAT32)
        for (name, shape), offset in zip(shapes.items(), offsets)
    }
    sweeps = spec.layers * spec.directions
    d_states = tuple(gradient((sweeps, order.rows, n), zeros=False) for n in spec.state_widths)
    states = [state.address for state in d_states]
    sweep.start_states(steps, d_finals or [None] * len(states), states, spec, order.rows)
    if order.slots:
        records = sweep.records_in(spec, workspace.address, order.slots)
        scores = SequenceAt.of(layout, d_attention)
        stack = _Stack(spec, order, weights, records, states, scores, params)
        _run_stack(steps, stack, SequenceAt.of(layout, dy), SequenceAt.of(layout, dx))
    return dx, d_states, d_attention, steps.after(dict, tuple(params.items()))


class _Stack(NamedTuple):
    spec: Spec
    order: RowOrder
    weights: Sequence[_SweepWeights]  # for each sweep
    records: Sequence[int]  # likewise
    d_states: Sequence[int]
    d_attention: SequenceAt
    params: dict[str, View]


class _Sweep(NamedTuple):
    direction: int
    dy: SequenceAt
    dx: SequenceAt
    add_to_dx: bool


def _run_stack(steps: Steps, stack: _Stack, dy: SequenceAt, dx: SequenceAt) -> None:
    spec = stack.spec
    runs = [_LayerRun(steps, stack, layer) for layer in range(spec.layers)]
    run_bytes = functools.reduce(larger, (run.scratch_bytes for run in runs))
    between, scratch = sweep.between_layers(steps, spec, stack.order, run_bytes)
    for layer in reversed(range(spec.layers)):
        below = between[layer - 1] if layer else dx
        is_separate = layer > 0 and not spec.mix_directions
        d_inputs = below.halves(spec.cell.outputs * F32.size if is_separate else 0)
        d_outputs = sweep.outputs_in(spec, dy, F32, layer)
        for n in range(spec.directions):
            adds = n > 0 and not is_separate
            runs[layer].run(_Sweep(n, d_outputs[n], d_inputs[n], adds), scratch)
        dy = below


class _Scheduled(NamedTuple):
    function: Function
    schedule: Schedule
    scratch: backward_products.ScratchSizes  # of one group
    total: Function


@cache.planned
def _scheduled(
    cell: CellConfig, target: Target, rows: int, unpadded: bool, worth: int, available: int
) -> _Scheduled:
    # The kernel for a team also runs alone, so that a new length never needs new code.
    own, longest = (backward_schedule(cell, target.isa, rows, n) for n in (worth, available))
    config = BackwardConfig(cell, max(own.members, longest.members) > 1, unpadded)
    return _Scheduled(
        cache.load(backward.generate, config, target),
        own,
        backward_products.scratch_sizes(cell, target.isa, own.members),
        cache.load(weight_gradient.generate_total, F32, target),
    )


class _LayerRun:
    """Its scratch holds each group of rows' own. Before those come the weight gradients' partial
    sums, but for the first group's, which are the gradients themselves.
    """

    def __init__(self, steps: Steps, stack: _Stack, layer: int) -> None:
        self._steps, self._stack, self._layer = steps, stack, layer
        self._cell, order, available = stack.spec.cell_of(layer), stack.order, threads.usable()
        worth = tuning.threads_worth(2 * order.steps * step_cost(self._cell, order.rows), available)
        self._function, self._schedule, sizes, self._add = _scheduled(
            self._cell, dispatch.target(), order.rows, order.unpadded, worth, available
        )
        self._chunk_slots = self._schedule.chunk_slots(order.steps)
        self._groups = order.groups(self._schedule.groups, self._chunk_slots)
        self._partials = min(len(self._groups), MOST_PARTIALS)
        self._lengths = [p.columns * width for p in self._cell.products for width in (p.depth, 1)]
        *self._offsets, self._partial_bytes = accumulate(
            (round_up(length * F32.size, CACHE_LINE) for length in self._lengths), initial=0
        )
        self._sums_bytes = (self._partials - 1) * self._partial_bytes
        self._group_bytes = sizes.nbytes(max(map(len, self._groups)), self._chunk_slots)
        self.scratch_bytes = self._sums_bytes + self._schedule.at_once * self._group_bytes

    def run(self, this: _Sweep, scratch: int) -> None:
        steps, stack, ending = self._steps, self._stack, suffix(self._layer, this.direction)
        d_diagonals = None  # each row's own
        if width := self._cell.graph.diagonals * self._cell.units:
            d_diagonals = steps.empty((stack.order.rows, width), _FLOAT32)
            steps.clear(d_diagonals.address, d_diagonals.size * F32.size)
        with ExitStack() as copies:
            gradients = [
                copies.enter_context(
                    _dense_rows(steps, stack.params.get(f"{kind}_{p.parameter}{ending}"), p, width)
                )
                for p in self._cell.products
                for kind, width in (("weight", p.depth), ("bias", 1))
            ]
            others = [
                [scratch + n * self._partial_bytes + offset for offset in self._offsets]
                for n in range(self._partials - 1)
            ]
            sums = [*map(steps.table, [gradients, *others])]
            self._time_loop(this, sums, d_diagonals.address if d_diagonals else 0, scratch)
            for arguments in zip(gradients, others[0], self._lengths) if others else ():
                self._total(*arguments)
        if d_diagonals:
            steps.after(_sum_rows, d_diagonals, stack.params["weight_ch" + ending])

    def _time_loop(self, this: _Sweep, sums: list[int], d_diagonals: int, start: int) -> None:
        steps, stack, cell, schedule = self._steps, self._stack, self._cell, self._schedule
        order, position = stack.order, self._layer * stack.spec.directions + this.direction
        slot_table = steps.keep(order.slot_table())
        steps.keep(order.table)

        def arguments(group: int, span: tuple[int, int], scratch: int) -> BackwardArguments:
            rows = self._groups[group]
            row, length = position * order.rows + rows.start, order.length(rows.start)
            d_h, d_c = (stack.d_states[n] + row * cell.state_widths[n] * F32.size for n in (0, -1))
            return BackwardArguments(
                *this.dy,
                *this.dx,
                *stack.d_attention,
                *stack.weights[position],
                d_h=d_h,
                d_c=d_c,
                d_diagonals=d_diagonals + rows.start * cell.graph.diagonals * cell.units * F32.size,
                records=stack.records[position] + rows.start * cell.record().stride,
                slot_table=0 if slot_table is None else address(slot_table),
                batch_rows=order.rows,
                sums=sums[group % MOST_PARTIALS],
                starts_sums=group < MOST_PARTIALS and span[0] < length <= span[1],
                add_to_dx=this.add_to_dx,
                row_table=order.entry(rows.start),
                rows=len(rows),
                steps=order.steps,
                first_step=span[0],
                stop_step=smaller(span[1], length),
                reverse=stack.spec.runs_backward(this.direction),
                scratch=scratch,
                chunk_slots=self._chunk_slots,
                members=schedule.members,
                yield_function=YIELD_FUNCTION,
            )

        for wave in waves(range(len(self._groups)), schedule.at_once):
            starts = [start + self._sums_bytes + n * self._group_bytes for n in range(len(wave))]
            length = order.length(self._groups[wave[0]].start)
            for span in reversed([*slices(length, schedule.slice_steps)]):
                for own in starts:
                    steps.clear(own, schedule.members * BOARD_BYTES_PER_MEMBER)
                tasks = [arguments(group, span, own) for group, own in zip(wave, starts)]
                sweep.run_teams(steps, self._function, tasks, schedule, span)

    def _total(self, gradient: int, others: int, length: int) -> None:
        cost = 2 * self._partials * length * F32.size
        parts = tuning.threads_worth(cost, threads.usable())
        tasks = [
            (
                gradient + 4 * first,
                others + 4 * first,
                self._partial_bytes,
                self._partials - 1,
                stop - first,
            )
            for first, stop in pairwise(length * part // parts for part in range(parts + 1))
        ]
        self._steps.run(self._add, tasks, cost)


@contextmanager
def _dense_rows(steps: Steps, whole: View | None, product: Product, width: int) -> Iterator[int]:
    """Where to write a product's rows of a parameter's gradient. None discards them."""
    row_bytes = width * F32.size
    if whole is not None and len(product.runs) == 1:
        yield whole.address + product.runs[0].start * row_bytes
        return
    yield (source := steps.scratch(product.columns * row_bytes))
    if whole is not None:
        for run in product.runs:
            nbytes = (run.stop - run.start) * row_bytes
            steps.copy(whole.address + run.start * row_bytes, source, nbytes)
            source += nbytes


def _sum_rows(rows: Array, total: Array) -> None:
    _reductions().sum(rows, axis=0, out=total)


@functools.cache
def _reductions() -> ModuleType:
    """Few cells need them, and importing them would add a fifth to a layer's first call."""
    with _setup_lock:
        from jitgen.runtime.ops.reduce import api
    return api
