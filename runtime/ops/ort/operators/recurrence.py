"""RNN, GRU and LSTM nodes as stages of a region."""

import math
from dataclasses import dataclass

from jitgen.dtypes import F32
from jitgen.runtime.machine import dispatch
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.ort.operators.calls import Call
from jitgen.runtime.ops.ort.recurrent import plan_recurrent, result_shapes, whole_spec
from jitgen.runtime.ops.region import values
from jitgen.runtime.ops.region.values import Value
from jitgen.runtime.ops.rnn.weights import Weights

_PARAMETERS, _FIRST_STATE = (1, 2, 3, 7), 5  # among a node's inputs
# A row's directions lie side by side, as the Transpose and Reshape after most such nodes want them.
_SEQUENCE_ORDER = 3, 1, 2, 0


@dataclass(frozen=True)
class RecurrentPlanner:
    """Its views are Y, the final states, X, and the initial states that are `given`."""

    layers: tuple[Weights, ...]
    given: tuple[bool, ...]

    def __call__(self, steps: Steps, *views: View) -> None:
        operands = iter(views[1 + len(self.given) :])
        x, initial = next(operands), [next(operands) if each else None for each in self.given]
        plan_recurrent(self.layers, steps, lambda position, _: views[position], x, *initial)


def recurrence(call: Call) -> list[Value]:
    layers, x = _packed_layers(call), call.tensor()
    spec, p = whole_spec(layers), call.program
    if x.rank != 3 or x.shape[2] != spec.cell.inputs:
        raise ValueError(f"X must have three axes, the last of {spec.cell.inputs}; got {x.shape}")
    y_shape, state_shape = result_shapes(
        spec, *(x.shape[1::-1] if spec.batch_first else x.shape[:2])
    )
    places = range(_FIRST_STATE, _FIRST_STATE + spec.cell.states)
    if not math.prod(y_shape):  # ONNX Runtime gives zeros; the standard is silent
        return [values.number(0, F32, shape) for shape in (y_shape, *[state_shape] * len(places))]
    if not (x.is_view and x.sources[0].strides[2] == F32.size):
        x = p.stored(x, values.c_order(3))
    initial = [_dense(call, call.tensor(place), state_shape) for place in places if call.has(place)]
    results = [values.dense(y_shape, F32, _SEQUENCE_ORDER)]
    results += [values.dense(state_shape, F32, values.c_order(3)) for _ in places]
    p.fill(RecurrentPlanner(layers, tuple(map(call.has, places))), results, x, *initial)
    return results


def _packed_layers(call: Call) -> tuple[Weights, ...]:
    """They are packed now, since a stage that a replay hands to Python cannot read the inputs."""
    assert call.node.layers
    inputs = {place: call.parameter(place) for place in _PARAMETERS if call.has(place)}
    layers = call.node.layers(lambda place: inputs[place].read() if place in inputs else None)
    for layer in layers:
        layer.tables(dispatch.target())
    for each in inputs.values():
        each.page_out()
    return tuple(layers)


def _dense(call: Call, state: Value, shape: Shape) -> Value:
    if state.shape != shape:
        raise ValueError(f"an initial state must have shape {shape}; got {state.shape}")
    order = values.c_order(3)
    wanted = values.dense(shape, F32, order).sources[0].strides
    is_dense = state.is_view and state.sources[0].strides == wanted
    return state if is_dense else call.program.stored(state, order)
