"""Running a convolution a chunk at a time along its first spatial axis, which is time.

A stream keeps the inputs that later outputs still need. It cannot keep partial sums instead, since
post-ops need whole ones.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import real_array
from jitgen.runtime.ops.post_ops import Accumulate, operands_of

if TYPE_CHECKING:
    from jitgen.runtime.ops.conv.layers import _Layer

_PICKLE_VERSION = 1


class _Progress(NamedTuple):
    kept: Array | None = None  # the latest inputs
    inputs: int = 0  # taken so far
    outputs: int = 0  # given so far


class _Timing(NamedTuple):
    """How a layer's outputs follow from its inputs, along time."""

    transposed: bool
    stride: int
    span: int  # of the dilated kernel
    before: int  # the padding, which a transposed layer crops
    after: int
    extra: int  # `output_padding`

    @property
    def held_back(self) -> int:
        """What a transposed layer crops at the end, so that no later input reaches the rest."""
        return max(self.after, self.span + self.extra - self.stride)

    def outputs(self, inputs: int, after: int) -> int:
        """Of so many inputs, with this padding at the end."""
        if not inputs:
            return 0
        if self.transposed:
            whole = (inputs - 1) * self.stride + self.span + self.extra
            return max(0, whole - self.before - after)
        return max(0, (self.before + inputs - self.span) // self.stride + 1)

    def first_input(self, output: int, inputs: int) -> int:
        """The earliest that this output and the later ones need. Padding counts as negative."""
        if self.transposed:
            position = output + self.before
            reaching = -((self.span - 1 - position) // self.stride)
            # No input reaches the output padding, but the layer needs one to give it.
            return min(reaching, position // self.stride, inputs - 1)
        return output * self.stride - self.before


class ConvStream:
    """`step(x)` takes the next stretch of a signal, and gives the outputs that it completes.

    Threads that share a stream take turns. Make one with `layer.stream()`.
    """

    __module__ = "jitgen"  # so that a pickle names nothing private

    def __init__(self, layer: _Layer) -> None:
        spec, options = layer._spec, layer._spec.options
        span = (spec.weight_shape[2] - 1) * options.dilation[0] + 1
        self._layer, self._axis = layer, -spec.rank - spec.channels_last
        self._timing = _Timing(
            spec.transposed, options.stride[0], span, *options.padding[0], options.output_padding[0]
        )
        if not spec.transposed and (self._timing.after or spec.padding_mode != "zeros"):
            raise ValueError(
                "a stream's first axis may be padded only before the signal, with zeros; this "
                f"layer has padding {options.padding[0]} in mode {spec.padding_mode!r}"
            )
        for op in (*layer._pre_ops, *layer._post_ops):
            shapes = [each.shape for each in operands_of([op]) if each.ndim >= -self._axis]
            if isinstance(op, Accumulate) or any(shape[self._axis] > 1 for shape in shapes):
                raise ValueError(f"a stream's ops must be the same at every time; got {op!r}")
        self._padded: dict[tuple[int, int], _Layer] = {}
        self._progress, self._lock = _Progress(), threading.RLock()

    def __call__(self, x: ArrayLike, *, residual: ArrayLike | None = None) -> Array:
        """`x` is laid out as for the layer, and may be empty. `residual` is like the result."""
        chunk = real_array("x", x)
        if chunk.ndim not in (self._layer._spec.rank + 1, self._layer._spec.rank + 2):
            raise ValueError(f"x must have the axes of the layer's input; got shape {chunk.shape}")
        with self._lock:
            kept, inputs, outputs = self._progress
            if kept is not None and self._form(kept) != self._form(chunk):
                raise ValueError(
                    f"x must match the earlier chunks but for its length, and they were "
                    f"{kept.dtype} of shape {kept.shape}; got {chunk.dtype} of shape {chunk.shape}"
                )
            window = chunk if kept is None else np.concatenate([kept, chunk], self._axis)
            inputs += chunk.shape[self._axis]
            after = self._timing.held_back if self._timing.transposed else 0
            y = self._complete(_Progress(window, inputs, outputs), after, residual)
            outputs += y.shape[self._axis]
            needed = inputs - max(0, self._timing.first_input(outputs, inputs))
            self._progress = _Progress(self._last(window, needed).copy(), inputs, outputs)
            return y

    def flush(self, *, residual: ArrayLike | None = None) -> Array:
        """End the signal: give the outputs that a transposed layer has held back, and reset."""
        with self._lock:
            if self._progress.kept is None:
                raise ValueError("this stream has had no chunk, so it has no outputs to flush")
            y = self._complete(self._progress, self._timing.after, residual)
            self.reset()
            return y

    def reset(self) -> None:
        """Begin a new signal."""
        with self._lock:
            self._progress = _Progress()

    def _complete(self, progress: _Progress, after: int, residual: ArrayLike | None) -> Array:
        """The outputs that have not been given yet."""
        timing, axis, (window, inputs, done) = self._timing, self._axis, progress
        assert window is not None
        count, first = timing.outputs(inputs, after) - done, timing.first_input(done, inputs)
        addend = None if residual is None else self._checked_residual(residual, max(0, count))
        if count <= 0:  # a run on zeros checks the other axes, and gives the result's
            shape = list(window.shape)
            shape[axis] = timing.span + after + timing.before
            return self._last(self._layer(np.zeros(shape, window.dtype)), 0)
        if first > 0:
            window = self._last(window, inputs - first)
            before = done + timing.before - first * timing.stride if timing.transposed else 0
        else:
            # Near the signal's start, earlier outputs are made again: exact padding would differ
            # from chunk to chunk, and could take new code each time.
            before = timing.before
            if addend is not None:
                widths = [(0, 0)] * addend.ndim
                widths[axis] = done, 0
                addend = np.pad(addend, widths)
        return self._last(self._with_padding(before, after)(window, residual=addend), count)

    def _checked_residual(self, residual: ArrayLike, count: int) -> Array:
        addend = real_array("residual", residual)
        if addend.ndim < -self._axis or addend.shape[self._axis] != count:
            raise ValueError(f"residual must have this chunk's {count} outputs; got {addend.shape}")
        return addend

    def _with_padding(self, before: int, after: int) -> _Layer:
        if (before, after) not in self._padded:
            self._padded[before, after] = self._layer._padded_in_time(before, after)
        return self._padded[before, after]

    def _last(self, array: Array, count: int) -> Array:
        start = max(0, array.shape[self._axis] - max(0, count))
        return np.split(array, [start], self._axis)[1]

    def _form(self, array: Array) -> object:
        return array.dtype, array.shape[: self._axis], array.shape[self._axis :][1:]

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, so that a pickle outlives changes to the internals."""
        return {"version": _PICKLE_VERSION, "layer": self._layer, **self._progress._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            raise ValueError(f"this stream has pickle version {state['version']}; upgrade jitgen")
        ConvStream.__init__(self, state["layer"])
        self._progress = _Progress(state["kept"], state["inputs"], state["outputs"])
