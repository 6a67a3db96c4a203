"""Checking a call's arrays, and bringing them to the form that the core takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitgen.dtypes import F32, DType
from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.steps import View
from jitgen.runtime.ops.checks import real_array, writable
from jitgen.runtime.ops.rnn.rows import RowOrder
from jitgen.runtime.ops.rnn.spec import Spec

States = ArrayLike | Sequence[ArrayLike | None] | None


class Layout(NamedTuple):
    """How the caller arranges sequences. The core's are `(steps, rows, ...)`."""

    steps: int
    rows: int
    batched: bool
    batch_first: bool
    # The rows running at each step, if sequences are a `PackedSequence`'s data: `(slots, ...)`.
    batch_sizes: Array | None = None

    def shape(self, *width: int) -> tuple[int, ...]:
        if self.batch_sizes is not None:
            return (int(self.batch_sizes.sum()), *width)
        if not self.batched:
            return (self.steps, *width)
        return (
            (self.rows, self.steps, *width) if self.batch_first else (self.steps, self.rows, *width)
        )

    def time_major(self, sequence: Array) -> Array:
        if not self.batched or self.batch_sizes is not None:
            return sequence[:, None]
        return sequence.swapaxes(0, 1) if self.batch_first else sequence

    def strides(self, sequence: Array | View) -> tuple[int, int]:
        """The bytes between steps, and between rows."""
        if not self.batched or self.batch_sizes is not None:
            return sequence.strides[0], 0
        first, second = sequence.strides[:2]
        return (second, first) if self.batch_first else (first, second)

    def state_shape(self, spec: Spec, width: int) -> tuple[int, ...]:
        sweeps = spec.layers * spec.directions
        return (sweeps, self.rows, width) if self.batched else (sweeps, width)

    def caller_states(self, spec: Spec, states: Sequence[Array], dtype: np.dtype[Any]) -> Any:
        """From the kernels' arrays: `h`, or a tuple of all the states."""
        if (others := spec.cell.states - 1) > 1:
            states = [states[0], *(part.copy() for part in np.split(states[1], others, axis=-1))]
        shaped = [(s if self.batched else s[:, 0]).astype(dtype, copy=False) for s in states]
        return tuple(shaped) if len(shaped) > 1 else shaped[0]


def has_dense_rows(array: Array | View, dtype: np.dtype[Any]) -> bool:
    return array.dtype == dtype and (array.strides[-1] == dtype.itemsize or array.shape[-1] == 1)


def dense_rows(array: Array, dtype: DType) -> Array:
    """The array itself if the kernels can read it as `dtype`, and otherwise a converted copy."""
    wanted = NUMPY_TYPES[dtype]
    if has_dense_rows(array, wanted):
        return array
    with np.errstate(over="ignore"):
        return array.astype(wanted, order="C")


def sequence_types(spec: Spec, given: np.dtype[Any]) -> tuple[DType, DType]:
    """The types in which x is read and y is returned."""
    native = spec.activations or spec.cell.weights
    source = native if given == NUMPY_TYPES[native] else F32
    if spec.activations:
        return source, spec.activations if spec.quantized_output else F32
    return source, source


def layout_of(spec: Spec, x: Array | View, name: str = "x") -> Layout:
    if x.ndim not in (2, 3) or x.shape[-1] != spec.cell.inputs:
        axes = "batch, steps" if spec.batch_first else "steps, batch"
        raise ValueError(
            f"{name} must have shape ({axes}, {spec.cell.inputs}) or (steps, {spec.cell.inputs}); "
            f"got {x.shape}"
        )
    if x.ndim == 2:
        return Layout(x.shape[0], 1, False, spec.batch_first)
    steps, rows = x.shape[1::-1] if spec.batch_first else x.shape[:2]
    return Layout(steps, rows, True, spec.batch_first)


