"""A stack's launches: whole sequences of one length, and a stream's frames.

A frame takes the kernel a few microseconds, which planning in Python would multiply.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jitgen.dtypes import F32, DType
from jitgen.runtime.machine.arrays import NUMPY_TYPES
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


def _plan_call(weights: Weights, steps: Steps, x: View, hx: Any, attention: View | None) -> Any:
    spec = weights.spec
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
    if not is_plain:  # errors too
        return steps.after(core.forward, weights, x, hx, None, attention)

    y = steps.aligned_empty(layout.shape(spec.outputs), NUMPY_TYPES[target])
    finals = [steps.empty(shape, _FLOAT32) for shape in shapes]
    states = [final.address for final in finals]
    start_states(steps, [s and _dense(steps, s) for s in given], states, spec, layout.rows)
    operands = Operands(
        _time_major(layout, _dense_rows(steps, x, source)),
        source,
        sweep.outputs_in(spec, _time_major(layout, y), target, spec.layers - 1),
        target,
        states,
        _time_major(layout, attention) if attention else SequenceAt(),
    )
    sweep.run_stack(steps, weights, RowOrder(layout.steps, int(layout.rows), None), operands)
    h_n: list[Any] = finals
    if target.is_float and target != F32:
        h_n = [steps.after(np.ndarray.astype, final, y.dtype) for final in finals]
    if spec.quantized_state:
        h_n = [steps.after(core.quantized_h, weights, finals[0]), *finals[1:]]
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
            return _time_major(layout, view)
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


def _time_major(layout: Layout, sequence: View) -> SequenceAt:
    if not layout.batched:
        return SequenceAt(sequence.address, sequence.strides[0], 0)
    first, second = sequence.strides[:2]
    return SequenceAt(
        sequence.address, *((second, first) if layout.batch_first else (first, second))
    )
