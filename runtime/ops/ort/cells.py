"""The cell of an RNN, GRU or LSTM node, for any of the standard's activations."""

from collections.abc import Callable
from typing import NamedTuple

from jitgen.expr import ops
from jitgen.expr.graph import Node
from jitgen.expr.post_ops import ELTWISE
from jitgen.kernels.rnn import cells
from jitgen.kernels.rnn.cell import Cell

_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "affine": ELTWISE["linear"],
    "elu": ELTWISE["elu"],
    "hardsigmoid": ELTWISE["hardsigmoid"],
    "leakyrelu": ELTWISE["relu"],
    "relu": ELTWISE["relu"],
    "scaledtanh": lambda x, alpha, beta: alpha * ops.gate_tanh(beta * x),
    "sigmoid": ops.gate_sigmoid,
    "softplus": ELTWISE["soft_relu"],
    "softsign": lambda x: x / (1 + abs(x)),
    "tanh": ops.gate_tanh,
    "thresholdedrelu": lambda x, alpha: ops.where(x > alpha, x, 0),
}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...]  # its alpha and its beta, as far as it has them

    def __call__(self, x: Node) -> Node:
        return _FUNCTIONS[self.name](x, *self.parameters)


class NodeCell(NamedTuple):
    """Of one direction."""

    op_type: str
    activations: tuple[Activation, ...]
    input_forget: bool
    linear_before_reset: bool

    def graph(self, peephole: bool, clip: float | None) -> Cell:
        if self.op_type == "LSTM":
            return cells.lstm(False, peephole, clip, self.activations, self.input_forget)
        if self.op_type == "GRU":
            return cells.gru(self.linear_before_reset, None, clip, self.activations)
        return cells.elman(self.activations[0].__call__, clip)