def unpadded_layout(batch_sizes: ArrayLike, slots: int) -> Layout:
    """Of sequences that hold `batch_sizes[step]` rows of each step, longest row first."""
    sizes = np.array(batch_sizes, np.int64)
    ordered = sizes.ndim == 1 and sizes.size and sizes[-1] >= 0 and (np.diff(sizes) <= 0).all()
    if not ordered or sizes[0] > slots or sizes.sum() != slots:
        raise ValueError(
            f"batch_sizes must not increase, and must add up to the {slots} packed rows; "
            f"got {sizes}"
        )
    return Layout(len(sizes), int(sizes[0]), True, False, sizes)


def row_order(layout: Layout, lengths: ArrayLike | None) -> RowOrder:
    if layout.batch_sizes is None:
        return RowOrder(layout.steps, layout.rows, checked_lengths(layout, lengths))
    steps_of_rows = np.searchsorted(-layout.batch_sizes, -np.arange(layout.rows))
    return RowOrder(layout.steps, layout.rows, steps_of_rows, unpadded=True)


def shaped(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = real_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}")
    return array


def fresh_states(
    name: str, spec: Spec, layout: Layout, given: States, scales: Mapping[str, Array] | None = None
) -> list[Array]:
    """The kernels' float32 arrays `(layers * directions, rows, width)`. None stands for zeros.

    With an int8 layer's parameters as `scales`, an h of its activations' type is read as quantised.
    """
    cell, count = spec.cell, spec.cell.states
    parts: Sequence[Any] = (given,) * count
    if count > 1 and given is not None:
        if not isinstance(given, tuple | list) or len(given) != count:
            raise TypeError(_not_the_states(name, spec, given))
        parts = given
    sweeps = spec.layers * spec.directions
    states = [arrays.empty((sweeps, layout.rows, width), np.float32) for width in cell.state_widths]
    places = states if count <= 2 else [states[0], *np.split(states[1], count - 1, axis=-1)]
    for index, (part, place) in enumerate(zip(parts, places, strict=True)):
        if part is None:
            place.fill(0)
        else:
            label = f"{name}[{index}]" if count > 1 else name
            values = shaped(label, part, layout.state_shape(spec, place.shape[-1]))
            place[...] = values.reshape(place.shape)
            coded = spec.activations and values.dtype == NUMPY_TYPES[spec.activations]
            if coded and scales and index == 0:
                for sweep, h in enumerate(place):
                    scale, shift = scales[f"hidden_quantization_l{sweep // spec.directions}"]
                    h[...] = (h - shift) / scale
    return states


def _not_the_states(name: str, spec: Spec, given: object) -> str:
    got = type(given).__name__ + (f" of {len(given)}" if isinstance(given, tuple | list) else "")
    if spec.cell.name == "lstm" and spec.cell.states == 2:
        return f"{name} of an LSTM must be a pair (h, c); got {got}"
    return f"{name} of {spec.cell.name} must be a tuple of {spec.cell.states} states; got {got}"


def checked_lengths(layout: Layout, lengths: ArrayLike | None) -> Array | None:
    if lengths is None:
        return None
    array = real_array("lengths", lengths)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"lengths must hold integers; got dtype {array.dtype}")
    array = shaped("lengths", array if layout.batched else array.reshape(-1), (layout.rows,))
    if (outside := array[(array < 0) | (array > layout.steps)]).size:
        raise ValueError(f"lengths must be from 0 to the {layout.steps} steps; got {outside[0]}")
    return array.astype(np.int64)


def checked_attention(spec: Spec, layout: Layout, attention: ArrayLike | None) -> Array | None:
    """As float32."""
    if attention is None:
        if spec.cell.attention:
            raise TypeError(f"an AUGRU needs attention, of shape {layout.shape()}")
        return None
    if not spec.cell.attention:
        raise TypeError(f"attention is for an AUGRU; this layer's cell is {spec.cell.name}")
    array = real_array("attention", attention)
    if array.shape == layout.shape(1):
        array = array[..., 0]
    return shaped("attention", array, layout.shape()).astype(np.float32, copy=False)


def checked_out(out: object, shape: tuple[int, ...], dtype: DType) -> Array:
    array = writable(out)
    if array.dtype != NUMPY_TYPES[dtype]:
        raise TypeError(f"out must have dtype {dtype.numpy_name}; got {array.dtype}")
    return shaped("out", array, shape)
