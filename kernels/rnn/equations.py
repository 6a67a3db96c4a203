"""The cells' forward equations, for one vector of units of one row."""

from collections.abc import Callable
from typing import Protocol

from jitgen.kernels.rnn.cell import Cell
from jitgen.simd.maths.activations import gate_sigmoid, relu, tanh
from jitgen.simd.vectors import Vec

Activation = Callable[[Vec], Vec]


class Step(Protocol):
    """What an equation reads and writes."""

    cell: Cell

    def sums(self, product: str, gate: int = 0) -> Vec:
        """A product's results with their bias."""

    def state(self, name: str) -> Vec:
        """The previous "h" or "c"."""

    def peephole(self, index: int) -> Vec: ...

    def attention(self) -> Vec: ...

    def activate(self, gate: int, z: Vec, activation: Activation) -> Vec:
        """Clip and activate a gate, and keep it for the backward pass."""

    def keep(self, field: str, value: Vec) -> None:
        """Keep a value for the backward pass."""

    def hand_on(self, gate: int, value: Vec) -> None:
        """Leave a gate for the step's second half, which reads it as `sums("hidden", gate)`."""

    def feed(self, product: str, value: Vec) -> None:
        """Give a later product its operand."""

    def set_cell_state(self, c: Vec) -> None: ...

    def output(self, h: Vec) -> None: ...

    def together(self, *chains: Callable[[], Vec]) -> list[Vec]:
        """Compute independent values, with their instructions interleaved."""


def equations(cell: Cell) -> list[Callable[[Step], None]]:
    """What follows each product of a step."""
    if cell.kind == "rnn":
        return [_rnn]
    if cell.kind == "lstm":
        return [_lstm, _project] if cell.projection else [_lstm]
    return [_gru_gates, _gru_candidate] if cell.resets_first else [_linear_before_reset_gru]


def _z(s: Step, gate: int) -> Vec:
    return s.sums("input", gate) + s.sums("hidden", gate)


def _rnn(s: Step) -> None:
    activations: dict[str, Activation] = {
        "tanh": tanh,
        "sigmoid": gate_sigmoid,
        "relu": lambda z: relu(z, s.cell.negative_slope),
    }
    s.output(s.activate(0, _z(s, 0), activations[s.cell.nonlinearity]))


def _lstm(s: Step) -> None:
    def gate(index: int, peephole: int, c: Vec) -> Vec:
        z = _z(s, index)
        if s.cell.peephole:
            z.add_product(s.peephole(peephole), c)
        return s.activate(index, z, gate_sigmoid)

    c_prev = s.state("c")
    i, f, g = s.together(
        lambda: gate(0, 0, c_prev),
        lambda: gate(1, 1, c_prev),
        lambda: s.activate(2, _z(s, 2), tanh),
    )
    c = f.v.fma(f, c_prev, i * g)
    o, tanh_c = s.together(lambda: gate(3, 2, c), lambda: tanh(c))
    s.keep("c_prev", c_prev)
    s.keep("tanh_c", tanh_c)
    s.set_cell_state(c)
    if s.cell.projection:
        s.feed("projection", o * tanh_c)
    else:
        s.output(o * tanh_c)


def _project(s: Step) -> None:
    s.output(s.sums("projection"))


def _reset_and_update(s: Step) -> list[Vec]:
    return s.together(
        lambda: s.activate(0, _z(s, 0), gate_sigmoid), lambda: s.activate(1, _z(s, 1), gate_sigmoid)
    )


def _linear_before_reset_gru(s: Step) -> None:
    r, u = _reset_and_update(s)
    grid = s.sums("hidden", 2)
    s.keep("grid", grid)
    _blend(s, u, s.activate(2, r.v.fma(r, grid, s.sums("input", 2)), tanh))


def _gru_gates(s: Step) -> None:
    r, u = _reset_and_update(s)
    s.feed("candidate", r * s.state("h"))
    s.hand_on(1, u)


def _gru_candidate(s: Step) -> None:
    o = s.activate(2, s.sums("input", 2) + s.sums("candidate"), tanh)
    _blend(s, s.sums("hidden", 1), o)


def _blend(s: Step, u: Vec, o: Vec) -> None:
    if s.cell.attention == "onednn":
        u = (1 - s.attention()) * u
    elif s.cell.attention == "dien":
        u = 1 - s.attention() * u
    # In this form a closed gate keeps the state exactly, and only one operation waits for `o`.
    s.output(u.v.fma(1 - u, o, u * s.state("h")))
