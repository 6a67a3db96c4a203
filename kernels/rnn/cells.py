"""The built-in cells. Gates are in PyTorch's order, and their gradients are derived."""

from collections.abc import Callable
from functools import lru_cache

from jitgen.expr import ops
from jitgen.expr.graph import Node
from jitgen.expr.ops import gate_sigmoid, gate_tanh
from jitgen.kernels.rnn.cell import ATTENTION, Cell, H, diagonal, product, state, uh, wx

Activation = Callable[[Node], Node]


def _clipped(z: Node, bound: float | None) -> Node:
    return z if bound is None else ops.clip(z, -bound, bound)


@lru_cache
def rnn(nonlinearity: str = "tanh", negative_slope: float = 0.0, clip: float | None = None) -> Cell:
    if nonlinearity == "relu":
        return elman(lambda z: ops.relu(z, negative_slope), clip)
    return elman({"tanh": gate_tanh, "sigmoid": gate_sigmoid}[nonlinearity], clip)


def elman(activation: Activation, clip: float | None = None) -> Cell:
    return Cell("rnn", 1, [activation(_clipped(wx(0) + uh(0), clip))])


@lru_cache
def lstm(
    projected: bool = False,
    peephole: bool = False,
    clip: float | None = None,
    activations: tuple[Activation, ...] = (gate_sigmoid, gate_tanh, gate_tanh),
    coupled: bool = False,
) -> Cell:
    """A `coupled` cell forgets as much as it lets in, and reads no forget gate."""
    of_gate, of_candidate, of_memory = activations

    def gate(index: int, peephole_index: int, c: Node) -> Node:
        z = wx(index) + uh(index)
        return of_gate(_clipped(z + diagonal(peephole_index) * c if peephole else z, clip))

    c = state(1)
    i, g = gate(0, 0, c), of_candidate(_clipped(wx(2) + uh(2), clip))
    f = 1 - i if coupled else gate(1, 1, c)
    c = i * g + f * c
    h = gate(3, 2, c) * of_memory(c)
    return Cell("lstm", 4, [product("projection", 0, h) if projected else h, c], 3 * peephole)


@lru_cache
def gru(
    linear_before_reset: bool = True,
    attention: str | None = None,
    clip: float | None = None,
    activations: tuple[Activation, ...] = (gate_sigmoid, gate_tanh),
) -> Cell:
    """With `attention`, an AUGRU in the "onednn" or the "dien" convention."""
    of_gate, of_candidate = activations
    r, u = (of_gate(_clipped(wx(gate) + uh(gate), clip)) for gate in (0, 1))
    reset = r * uh(2) if linear_before_reset else product("candidate", 2, r * H)
    o = of_candidate(_clipped(wx(2) + reset, clip))
    if attention:
        u = (1 - ATTENTION) * u if attention == "onednn" else 1 - ATTENTION * u
    # In this form a closed gate keeps the state exactly, and only one operation waits for `o`.
    return Cell("augru" if attention else "gru", 3, [u * H + (1 - u) * o])
