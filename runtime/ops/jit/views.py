"""NumPy's basic indexing, and its functions that rearrange axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgen.expr.tracing import TraceError
from jitgen.runtime.ops.axes import Shape, broadcast_shape
from jitgen.runtime.ops.fusion.tensors import Position, Tensor, along
from jitgen.runtime.ops.jit.stand_ins import (
    TracedArray,
    TypedNumber,
    implements,
    integer,
)


def axes_in(axis: Any, ndim: int) -> Shape:
    """An `axis` argument as numbers from zero. None is every axis."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([one_axis(each, ndim) for each in _integers(axis)])
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis at most once; got {axis}")
    return axes


def one_axis(axis: Any, ndim: int) -> int:
    if not -ndim <= (index := int(integer(axis))) < ndim:
        raise np.exceptions.AxisError(index, ndim)
    return index % ndim


def _integers(value: Any) -> Shape:
    return tuple(map(integer, value if isinstance(value, Sequence) else (value,)))


@implements("__getitem__")
def _indexed(a: TracedArray, key: Any) -> TracedArray:
    keys = list(key) if type(key) is tuple else [key]
    for each in keys:
        is_integer = isinstance(each, int | np.integer | TypedNumber) and not isinstance(each, bool)
        if not (is_integer or each is None or each is ... or isinstance(each, slice)):
            if isinstance(each, float):
                raise IndexError(f"an index must be an integer or a slice; got {each!r}")
            raise TraceError("indexing with an array, a list or a mask", "use slices or np.where")
    ellipses = [n for n, each in enumerate(keys) if each is ...]
    spare = a.ndim - sum(each is not None and each is not ... for each in keys)
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array with {a.ndim} axes")
    place = ellipses[0] if ellipses else len(keys)
    keys[place : place + 1] = [slice(None)] * spare

    shape, positions = list[int](), list[Position]()
    for each in keys:
        if each is None:
            shape.append(1)
            continue
        length = a.tensor.shape[len(positions)]
        if isinstance(each, slice):
            start, step, count = _stretch(each, length)
            positions.append(along(len(shape), start, step))
            shape.append(count)
        elif -length <= (index := integer(each)) < length:
            positions.append(Position(index + length if index < 0 else index))
        else:
            raise IndexError(
                f"index {index} is out of bounds for axis {len(positions)} with size {length}"
            )
    return a.viewed(a.trace_.graph.reindexed(a.tensor, tuple(shape), positions))


def _stretch(key: slice, length: int) -> tuple[int, int, int]:
    """The start, step and count. Unlike `slice.indices`, it suits a launch's symbols."""
    step = 1 if key.step is None else int(integer(key.step))
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(given: Any, default: int) -> int:
        if given is None:
            return default
        index = integer(given)
        return max(index + length, low) if index < 0 else min(index, high)

    start, stop = map(bound, (key.start, key.stop), (low, high) if step > 0 else (high, low))
    distance = stop - start if step > 0 else start - stop
    return start, step, max((distance + abs(step) - 1) // abs(step), 0)


@implements("transpose", "permute_dims")
def _transpose(a: TracedArray, axes: Any = None) -> TracedArray:
    order = axes_in(axes, a.ndim)[:: -1 if axes is None else 1]
    if len(order) != a.ndim:
        raise ValueError("axes don't match array")
    return a.viewed(a.trace_.graph.transposed(a.tensor, order))


@implements("swapaxes")
def _swapaxes(a: TracedArray, axis1: Any, axis2: Any) -> TracedArray:
    order, first, second = list(range(a.ndim)), one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return _transpose(a, order)


@implements("moveaxis")
def _moveaxis(a: TracedArray, source: Any, destination: Any) -> TracedArray:
    moved = dict(zip(axes_in(destination, a.ndim), axes_in(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _transpose(a, [moved[n] if n in moved else next(others) for n in range(a.ndim)])


@implements("reshape")
def _reshape(a: TracedArray, shape: Any) -> TracedArray:
    lengths, size = list(_integers(shape)), math.prod(a.tensor.shape)
    unknown = [axis for axis, length in enumerate(lengths) if length < 0]
    known = math.prod(length for length in lengths if length >= 0)
    if len(unknown) == 1 and known:
        lengths[unknown.pop()] = size // known
    if unknown or math.prod(lengths) != size:
        raise ValueError(f"cannot reshape array of size {size} into shape {shape}")
    return a.viewed(a.trace_.graph.reshaped(a.tensor, tuple(lengths)))


@implements("ravel")
def _ravel(a: TracedArray) -> TracedArray:
    return _reshape(a, a.size)


@implements("expand_dims")
def _expand_dims(a: TracedArray, axis: Any) -> TracedArray:
    ndim = a.ndim + len(_integers(axis))
    added = axes_in(axis, ndim)
    return _indexed(a, tuple([None if n in added else slice(None) for n in range(ndim)]))


@implements("squeeze")
def squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    ones = [n for n in axes_in(axis, a.ndim) if a.tensor.shape[n] == 1]
    if axis is not None and len(ones) < len(_integers(axis)):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return _indexed(a, tuple([0 if n in ones else slice(None) for n in range(a.ndim)]))


@implements("flip")
def _flip(m: TracedArray, axis: Any = None) -> TracedArray:
    axes = axes_in(axis, m.ndim)
    return _indexed(m, tuple([slice(None, None, -1 if n in axes else 1) for n in range(m.ndim)]))


@implements("broadcast_to")
def broadcast_to(array: TracedArray, shape: Any) -> TracedArray:
    lengths = _integers(shape)
    if any(n < 0 for n in lengths) or broadcast_shape([array.tensor.shape, lengths]) != lengths:
        raise ValueError(f"an array of shape {array.shape} cannot be broadcast to {shape}")
    return array.viewed(Tensor(array.tensor.node, lengths))


@implements("diff")
def _diff(a: TracedArray, n: Any = 1, axis: Any = -1) -> TracedArray:
    before = (slice(None),) * one_axis(axis, a.ndim)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    for _ in range(integer(n)):
        later, earlier = a[*before, 1:], a[*before, :-1]
        a = later != earlier if a.dtype == bool else later - earlier
    return a
