"""The description of a stack of recurrent layers, and its parameters' names and shapes."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jitgen.dtypes import BF16, F16, F32, S8, U8, DType
from jitgen.kernels.rnn import cells
from jitgen.kernels.rnn.cell import Cell
from jitgen.kernels.rnn.config import CellConfig
from jitgen.runtime.machine import arrays
from jitgen.runtime.ops.checks import as_float, flag, integer

MAX_WIDTH = 2**16  # keeps every offset within a panel in an instruction's 32 bits
MAX_LAYERS = 1024


class Spec(NamedTuple):
    cell: CellConfig  # of the first layer
    layers: int = 1
    bias: bool = True
    batch_first: bool = False
    bidirectional: bool = False
    reverse: bool = False
    merge: str = "concat"
    mix_directions: bool = True
    activations: DType | None = None  # u8 or s8, with int8 weights
    quantized_output: bool = False
    cell_options: tuple[tuple[str, Any], ...] = ()  # the checked arguments that chose the cell
    quantized_state: bool = False  # whether h_n's first part has the activations' type

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def outputs(self) -> int:
        return self.cell.outputs * (self.directions if self.merge == "concat" else 1)

    @property
    def state_widths(self) -> tuple[int, ...]:
        return self.cell.state_widths

    def cell_of(self, layer: int) -> CellConfig:
        inputs = self.outputs if self.mix_directions else self.cell.outputs
        return self.cell._replace(inputs=inputs) if layer else self.cell

    def merges_after(self, layer: int) -> bool:
        return self.mix_directions or layer == self.layers - 1

    def sums_after(self, layer: int) -> bool:
        return self.bidirectional and self.merge == "sum" and self.merges_after(layer)

    def runs_backward(self, direction: int) -> bool:
        return self.reverse or direction == 1

    @lru_cache(maxsize=256)  # noqa: B019
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """In PyTorch's order."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(self.layers):
            cell = self.cell_of(layer)
            gates = cell.gates * cell.units
            own: dict[str, tuple[int, ...]] = {
                "weight_ih": (gates, cell.inputs),
                "weight_hh": (gates, cell.outputs),
            }
            if self.bias:
                own |= {"bias_ih": (gates,), "bias_hh": (gates,)}
            if cell.projection:
                own["weight_hr"] = (cell.projection, cell.units)
            if cell.graph.diagonals:
                own["weight_ch"] = (cell.graph.diagonals * cell.units,)
            for direction in range(self.directions):
                shapes |= {name + suffix(layer, direction): shape for name, shape in own.items()}
        return shapes


def suffix(layer: int, direction: int) -> str:
    return f"_l{layer}_reverse" if direction else f"_l{layer}"


def make_spec(
    kind: str | Callable[[float | None], Cell],
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bias: bool = True,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    mix_directions: bool = True,
    clip: float | None = None,
    dtype: object = "float32",
    precision: str = "highest",
    nonlinearity: str = "tanh",
    negative_slope: float = 0.0,
    proj_size: int = 0,
    peephole: bool = False,
    linear_before_reset: bool = True,
    convention: str = "onednn",
) -> Spec:
    """Check a layer's arguments.

    `kind` is "rnn", "lstm", "gru", "augru", or a function from the checked `clip` to a cell.
    """
    if flag("reverse", reverse) & flag("bidirectional", bidirectional):
        raise ValueError("reverse=True runs one direction; it cannot go with bidirectional=True")
    clip = checked_clip(clip)
    if _number("negative_slope", negative_slope) and nonlinearity != "relu":
        raise ValueError(f"negative_slope needs nonlinearity='relu'; got {nonlinearity!r}")
    options: dict[str, Any] = {
        "convention": _choice("convention", convention, ("onednn", "dien")),
        "proj_size": integer("proj_size", proj_size, 0, MAX_WIDTH),
        "peephole": flag("peephole", peephole),
        "linear_before_reset": flag("linear_before_reset", linear_before_reset),
        "nonlinearity": _choice("nonlinearity", nonlinearity, ("tanh", "relu", "sigmoid")),
        "negative_slope": float(negative_slope),
        "clip": clip,
    }
    cell = CellConfig(
        _built_in(kind, options) if isinstance(kind, str) else kind(options["clip"]),
        integer("input_size", input_size, 1, MAX_WIDTH),
        integer("hidden_size", hidden_size, 1, MAX_WIDTH),
        options["proj_size"],
        type_named("dtype", dtype, (F32, BF16, F16, S8)),
        checked_precision(precision),
    )
    return Spec(
        cell,
        integer("num_layers", num_layers, 1, MAX_LAYERS),
        flag("bias", bias),
        flag("batch_first", batch_first),
        bool(bidirectional),
        bool(reverse),
        _choice("merge", merge, ("concat", "sum")),
        flag("mix_directions", mix_directions),
        U8 if cell.weights == S8 else None,
        cell_options=tuple(options.items()),
    )


def checked_clip(clip: float | None) -> float | None:
    if clip is not None and not _number("clip", clip) > 0:
        raise ValueError(f"clip must be positive, or None; got {clip!r}")
    return None if clip is None else float(clip)


def _built_in(kind: str, options: Mapping[str, Any]) -> Cell:
    if kind == "rnn":
        return cells.rnn(options["nonlinearity"], options["negative_slope"], options["clip"])
    if kind == "lstm":
        return cells.lstm(options["proj_size"] > 0, options["peephole"], options["clip"])
    attention = options["convention"] if kind == "augru" else None
    return cells.gru(options["linear_before_reset"], attention, options["clip"])


def checked_precision(precision: str) -> str:
    return _choice("precision", precision, ("highest", "high"))


def type_named(name: str, value: Any, allowed: Sequence[DType]) -> DType:
    try:
        text = arrays.understood_dtype(value).name
    except (TypeError, ValueError):
        text = repr(value)
    names = [dtype.numpy_name for dtype in allowed]
    return allowed[names.index(_choice(name, text, names))]


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not abs(as_float(value)) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32; got {value!r}")
    return float(value)


def _choice(name: str, value: str, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")
    return value
