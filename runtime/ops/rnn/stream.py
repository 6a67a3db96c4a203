"""Running a layer one frame at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.dispatch import target
from jitgen.runtime.machine.threads import chosen
from jitgen.runtime.ops.checks import integer, real_array
from jitgen.runtime.ops.rnn import core, inputs
from jitgen.runtime.ops.rnn.shortcut import Shortcuts

# The kind of call seen last, and a function that repeats it.
_NOT_READY: tuple[object, Any] = None, None


class Stream:
    """`step(x_t)` advances the state by one frame, with the layer's current weights.

    A stream belongs to one thread at a time.
    """

    def __init__(self, current: Callable[[], Shortcuts], batch: int) -> None:
        spec = current().weights.spec
        if spec.bidirectional or spec.reverse:
            raise ValueError("a stream runs forward in time; this layer also reads later frames")
        self._current, self._spec = current, spec
        rows = integer("batch", batch, 0)
        self._layout = inputs.Layout(1, rows, batched=True, batch_first=spec.batch_first)
        self._frame_shape = rows, spec.cell.inputs
        self._states = inputs.fresh_states("state", spec, self._layout, None)
        self._ready = _NOT_READY

    def __call__(self, x: ArrayLike, attention: ArrayLike | None = None) -> Array:
        """One frame `(batch, input_size)`; with a batch of one, `(input_size,)` too."""
        if type(x) is np.ndarray and attention is None:
            situation, advance = self._ready
            if situation == (x.shape, x.dtype, self._current(), target(), chosen()):
                y: Array = advance(x)
                return y
        frame = real_array("x", x)
        if self._frame_shape not in (frame.shape, (1, *frame.shape)):
            raise ValueError(f"x must have shape {self._frame_shape}; got {frame.shape}")
        shortcuts, states = self._current(), self._states
        source, result = inputs.sequence_types(shortcuts.weights.spec, frame.dtype)
        if attention is None and source.is_float:
            own = arrays.empty(frame.shape, np.float32)
            if shortcut := shortcuts.find(own, as_frame=True):
                advance = shortcut.bound(own, states, arrays.NUMPY_TYPES[result])
                self._ready = (frame.shape, frame.dtype, shortcuts, target(), chosen()), advance
                return advance(frame)
        layout = self._layout
        if attention is not None:
            attention = real_array("attention", attention)
            attention = inputs.shaped("attention", attention.reshape(-1), (layout.rows,))
            attention = attention.reshape(layout.shape())
        sequence = frame.reshape(layout.shape(frame.shape[-1]))
        hx = states if len(states) > 1 else states[0]
        y, final = core.forward(shortcuts.weights, sequence, hx, None, attention, exact_states=True)
        self._hold(list(final) if len(states) > 1 else [final])
        return y.reshape(*frame.shape[:-1], y.shape[-1])

    @property
    def state(self) -> Any:
        """A float32 copy of `h`, or of `(h, c)`, shaped like the layer's `h_n`. It can be set."""
        return self._layout.caller_states([s.copy() for s in self._states], np.dtype(np.float32))

    @state.setter
    def state(self, value: inputs.States) -> None:
        self._hold(inputs.fresh_states("state", self._spec, self._layout, value))

    def _hold(self, states: list[Array]) -> None:
        for own, state in zip(self._states, states, strict=True):
            own[...] = state  # in place, as a bound shortcut has its address

    def __getstate__(self) -> dict[str, Any]:
        states = [state.copy() for state in self._states]
        return vars(self) | {"_states": states, "_ready": _NOT_READY}

    def reset(self, rows: Any = None) -> None:
        """Zero the state of all rows, or of those that an index, a list or a mask picks."""
        try:
            chosen = np.arange(self._layout.rows)[slice(None) if rows is None else rows]
        except (IndexError, OverflowError, ValueError) as error:
            raise ValueError(f"rows must pick from {self._layout.rows} rows: {error}") from None
        for state in self._states:
            state[:, chosen] = 0
