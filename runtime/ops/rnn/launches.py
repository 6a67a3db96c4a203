"""A stack's launches: whole sequences of one length, and a stream's frames.

A frame takes the kernel a few microseconds, which planning in Python would multiply.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgen.dtypes import F32, DType
from jitgen.runtime.machine import cache, dispatch
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array, address
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import overlap
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.rnn import core, inputs, sweep
from jitgen.runtime.ops.rnn.inputs import Layout
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.spec import Spec
from jitgen.runtime.ops.rnn.sweep import Operands, SequenceAt
from jitgen.runtime.ops.rnn.weights import Weights

_FLOAT32 = NUMPY_TYPES[F32]


class Launches:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        # It takes x, hx and attention, which are arrays or None. hx may be a tuple of those.
        self.call = Launch(partial(_plan_call, weights))
        # It takes a frame or a chunk, attention, out, and the states that it advances in place.
        self.step = Launch(partial(_plan_step, weights))


def record(weights: Weights, x: Array, hx: Any, attention: Any, workspace: Array) -> Any:
    """`core.forward` with a workspace, which is of the right size, for rows of one length."""
    if are_arrays(hx, attention):
        packed = weights.worth_packing(x.size // weights.spec.cell.inputs)
        tables = weights.tables(dispatch.target(), packed)
        arguments = x, hx, attention, address(workspace), packed, tables.addresses
        if results := _recording(weights.spec).run(*arguments):
            return results
    return core.forward(weights, x, hx, None, attention, workspace=workspace)


def are_arrays(hx: Any, attention: Any) -> bool:
    """Whether a launch can take them."""
    for value in (attention, *hx) if type(hx) is tuple else (attention, hx):
        if value is not None and type(value) is not np.ndarray:
            return False
    return True


@cache.planned
def _recording(spec: Spec) -> Launch:
    """It serves any weights, as training keeps changing them. It gives False for a call too odd."""

    def plan(
        steps: Steps,
        x: View,
        hx: Any,
        attention: View | None,
        workspace: int,
        packed: bool,
        tables: tuple[int, ...],
    ) -> Any:
        def run(order: RowOrder, operands: Operands) -> None:
            operands = operands._replace(records=sweep.records_in(spec, workspace, order.slots))
            sweep.run_on_tables(steps, spec, packed, tables, order, operands)

        return _plan_sequences(spec, steps, x, hx, attention, run) or False

    return Launch(plan)


def _plan_call(weights: Weights, steps: Steps, x: View, hx: Any, attention: View | None) -> Any:
    run = partial(sweep.run_stack, steps, weights)
    if not (results := _plan_sequences(weights.spec, steps, x, hx, attention, run)):  # errors too
        return steps.after(core.forward, weights, x, hx, None, attention)
    y, h_n = results
    if not weights.spec.quantized_state:
        return y, h_n
    h, *others = h_n if type(h_n) is tuple else (h_n,)
    quantized = steps.after(core.quantized_h, weights, h)
    return y, (quantized, *others) if others else quantized


def _plan_sequences(
    spec: Spec,
    steps: Steps,
    x: View,
    hx: Any,
    attention: View | None,
    run: Callable[[RowOrder, Operands], None],
) -> tuple[View, Any] | None:
    """The output and the final states, or None if the call needs `core.forward`."""
    layout = inputs.layout_of(spec, x)
    source, target = inputs.sequence_types(spec, x.dtype)
    given = hx if type(hx) is tuple else (hx,) if hx is not None else (None,) * spec.cell.states
    shapes = [layout.state_shape(spec, width) for width in spec.state_widths]
    is_plain = (
        layout.steps * layout.rows != 0
        and _is_float(x.dtype, source)
        and (target == F32 or not spec.sums_after(spec.layers - 1))
        and len(given) == len(shapes) == spec.cell.states
        and (type(hx) is not tuple or len(given) > 1)
        and all(s is None or (s.shape == n and _is_float(s.dtype)) for s, n in zip(given, shapes))
        and _fits(spec, attention, layout.shape())
    )
    if not is_plain:
        return None

    y = steps.aligned_empty(layout.shape(spec.outputs), NUMPY_TYPES[target])
    finals = [steps.empty(shape, _FLOAT32) for shape in shapes]
    states = [final.address for final in finals]
    sweep.start_states(steps, [s and _dense(steps, s) for s in given], states, spec, layout.rows)
    operands = Operands(
        SequenceAt.of(layout, _dense_rows(steps, x, source)),
        source,
        sweep.outputs_in(spec, SequenceAt.of(layout, y), target, spec.layers - 1),
        target,
        states,
        SequenceAt.of(layout, attention),
    )
    run(RowOrder(layout.steps, int(layout.rows), None), operands)
    h_n: list[Any] = finals
    if target.is_float and target != F32:
        h_n = [steps.after(np.ndarray.astype, final, y.dtype) for final in finals]
    return y, tuple(h_n) if len(h_n) > 1 else h_n[0]


def _plan_step(
    weights: Weights, steps: Steps, x: View, scores: View | None, out: View | None, *states: View
) -> View:
    spec, rows = weights.spec, int(states[0].shape[1])
    layout = chunk_layout(spec, x.shape, rows)
    real_array("x", x.array and x.array.value)
    source, target = inputs.sequence_types(spec, x.dtype)
    shape, dtype = (*x.shape[:-1], spec.outputs), NUMPY_TYPES[target]
    if out and not (steps.is_writable(out) and out.dtype == dtype and out.shape == shape):
        inputs.checked_out(out.array and out.array.value, shape, target)  # which says what is wrong
    if out and out.is_dense and not any(overlap(out, view) for view in (x, scores) if view):
        y = out
    else:
        y = steps.aligned_empty(shape, dtype)

    def located(view: View) -> SequenceAt:
        if view.ndim == 3 or layout.steps != 1:
            return SequenceAt.of(layout, view)
        return SequenceAt(view.address, 0, view.strides[0])

    if x.size:
        operands = Operands(
            located(_dense_rows(steps, x, source)),
            source,
            [located(y)],
            target,
            [state.address for state in states],
            SequenceAt(scores.address, *scores.strides) if scores else SequenceAt(),
        )
        sweep.run_stack(steps, weights, RowOrder(layout.steps, rows, None), operands)
    if out is not None and y is not out:
        steps.after(np.copyto, out, y)
    return out or y


def chunk_layout(spec: Spec, shape: tuple[int, ...], rows: int) -> Layout:
    """Of what a stream is given: a frame of its rows, or a sequence of them as a layer takes it."""
    frame = rows, spec.cell.inputs
    if shape and shape[-1] == frame[1]:
        if len(shape) == 3:
            length, given = shape[1::-1] if spec.batch_first else shape[:2]
            if given == rows:
                return Layout(length, rows, True, spec.batch_first)
        elif len(shape) == 2 and rows == 1:
            return Layout(shape[0], 1, False, spec.batch_first)
        elif frame in (shape, (1, *shape)):
            return Layout(1, rows, True, spec.batch_first)
    chunk = f"{rows}, steps" if spec.batch_first else f"steps, {rows}"
    raise ValueError(
        f"x must have shape {frame}, or ({chunk}, {frame[1]}) for a chunk; got {shape}"
    )


def _is_float(dtype: np.dtype[Any], or_type: DType = F32) -> bool:
    native = dtype.isnative and (dtype.kind == "f" or dtype.name == "bfloat16")
    return native or dtype == NUMPY_TYPES[or_type]


def _fits(spec: Spec, attention: View | None, shape: tuple[int, ...]) -> bool:
    if attention is None:
        return not spec.cell.attention
    return bool(spec.cell.attention) and attention.dtype == _FLOAT32 and attention.shape == shape


def _dense(steps: Steps, state: View) -> View:
    return state if state.dtype == _FLOAT32 and state.is_dense else steps.converted(state, _FLOAT32)


def _dense_rows(steps: Steps, x: View, dtype: DType) -> View:
    wanted = NUMPY_TYPES[dtype]
    return x if inputs.has_dense_rows(x, wanted) else steps.converted(x, wanted)
