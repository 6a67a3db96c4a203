"""A layer of a user's own cell."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitgen.runtime.ops.rnn.cell_function import CellFunction, checked_cell
from jitgen.runtime.ops.rnn.layers import _Layer
from jitgen.runtime.ops.rnn.spec import Spec, make_spec


class Recurrent(_Layer):
    """A stack of a `jitgen.cell`, with GRU's other arguments, parameter names and methods."""

    __module__ = "jitgen"

    def __init__(
        self,
        cell: CellFunction,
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
        rng: np.random.Generator | int | None = None,
        dtype: DTypeLike = "float32",
        precision: str = "highest",
    ) -> None:
        spec = self._make_spec(
            cell=cell,
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            bidirectional=bidirectional,
            reverse=reverse,
            merge=merge,
            mix_directions=mix_directions,
            clip=clip,
            dtype=dtype,
            precision=precision,
        )
        self._start(spec, rng)

    def _make_spec(self, **arguments: Any) -> Spec:
        cell = checked_cell(arguments.pop("cell"))
        spec = make_spec(cell._graph, **arguments)
        return spec._replace(cell_options=(*spec.cell_options, ("cell", cell)))

    def _arguments(self) -> dict[str, Any]:
        return {"cell": dict(self._spec.cell_options)["cell"]} | super()._arguments()
