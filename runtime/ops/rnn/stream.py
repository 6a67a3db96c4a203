"""Running a layer a frame or a chunk at a time."""

from __future__ import annotations

import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import integer, real_array, writable
from jitgen.runtime.ops.rnn import inputs
from jitgen.runtime.ops.rnn.launches import chunk_layout

if TYPE_CHECKING:
    from jitgen.runtime.ops.rnn.layers import _Layer

_PICKLE_VERSION = 1
_REENTERED = (
    "this stream is in the middle of a step; a signal handler or callback may read its state, "
    "but not call, set or reset it"
)

_streams: weakref.WeakSet[Stream] = weakref.WeakSet()


class Stream:
    """`step(x_t)` advances the state by a frame or a chunk, with the layer's current weights.

    Threads that share a stream take turns. Make one with `layer.stream()`.
    """

    __module__ = "jitgen"  # so that a pickle names nothing private
    # `vars` holds only what the user has put there.
    __slots__ = ("__dict__", "__weakref__", "_layer", "_lock", "_states", "_stepping")

    def __init__(self, layer: _Layer, batch: int) -> None:
        spec = layer._spec
        if spec.bidirectional or spec.reverse:
            raise ValueError("a stream runs forward in time; this layer also reads later frames")
        layout = inputs.Layout(1, integer("batch", batch, 0), True, spec.batch_first)
        self._start(layer, inputs.fresh_states("state", spec, layout, None))

    def _start(self, layer: _Layer, states: list[Array]) -> None:
        self._layer, self._states = layer, states
        self._unlock()
        _streams.add(self)

    def _unlock(self) -> None:
        # Two steps at once would mix their states.
        self._lock, self._stepping = threading.RLock(), False

    def __call__(
        self,
        x: ArrayLike,
        attention: ArrayLike | None = None,
        *,
        rows: Any = None,
        out: Array | None = None,
    ) -> Array:
        """Advance by a frame `(batch, input_size)`, or by a chunk shaped like the layer's input.

        With a batch of one, its axis may be left out. `rows` picks the rows that `x` holds, by
        index, list or mask; the others keep their state.
        """
        launches = self._layer._launches
        if type(x) is not np.ndarray:
            x = real_array("x", x)
        if out is not None and type(out) is not np.ndarray:
            writable(out)
        picked = None if rows is None else self._picked(rows)
        if picked is not None and len(set(picked.tolist())) < len(picked):
            raise ValueError(f"rows must pick each row at most once; got {rows!r}")
        if attention is not None or launches.weights.spec.cell.attention:
            batch = self._layout.rows if picked is None else len(picked)
            attention = self._checked_attention(attention, x.shape, batch)
        with self._lock:
            if self._stepping:
                raise RuntimeError(_REENTERED)
            try:
                self._stepping = True
                states = self._states
                if picked is None and x.ndim < 3 and (x.ndim < 2 or len(x) == states[0].shape[1]):
                    return launches.step.run(x, attention, out, *states)  # type: ignore[no-any-return]
                # Copies, so that Ctrl-C in a long chunk leaves the state as it was.
                index = slice(None) if picked is None else picked
                advanced = [state[:, index].copy() for state in states]
                y: Array = launches.step.run(x, attention, out, *advanced)
                for state, new in zip(states, advanced):
                    state[:, index] = new
                return y
            finally:
                self._stepping = False

    def _picked(self, rows: Any) -> Array:
        batch = self._layout.rows
        try:
            return np.arange(batch)[rows].reshape(-1)  # type: ignore[no-any-return]
        except (IndexError, OverflowError, ValueError) as error:
            raise ValueError(f"rows must pick from {batch} rows: {error}") from None

    def _checked_attention(
        self, attention: ArrayLike | None, shape: tuple[int, ...], rows: int
    ) -> Array | None:
        spec = self._layer._spec
        layout = chunk_layout(spec, shape, rows)
        if attention is not None and layout.steps == 1:
            scores = real_array("attention", attention).reshape(-1)
            attention = inputs.shaped("attention", scores, (rows,)).reshape(layout.shape())
        checked = inputs.checked_attention(spec, layout, attention)
        return None if checked is None else layout.time_major(checked)

    @property
    def _layout(self) -> inputs.Layout:
        return inputs.Layout(1, self._states[0].shape[1], True, self._layer._spec.batch_first)

    @property
    def state(self) -> Any:
        """A float32 copy of the state or states, shaped like the layer's `h_n`. It can be set."""
        return self._layout.caller_states(
            self._layer._spec, self._copy_states(), np.dtype(np.float32)
        )

    @state.setter
    def state(self, value: inputs.States) -> None:
        weights = self._layer._launches.weights
        states = inputs.fresh_states("state", weights.spec, self._layout, value, weights.parameters)
        with self._lock:
            if self._stepping:
                raise RuntimeError(_REENTERED)
            self._states = states

    def reset(self, rows: Any = None) -> None:
        """Zero the state of all rows, or of those that an index, a list or a mask picks."""
        picked = self._picked(slice(None) if rows is None else rows)
        with self._lock:
            if self._stepping:
                raise RuntimeError(_REENTERED)
            for state in self._states:
                state[:, picked] = 0

    def _copy_states(self) -> list[Array]:
        with self._lock:
            return [state.copy() for state in self._states]

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, so that a pickle outlives changes to the internals."""
        return {
            "version": _PICKLE_VERSION,
            "layer": self._layer,
            "states": self._copy_states(),
            "attributes": dict(vars(self)),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            state = _upgraded(state)
        if state["version"] != _PICKLE_VERSION:
            raise ValueError(f"this stream has pickle version {state['version']}; upgrade jitgen")
        # A layer that holds its own stream is still blank now, so nothing is read from it.
        # The states are copied because a loader may hand over read-only or shared memory.
        self._start(state["layer"], [np.array(s, np.float32, order="C") for s in state["states"]])
        vars(self).update(state["attributes"])


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1, from the attributes that jitgen 0.1.0 pickled.

    Such a pickle also builds a `Spec`, `Cell`, `DType` and `Layout`, by module and name, from
    their fields at that time. Their values are ignored, but they must go on unpickling.
    """
    own = "_current", "_spec", "_layout", "_frame_shape", "_states", "_ready"
    return {
        "version": 1,
        "layer": state["_current"].__self__,
        "states": state["_states"],
        "attributes": {name: value for name, value in state.items() if name not in own},
    }


def _unlock_streams() -> None:
    """A forked child has none of the threads that were in a step."""
    for stream in _streams:
        stream._unlock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_streams)
