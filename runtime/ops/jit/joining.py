"""Arrays that are put together from pieces: by assignment to an index, or by joining others."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from jitgen.expr.tracing import TraceError
from jitgen.runtime.machine.arrays import NUMPY_TYPES, understood_dtype
from jitgen.runtime.ops.fusion.pieces import Piece
from jitgen.runtime.ops.fusion.tensors import Tensor
from jitgen.runtime.ops.jit import views
from jitgen.runtime.ops.jit.stand_ins import (
    TracedArray,
    as_traced,
    implements,
    integer,
    operand,
    stored,
    traced,
)
from jitgen.runtime.ops.jit.trace import result_type, supported
from jitgen.runtime.ops.jit.views import along_axis, broadcast_to, integers, one_axis


@implements("__setitem__")
def _assign(a: TracedArray, key: Any, value: Any) -> None:
    trace, dtype = a.trace_, a.tensor.dtype
    given = a.like(trace.tensor(operand(trace, value), dtype))
    if isinstance(key, np.ndarray) and key.dtype == bool:
        a.change(_where_masked(a, as_traced(trace, key), given).tensor)
        return
    shape, positions = views.selection(a, key)
    while given.ndim > len(shape) and given.tensor.shape[0] == 1:
        given = given[0]
    tensor = broadcast_to(given, shape).tensor
    a.change(trace.graph.updated(a.tensor, positions, tensor))


def _where_masked(a: TracedArray, mask: TracedArray, value: TracedArray) -> Any:
    if mask.tensor.shape != a.tensor.shape[: mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not fit an array of shape {a.shape}")
    if value.ndim > a.ndim - mask.ndim:
        raise TraceError("assigning an array under a mask", "use np.where")
    value = broadcast_to(value, a.shape[mask.ndim :])
    return np.where(mask[..., *[None] * value.ndim], value, a)


@implements("empty_like")
def _empty_like(prototype: Any, dtype: Any = None, *, shape: Any = None) -> TracedArray:
    (a,) = traced(prototype)
    wanted = a.tensor.dtype if dtype is None else supported(understood_dtype(dtype), "dtype")
    lengths = broadcast_to(as_traced(a.trace_, 0), a.shape if shape is None else shape).tensor.shape
    return a.like(a.trace_.graph.assembled(lengths, wanted, []))


@implements("concatenate", "concat")
def _concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> TracedArray:
    parts = traced(*arrays)
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    first, shapes = parts[0].tensor.shape, [part.tensor.shape for part in parts]
    if not first:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = one_axis(axis, len(first))

    def with_length(length: int) -> tuple[int, ...]:
        return *first[:axis], length, *first[axis + 1 :]

    if any(len(shape) != len(first) or shape != with_length(shape[axis]) for shape in shapes):
        raise ValueError(f"the arrays may differ only along axis {axis}; got shapes {shapes}")
    common = result_type([part.tensor for part in parts])
    wanted = common if dtype is None else supported(understood_dtype(dtype), "dtype")
    if not all(np.can_cast(part.dtype, NUMPY_TYPES[wanted], "same_kind") for part in parts):
        raise TypeError(f"cannot cast the arrays to {wanted.numpy_name}")
    *starts, length = accumulate((shape[axis] for shape in shapes), initial=0)
    pieces = [
        Piece(
            tuple([(start * (n == axis), 1) for n in range(len(first))]), part.tensor.astype(wanted)
        )
        for start, part in zip(starts, parts)
    ]
    return parts[0].like(parts[0].trace_.graph.assembled(with_length(length), wanted, pieces))


@implements("stack")
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> TracedArray:
    parts = traced(*arrays)
    if any(part.tensor.shape != parts[0].tensor.shape for part in parts):
        raise ValueError("all input arrays must have the same shape")
    return _concatenate([np.expand_dims(part, axis) for part in parts], axis, dtype=dtype)


@implements("hstack")
def _hstack(tup: Any) -> TracedArray:
    parts = [views.at_least(1, part) for part in traced(*tup)]
    return _concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@implements("vstack")
def _vstack(tup: Any) -> TracedArray:
    return _concatenate([views.at_least(2, part) for part in traced(*tup)])


@implements("dstack")
def _dstack(tup: Any) -> TracedArray:
    parts = [views.at_least(2, part) for part in traced(*tup)]
    return _concatenate([part[..., None] if part.ndim == 2 else part for part in parts], 2)


@implements("column_stack")
def _column_stack(tup: Any) -> TracedArray:
    return _concatenate([x if x.ndim > 1 else views.at_least(2, x).T for x in traced(*tup)], 1)


@implements("append")
def _append(arr: Any, values: Any, axis: Any = None) -> TracedArray:
    return _concatenate((arr, values), axis)


@implements("roll")
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape).copy()
    shifts, axes, a = integers(shift), integers(axis), np.copy(a)
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    for n in range(count):
        chosen = one_axis(axes[n % len(axes)], a.ndim)
        if length := a.tensor.shape[chosen]:
            cut = -shifts[n % len(shifts)] % length
            a = _concatenate([along_axis(a, chosen, cut), along_axis(a, chosen, 0, cut)], chosen)
    return a


@implements("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TraceError(f"padding by {mode!r}", "use constant, edge, reflect, symmetric or wrap")
    a: Any = np.copy(array)
    widths, fills = _pairs(pad_width, a.ndim), _pairs(constant_values, a.ndim)
    for axis, (width, fill) in enumerate(zip(widths, fills)):
        before, after = (
            _margin(a, axis, integer(width[side]), mode, fill[side], is_after=bool(side))
            for side in (0, 1)
        )
        a = _concatenate([before, a, after], axis)
    return a


def _pairs(given: Any, ndim: int) -> list[Sequence[Any]]:
    """A value for each end of each axis, by NumPy's broadcasting."""

    def repeated(value: Any, count: int) -> list[Any]:
        if isinstance(value, TracedArray) and value.ndim:
            raise TraceError("an array as the widths or values of padding", "pass tuples")
        items = list(value) if _has_items(value) else [value]
        if len(items) not in (1, count):
            raise ValueError(f"padding needs a pair for each of {ndim} axes; got {given}")
        return items * (count // len(items))

    is_nested = _has_items(given) and any(map(_has_items, given))
    return [repeated(pair, 2) for pair in repeated(given if is_nested else [given], ndim)]


def _has_items(value: Any) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _margin(a: TracedArray, axis: int, width: int, mode: str, fill: Any, *, is_after: bool) -> Any:
    whole, length = a.tensor.shape, a.tensor.shape[axis]
    shape = *whole[:axis], width, *whole[axis + 1 :]
    if width < 0:
        raise ValueError(f"the width of padding must not be negative; got {width}")
    if mode == "constant" or not width:
        value = a.trace_.tensor(operand(a.trace_, fill), a.tensor.dtype)
        return a.like(Tensor(value.node, shape))
    if not length:
        raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant'")
    if mode == "edge" or length == 1:
        edge = length - 1 if is_after else 0
        return broadcast_to(along_axis(a, axis, edge, edge + 1), shape)
    skipped = int(mode == "reflect")
    if width + skipped > length:
        raise TraceError("padding that is wider than the array", "pad it outside the function")
    start = length - skipped - width if is_after != (mode == "wrap") else skipped
    margin = along_axis(a, axis, start, start + width)
    return margin if mode == "wrap" else np.flip(margin, axis)


@implements("tile")
def _tile(a: TracedArray, reps: Any) -> Any:
    a = views.at_least(len(counts := integers(reps)), a)
    pairs = list(zip((1,) * (a.ndim - len(counts)) + counts, a.tensor.shape))
    spaced: Any = np.expand_dims(a, tuple(range(0, 2 * a.ndim, 2)))
    repeated = broadcast_to(spaced, [length for pair in pairs for length in pair])
    return repeated.reshape([count * length for count, length in pairs]).copy()


@implements("repeat")
def _repeat(a: TracedArray, repeats: Any, axis: Any = None) -> Any:
    if _has_items(repeats):
        raise TraceError("repeat with a count for each element", "pass one number")
    a, chosen = (a.ravel(), 0) if axis is None else (a, one_axis(axis, a.ndim))
    shape, count = a.tensor.shape, integer(repeats)
    before, length, after = shape[:chosen], shape[chosen], shape[chosen + 1 :]
    spaced: Any = np.expand_dims(a, chosen + 1)
    repeated = broadcast_to(spaced, (*before, length, count, *after))
    return repeated.reshape((*before, length * count, *after)).copy()


@implements("copyto")
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    trace = traced(dst, src, where)[0].trace_
    source = trace.tensor(given := operand(trace, src), result_type([given, operand(trace, dst)]))
    stored(TracedArray(trace, source), dst, "copyto", where)
