"""The built-in cells. Gates are in PyTorch's order, and their gradients are derived."""

from functools import lru_cache

from jitgen.expr import ops
from jitgen.expr.graph import Node
from jitgen.expr.ops import gate_sigmoid, gate_tanh
from jitgen.kernels.rnn.cell import ATTENTION, Cell, H, diagonal, product, state, uh, wx


def _clipped(z: Node, bound: float | None) -> Node:
    return z if bound is None else ops.clip(z, -bound, bound)


@lru_cache
def rnn(nonlinearity: str = "tanh", negative_slope: float = 0.0, clip: float | None = None) -> Cell:
    z = _clipped(wx(0) + uh(0), clip)
    h = {"tanh": gate_tanh(z), "sigmoid": gate_sigmoid(z), "relu": ops.relu(z, negative_slope)}
    return Cell("rnn", 1, [h[nonlinearity]])


@lru_cache
def lstm(projected: bool = False, peephole: bool = False, clip: float | None = None) -> Cell:
    def gate(index: int, peephole_index: int, c: Node) -> Node:
        z = wx(index) + uh(index)
        return gate_sigmoid(_clipped(z + diagonal(peephole_index) * c if peephole else z, clip))

    c = state(1)
    i, f, g = gate(0, 0, c), gate(1, 1, c), gate_tanh(_clipped(wx(2) + uh(2), clip))
    c = i * g + f * c
    h = gate(3, 2, c) * gate_tanh(c)
    return Cell("lstm", 4, [product("projection", 0, h) if projected else h, c], 3 * peephole)


@lru_cache
def gru(
    linear_before_reset: bool = True, attention: str | None = None, clip: float | None = None
) -> Cell:
    """With `attention`, an AUGRU in the "onednn" or the "dien" convention."""
    r, u = (gate_sigmoid(_clipped(wx(gate) + uh(gate), clip)) for gate in (0, 1))
    reset = r * uh(2) if linear_before_reset else product("candidate", 2, r * H)
    o = gate_tanh(_clipped(wx(2) + reset, clip))
    if attention:
        u = (1 - ATTENTION) * u if attention == "onednn" else 1 - ATTENTION * u
    # In this form a closed gate keeps the state exactly, and only one operation waits for `o`.
    return Cell("augru" if attention else "gru", 3, [u * H + (1 - u) * o])
