"""The cells' backward equations, for one vector of units of one row."""

from collections.abc import Callable
from typing import Protocol

from jitgen.kernels.rnn.cell import Cell
from jitgen.kernels.rnn.gru_gradients import blend_gradients, reset_gradients
from jitgen.simd.maths.activations import sigmoid_slope, tanh_slope
from jitgen.simd.vectors import Lanewise, Vec


class BackStep(Protocol):
    """What a derivative reads and writes."""

    cell: Cell

    def kept(self, field: str, gate: int = 0) -> Vec:
        """A value of the forward pass."""

    def d_output(self) -> Vec:
        """The gradient of this step's h: from the output, and from the next step."""

    def carried(self, name: str) -> Vec:
        """The gradient so far of "h" or "c", or of the operand of "candidate" or "projection"."""

    def carry(self, name: str, value: Lanewise) -> None:
        """Replace that gradient. The hidden product then adds its part to "h"."""

    def unclipped(self, gate: int, d_z: Vec) -> Vec:
        """The gradient, or zero where the gate was clipped."""

    def delta(self, product: str, gate: int, value: Vec) -> None:
        """Store the gradient of a product's result."""

    def peephole(self, index: int) -> Vec: ...

    def add_d_peephole(self, index: int, d_z: Vec, c: Vec) -> None: ...

    def attention(self) -> Vec | None: ...

    def add_d_attention(self, terms: Vec) -> None: ...


def derivatives(cell: Cell) -> list[Callable[[BackStep], None]]:
    """What precedes each transposed product of a step, last product first."""
    if cell.kind == "rnn":
        return [_rnn]
    if cell.kind == "lstm":
        return [_project, _lstm] if cell.projection else [_lstm]
    return [_gru_candidate, _gru_reset] if cell.resets_first else [_linear_before_reset_gru]


def _gate_delta(s: BackStep, gate: int, d_z: Vec) -> Vec:
    d_z = s.unclipped(gate, d_z)
    s.delta("input", gate, d_z)
    return d_z


def _rnn(s: BackStep) -> None:
    dh = s.d_output()
    if s.cell.nonlinearity == "relu":
        d_z = dh.v.where(s.kept("preactivations") > 0, dh, dh * s.cell.negative_slope)
    else:
        slope = tanh_slope if s.cell.nonlinearity == "tanh" else sigmoid_slope
        d_z = dh * slope(s.kept("gates"))
    _gate_delta(s, 0, d_z)
    s.carry("h", 0)


def _project(s: BackStep) -> None:
    s.delta("projection", 0, s.d_output())
    s.carry("h", 0)


def _lstm(s: BackStep) -> None:
    if s.cell.projection:
        dh = s.carried("projection")
    else:
        dh = s.d_output()
        s.carry("h", 0)
    o, tanh_c = s.kept("gates", 3), s.kept("tanh_c")
    d_o = _gate_delta(s, 3, dh * tanh_c * sigmoid_slope(o))
    dc = dh.v.fma(dh * o, tanh_slope(tanh_c), s.carried("c"))
    i, f, g, c_prev = s.kept("gates", 0), s.kept("gates", 1), s.kept("gates", 2), s.kept("c_prev")
    if s.cell.peephole:
        dc.add_product(d_o, s.peephole(2))
        s.add_d_peephole(2, d_o, f.v.fma(f, c_prev, i * g))
    d_i = _gate_delta(s, 0, dc * g * sigmoid_slope(i))
    d_f = _gate_delta(s, 1, dc * c_prev * sigmoid_slope(f))
    _gate_delta(s, 2, dc * i * tanh_slope(g))
    dc_prev = dc * f
    if s.cell.peephole:
        for index, d_z in enumerate((d_i, d_f)):
            dc_prev.add_product(d_z, s.peephole(index))
            s.add_d_peephole(index, d_z, c_prev)
    s.carry("c", dc_prev)


def _blend(s: BackStep) -> tuple[Vec, Vec]:
    u, o, dien = s.kept("gates", 1), s.kept("gates", 2), s.cell.attention == "dien"
    d = blend_gradients(s.d_output(), u, o, s.kept("hidden"), s.attention(), dien=dien)
    if d.attention is not None:
        s.add_d_attention(d.attention)
    s.carry("h", d.h_prev)
    return _gate_delta(s, 1, d.z_u), _gate_delta(s, 2, d.z_o)


def _linear_before_reset_gru(s: BackStep) -> None:
    d_u, d_o = _blend(s)
    d_r, d_grid = reset_gradients(d_o, s.kept("gates", 0), s.kept("grid"))
    for gate, d_z in enumerate((_gate_delta(s, 0, d_r), d_u, d_grid)):
        s.delta("hidden", gate, d_z)


def _gru_candidate(s: BackStep) -> None:
    _blend(s)


def _gru_reset(s: BackStep) -> None:
    d_r, dh = reset_gradients(s.carried("candidate"), s.kept("gates", 0), s.kept("hidden"))
    _gate_delta(s, 0, d_r)
    s.carry("h", s.carried("h") + dh)
