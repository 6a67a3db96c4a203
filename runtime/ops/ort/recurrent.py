"""The planner of a float32 RNN, GRU or LSTM node, which writes the node's outputs in place."""

from collections.abc import Sequence

from jitgen.dtypes import F32
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.node_launch import NewOutput
from jitgen.runtime.ops.rnn import inputs, sweep
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.spec import Spec
from jitgen.runtime.ops.rnn.sweep import Operands, SequenceAt, start_states
from jitgen.runtime.ops.rnn.weights import Weights


def whole_spec(layers: Sequence[Weights]) -> Spec:
    return layers[0].spec._replace(bidirectional=True) if len(layers) > 1 else layers[0].spec


def result_shapes(spec: Spec, length: int, rows: int) -> tuple[Shape, Shape]:
    """Of Y and of a state."""
    units = spec.cell.units
    if spec.batch_first:
        return (rows, length, 1, units), (rows, 1, units)
    return (length, spec.directions, rows, units), (spec.directions, rows, units)


def plan_recurrent(
    layers: Sequence[Weights], steps: Steps, output: NewOutput, x: View, *initial: View | None
) -> None:
    """There is one layer, or one for each direction. With `layout=1` there is one direction."""
    spec = whole_spec(layers)
    layout = inputs.layout_of(spec, x)
    length, rows, units = layout.steps, int(layout.rows), spec.cell.units
    y_shape, state_shape = result_shapes(spec, length, rows)
    for name, state in zip(("initial_h", "initial_c"), initial):
        if state and (state.shape, state.dtype) != (state_shape, x.dtype):
            raise ValueError(
                f"{name} must have shape {state_shape} and dtype {x.dtype}; "
                f"got {state.shape} and {state.dtype}"
            )
    shapes = y_shape, *[state_shape] * len(initial)
    y, *finals = (
        output(*wanted) or steps.empty(wanted[1], x.dtype) for wanted in enumerate(shapes)
    )
    states = [final.address for final in finals]
    if not x.size:  # ONNX Runtime gives zeros; the standard is silent
        start_states(steps, [None] * len(states), states, spec, rows)
        return
    start_states(steps, initial, states, spec, rows)
    if spec.batch_first:
        source = SequenceAt(x.address, x.strides[1], x.strides[0])
        targets = [SequenceAt(y.address, y.strides[1], y.strides[0])]
    else:
        source = SequenceAt(x.address, *x.strides[:2])
        targets = SequenceAt(y.address, y.strides[0], y.strides[2]).halves(y.strides[1])
    for first, weights in enumerate(layers):
        own_states = [start + first * rows * units * F32.size for start in states]
        operands = Operands(source, F32, targets[first:], F32, own_states)
        sweep.run_stack(steps, weights, RowOrder(length, rows, None), operands)
