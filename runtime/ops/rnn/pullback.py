"""A forward pass that stores what its gradients need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.rnn import core, inputs, launches
from jitgen.runtime.ops.rnn.inputs import States
from jitgen.runtime.ops.rnn.weights import Weights


class Pullback:
    """`pullback(dy, d_h_n=None)` gives the gradients, any number of times.

    It holds its own weights and copies of its inputs, so nothing done later can change it.
    """

    def __init__(self, weights: Weights, layout: inputs.Layout, lengths: Array | None) -> None:
        self._weights, self._layout, self._lengths = weights, layout, lengths
        slots = layout.steps * layout.rows if lengths is None else int(lengths.sum())
        self._workspace_bytes = core.workspace_bytes(weights.spec, slots)
        self._workspace: Array | None = None
        self._replay: tuple[Any, ...] = ()

    def __call__(self, dy: ArrayLike | None, d_h_n: States = None) -> core.Gradients:
        workspace = self._workspace
        if workspace is None:
            workspace = arrays.take_scratch(self._workspace_bytes)
            x, hx, attention = self._replay
            _record(self._weights, x, hx, self._lengths, attention, workspace)
        result = core.backward(self._weights, workspace, self._layout, self._lengths, dy, d_h_n)
        if workspace is not self._workspace:
            arrays.return_scratch(workspace)
        return result

    def __del__(self, release: Callable[[Array], None] = arrays.return_scratch) -> None:
        if self._workspace is not None:
            release(self._workspace)

    def __reduce__(self) -> Any:
        raise TypeError("a pullback cannot be pickled or copied; call vjp again")


def vjp(
    weights: Weights,
    x: ArrayLike,
    hx: States,
    lengths: ArrayLike | None,
    attention: ArrayLike | None,
    recompute: bool,
) -> tuple[tuple[Array, Any], Pullback]:
    spec, x = weights.spec, real_array("x", x)
    core.check_trainable(spec)
    layout = inputs.layout_of(spec, x)
    lengths = inputs.checked_lengths(layout, lengths)
    pullback = Pullback(weights, layout, lengths)
    if recompute:
        outputs = core.forward(weights, x, hx, lengths, attention)
        states = layout.caller_states(
            spec, inputs.fresh_states("hx", spec, layout, hx), np.dtype("f4")
        )
        scores = None if attention is None else np.array(attention)
        pullback._replay = x.copy(), states, scores
        return outputs, pullback
    workspace = pullback._workspace = arrays.take_scratch(pullback._workspace_bytes)
    return _record(weights, x, hx, lengths, attention, workspace), pullback


def _record(
    weights: Weights, x: Array, hx: States, lengths: Array | None, attention: Any, workspace: Array
) -> Any:
    if lengths is None:
        return launches.record(weights, x, hx, attention, workspace)
    return core.forward(weights, x, hx, lengths, attention, workspace=workspace)
