"""Running the backward kernels over a stack, from its last layer to its first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitgen.kernels.rnn import backward, gradients
from jitgen.kernels.rnn.backward import BackwardArguments, BackwardConfig
from jitgen.kernels.rnn.cell import Cell
from jitgen.kernels.team import BOARD_BYTES_PER_MEMBER
from jitgen.runtime.machine import arrays, cache, dispatch, threads
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.pool import YIELD_FUNCTION
from jitgen.runtime.ops.reduce import api as reduce
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.schedule import SLICE_COST, THREAD_COST, make_schedule, waves
from jitgen.runtime.ops.rnn.spec import Spec, suffix
from jitgen.runtime.ops.rnn.sweep import sequence_arguments
from jitgen.runtime.ops.rnn.weights import Weights


def by_direction(spec: Spec, sequence: Array) -> list[Array]:
    """Each direction's part of a layer's output: a half of it, or all of a sum."""
    width = spec.cell.outputs
    if sequence.shape[-1] == width:
        return [sequence] * spec.directions
    return [sequence[..., :width], sequence[..., width:]]


class _Sweep(NamedTuple):
    layer: int
    direction: int
    cell: Cell
    records: int
    deltas: int


class Backprop:
    """Fills `params`, and turns `d_states` from the final states' gradients into the initial's."""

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
        deltas = arrays.take_scratch(order.slots * spec.cell.deltas(self._target.isa).stride + 64)
        for layer in reversed(range(spec.layers)):
            cell, separate = spec.cell_of(layer), layer > 0 and not spec.mix_directions
            shape = order.steps, order.rows, cell.inputs * (spec.directions if separate else 1)
            below = arrays.aligned_empty(shape, np.float32) if layer else dx
            for direction, d_output in enumerate(by_direction(spec, dy)):
                start = records[layer * spec.directions + direction]
                sweep = _Sweep(layer, direction, cell, start, address(deltas))
                self._time_loop(sweep, d_output, d_attention)
                self._weight_gradients(sweep)
                if below is not None:
                    part = by_direction(spec, below)[direction] if separate else below
                    self._input_gradient(sweep, part, add=direction > 0 and not separate)
            if below is not None:
                dy = below
        arrays.return_scratch(deltas)

    def _threads_for(self, cost: int) -> int:
        return max(1, min(threads.usable(), cost // THREAD_COST))

    def _time_loop(self, sweep: _Sweep, dy: Array, d_attention: Array | None) -> None:
        layer, direction, cell = sweep[:3]
        order, target = self._order, self._target
        schedule = make_schedule(cell, target.isa, order.steps, order.rows, 1, threads.usable())
        function = cache.load(backward.generate, BackwardConfig(cell, schedule.members > 1))
        packed = [self._weights.transposed(target, layer, direction, p) for p in cell.products[1:]]
        peephole = self._weights.peephole(layer, direction)
        own_attention = None if d_attention is None else np.zeros_like(d_attention)
        boards = arrays.aligned_empty(
            (schedule.at_once, schedule.members * BOARD_BYTES_PER_MEMBER), np.uint8
        )
        offsets, length = backward.carry_offsets(cell)
        carries = arrays.aligned_empty((order.rows, length), np.float32)
        carries.fill(0)
        index = layer * self._spec.directions + direction
        carried = [
            (state[index], carries[:, offsets[name] :][:, : state.shape[-1]])
            for name, state in zip("hc", self._d_states, strict=False)
        ]
        for d_state, carry in carried:
            carry[...] = d_state
        record_bytes, delta_bytes = cell.record().stride, cell.deltas(target.isa).stride

        def arguments(rows: range, first_step: int, board: Array) -> BackwardArguments:
            return BackwardArguments(
                *sequence_arguments(dy),
                *sequence_arguments(own_attention),
                carries=address(carries) + rows.start * carries.strides[0],
                records=sweep.records + rows.start * record_bytes,
                deltas=sweep.deltas + rows.start * delta_bytes,
                slot_table=address(self._slot_table),
                hidden_weights=address(packed[0]),
                second_weights=address(packed[-1]),
                peephole=0 if peephole is None else address(peephole),
                row_table=order.entry(rows.start),
                rows=len(rows),
                steps=order.steps,
                first_step=first_step,
                stop_step=min(first_step + schedule.slice_steps, order.steps),
                reverse=self._spec.runs_backward(direction),
                board=address(board),
                members=schedule.members,
                yield_function=YIELD_FUNCTION,
            )

        for wave in waves(order.groups(schedule.groups, schedule.group_rows), schedule.at_once):
            for step in reversed(range(0, order.length(wave[0].start), schedule.slice_steps)):
                boards.fill(0)
                groups = [arguments(rows, step, board) for rows, board in zip(wave, boards)]
                members = range(schedule.members)
                threads.run(function, [function.pack(*g[:-1], m) for g in groups for m in members])

        for d_state, carry in carried:
            d_state[...] = carry
        if d_attention is not None:
            d_attention += own_attention
        if cell.peephole:
            by_row = carries[:, offsets["peephole"] :][:, : 3 * cell.units]
            reduce.sum(by_row, axis=0, out=self._params["weight_ch" + suffix(layer, direction)])

    def _weight_gradients(self, sweep: _Sweep) -> None:
        cell, ending, slots = sweep.cell, suffix(sweep.layer, sweep.direction), self._order.slots
        isa, function = self._target.isa, cache.load(gradients.generate_weights, sweep.cell)
        parts = self._threads_for(slots * cell.step_macs)
        scratch_bytes = gradients.weight_scratch_bytes(cell, isa)
        scratch = arrays.take_scratch(parts * scratch_bytes)
        unwanted_bias = arrays.empty(max(p.columns for p in cell.products), np.float32)
        panels, outputs = [], []
        for index, product in enumerate(cell.products):
            d_weight = self._params[f"weight_{product.parameter}{ending}"][product.first :]
            d_bias = self._params.get(f"bias_{product.parameter}{ending}")
            d_bias = unwanted_bias if d_bias is None else d_bias[product.first :]
            outputs += [address(d_weight), address(d_bias)]
            matrix = gradients.weight_matrix(product, isa)
            panels += [(index, panel) for panel in range(matrix.panels)]
        products = cell.products
        panels.sort(key=lambda item: -products[item[0]].depth)  # so that the threads end together
        table = np.array([(i, panel, *outputs[2 * i : 2 * i + 2]) for i, panel in panels], np.int64)
        panel_cost = slots * max(p.depth for p in products) * matrix.format.columns
        for wave in waves(range(len(panels)), parts * max(1, SLICE_COST // panel_cost)):
            cursor = np.array([wave[0]], np.int64)
            shared = address(table), address(cursor), wave[-1] + 1, sweep.records, sweep.deltas
            starts = [address(scratch) + part * scratch_bytes for part in range(parts)]
            threads.run(function, [function.pack(*shared, slots, start) for start in starts])
        arrays.return_scratch(scratch)

    def _input_gradient(self, sweep: _Sweep, dx: Array, *, add: bool) -> None:
        cell, slots, product = sweep.cell, self._order.slots, sweep.cell.products[0]
        function = cache.load(gradients.generate_input, gradients.InputConfig(cell, add))
        packed = self._weights.transposed(self._target, sweep.layer, sweep.direction, product)
        slot_cost = product.columns * max(product.depth, 16)
        parts = self._threads_for(slots * slot_cost)
        share = max(1, min(-(-slots // parts), SLICE_COST // slot_cost))
        scratch_bytes = gradients.input_scratch_bytes(cell, self._target.isa)
        scratch = arrays.take_scratch(parts * scratch_bytes)
        shared = *sequence_arguments(dx), address(packed), sweep.records, sweep.deltas
        for wave in waves(range(0, slots, share), parts):
            tasks = [
                function.pack(
                    *shared, first, min(first + share, slots), address(scratch) + i * scratch_bytes
                )
                for i, first in enumerate(wave)
            ]
            threads.run(function, tasks)
        arrays.return_scratch(scratch)
