"""RNN, GRU and LSTM nodes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from jitgen.interop.onnx.activations import activations_of
from jitgen.interop.onnx.nodes import FLOATS, NOT_WORTH_IT, Array, NodeInfo, Unsupported
from jitgen.runtime.ops.ort.cells import NodeCell
from jitgen.runtime.ops.ort.custom_op import computed_type
from jitgen.runtime.ops.ort.operators.calls import ReadInput
from jitgen.runtime.ops.ort.recurrent import plan_recurrent
from jitgen.runtime.ops.ort.tensors import NodeTensors, running
from jitgen.runtime.ops.rnn import core
from jitgen.runtime.ops.rnn.spec import Spec, make_spec, suffix
from jitgen.runtime.ops.rnn.weights import Weights

_X, _W, _R, _B, _LENGTHS, _H, _C, _P = range(8)
# Where ONNX keeps each of jitgen's gates: it orders a GRU's z, r, h and an LSTM's i, o, f, c.
_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}
_PEEPHOLES = [0, 2, 1]
_ATTRIBUTES = {
    "activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size",
    "layout", "output_sequence",
}  # fmt: skip
_OWN_ATTRIBUTES = {"RNN": [], "GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}
_LEAST_PRODUCTS = 2**25  # for a call that must enter Python


class _Place(NamedTuple):
    position: int  # among the node's inputs
    part: Any  # an index into that input
    order: list[int]  # of the equal blocks of that part's first axis


class _NodeParameters(Mapping[str, Array]):
    """Made from the running node's inputs when asked for, so that only packed copies are kept."""

    def __init__(self, read: ReadInput, places: dict[str, _Place]) -> None:
        self._read, self._places = read, places

    def __getitem__(self, name: str) -> Array:
        position, part, order = self._places[name]
        array: Array = self._read(position)[part]
        return array.reshape(len(order), -1)[order].reshape(array.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class RecurrentOperator:
    only_on_jitgen = False

    def __init__(self, node: NodeInfo) -> None:
        node.require(FLOATS, {*_ATTRIBUTES, *_OWN_ATTRIBUTES[node.op_type]})
        direction = node.choice("direction", "forward", "reverse", "bidirectional")
        clip = node.attributes.get("clip")
        if clip is not None and not clip > 0:
            raise Unsupported(f"clip={clip}")
        self._kind = node.op_type
        self._units = node.attributes.get("hidden_size")
        self._directions = 2 if direction == "bidirectional" else 1
        self._reverse = direction == "reverse"
        coupled = bool(node.choice("input_forget", 0, 1))
        linear_before_reset = bool(node.attributes.get("linear_before_reset", 0))
        self._cells = [
            NodeCell(node.op_type, activations, coupled, linear_before_reset)
            for activations in dict.fromkeys(activations_of(node, self._directions))
        ]
        self._batch_first = bool(node.choice("layout", 0, 1))
        self._options: dict[str, Any] = {
            "batch_first": self._batch_first,
            "clip": None if clip == np.inf else clip,
            "precision": node.precision,
        }
        self._constant = node.constant(_W, _R, _B, _P)
        self._layers: list[Weights] = []
        # With layout=1, two directions' states are not in the kernels' order.
        self._launches = (
            self._constant
            and node.inputs[_LENGTHS] is None
            and computed_type(node.element) == TensorProto.FLOAT
            and not (self._batch_first and self._directions == 2)
        )
        self._check_sizes(node)
        self.reason_to_leave = self._reason_to_leave(node)

    def _check_sizes(self, node: NodeInfo) -> None:
        widths = node.input(_W).size(2), node.input(_X).size(2), 1
        units = self._units, node.input(_R).size(2), 1
        width, count = (next(n for n in sizes if n is not None) for sizes in (widths, units))
        try:
            self._specs(width, count)
        except (TypeError, ValueError) as error:
            raise Unsupported(error) from None

    def _reason_to_leave(self, node: NodeInfo) -> str | None:
        if not self._constant:
            return "its weights may change, so they would be packed in every run"
        return None if self._launches or _products(node) >= _LEAST_PRODUCTS else NOT_WORTH_IT

    def __call__(self, tensors: NodeTensors) -> None:
        x, lengths, h, c = map(tensors.input, (_X, _LENGTHS, _H, _C))
        layers = self._layers_from(lambda position: running.get().input(position))
        if x.ndim != 3:
            raise ValueError(f"X must have three axes; got shape {x.shape}")
        count = layers[0].spec.cell.states
        if self._launches:
            tensors.launch(partial(plan_recurrent, layers), (_X, _H, _C)[: 1 + count])
            return
        if self._batch_first:
            h, c = (None if state is None else state.swapaxes(0, 1) for state in (h, c))
        y, *states = _forward(layers, x, [h, c][:count], lengths)
        if not y.size or (lengths is not None and not lengths.all()):
            for state in states:  # of an empty sequence: as in ONNX Runtime; the standard is silent
                state[:, lengths == 0 if y.size else slice(None)] = 0
        y = y.reshape(*y.shape[:2], self._directions, states[0].shape[2])
        if self._batch_first:
            results = [y, *[state.swapaxes(0, 1) for state in states]]
        else:
            results = [y.swapaxes(1, 2), *states]
        for position, values in enumerate(results):
            if (output := tensors.output(position, values.shape)) is not None:
                output[...] = values

    def in_region(self) -> Callable[[ReadInput], list[Weights]]:
        """What gives a region the node's layers. Raises `Unsupported`."""
        if not self._launches:
            raise Unsupported("in a region, as its runs need Python")
        return self._layers_from

    def _layers_from(self, read: ReadInput) -> list[Weights]:
        if self._layers:
            return self._layers
        w, r, bias, peephole = map(read, (_W, _R, _B, _P))
        if w.ndim != 3 or r.ndim != 3:
            raise ValueError(f"W and R must have three axes; got shapes {w.shape} and {r.shape}")
        gates, units = _GATES[self._kind], self._units or r.shape[2]
        rows = len(gates) * units
        for name, array, shape in (
            ("W", w, (self._directions, rows, w.shape[2])),
            ("R", r, (self._directions, rows, units)),
            ("B", bias, (self._directions, 2 * rows)),
            ("P", peephole, (self._directions, 3 * units)),
        ):
            if array is not None and array.shape != shape:
                raise ValueError(f"{name} must have shape {shape}; got {array.shape}")
        layers = []
        specs = self._specs(w.shape[2], units, bias is not None, peephole is not None, w.dtype)
        for first, spec in enumerate(specs):
            places: dict[str, _Place] = {}
            for direction in range(first, first + spec.directions):
                own = {
                    "weight_ih": _Place(_W, direction, gates),
                    "weight_hh": _Place(_R, direction, gates),
                }
                if bias is not None:
                    own["bias_ih"] = _Place(_B, np.s_[direction, :rows], gates)
                    own["bias_hh"] = _Place(_B, np.s_[direction, rows:], gates)
                if peephole is not None:
                    own["weight_ch"] = _Place(_P, direction, _PEEPHOLES)
                places |= {name + suffix(0, direction - first): own[name] for name in own}
            layers.append(Weights(spec, _NodeParameters(read, places), reused=self._constant))
        if self._constant:
            self._layers = layers
        return layers

    def _specs(
        self,
        inputs: int,
        units: int,
        bias: bool = False,
        peephole: bool = False,
        dtype: object = "float32",
    ) -> list[Spec]:
        """One layer, or one for each direction if their activations differ."""
        return [
            make_spec(
                partial(cell.graph, peephole),
                inputs,
                units,
                bias=bias,
                bidirectional=len(self._cells) < self._directions,
                reverse=self._reverse or direction == 1,
                dtype=dtype,
                **self._options,
            )
            for direction, cell in enumerate(self._cells)
        ]


def _forward(
    layers: list[Weights], x: Array, initial: list[Array | None], lengths: Array | None
) -> list[Array]:
    """The output, and then each final state."""
    if len(layers) == 1:
        y, final = core.forward(layers[0], x, initial if initial[1:] else initial[0], lengths)
        return [y, *final] if initial[1:] else [y, final]
    halves = [[None] * 2 if state is None else np.array_split(state, 2) for state in initial]
    ys, *finals = zip(*[_forward([one], x, own, lengths) for one, *own in zip(layers, *halves)])
    return [np.concatenate(ys, -1), *map(np.concatenate, finals)]


def _products(node: NodeInfo) -> float:
    """The multiply-adds of a run."""
    x, w, r = map(node.input, (_X, _W, _R))
    return x.likely_size(slice(2)) * (w.likely_size() + r.likely_size())
