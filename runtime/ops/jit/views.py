"""NumPy's basic indexing, and its functions that rearrange axes."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from jitgen.expr.tracing import TraceError
from jitgen.runtime.machine.symbols import Symbol
from jitgen.runtime.ops.axes import Shape, broadcast_shape
from jitgen.runtime.ops.fusion.tensors import Position, Tensor, along, mapped
from jitgen.runtime.ops.jit.stand_ins import (
    FUNCTIONS,
    TracedArray,
    implements,
    integer,
    traced,
)


def axes_in(axis: Any, ndim: int) -> Shape:
    """An `axis` argument as numbers from zero. None is every axis."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([one_axis(each, ndim) for each in integers(axis)])
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis at most once; got {axis}")
    return axes


def one_axis(axis: Any, ndim: int) -> int:
    if not -ndim <= (index := int(integer(axis))) < ndim:
        raise np.exceptions.AxisError(index, ndim)
    return index % ndim


def integers(value: Any) -> Shape:
    return tuple(
        map(integer, value if isinstance(value, Sequence) or _is_vector(value) else (value,))
    )


def _is_integer(value: Any) -> bool:
    if isinstance(value, TracedArray):
        return value.is_known and value.dtype.kind in "iu"
    return isinstance(value, int | np.integer | Symbol) and not isinstance(value, bool)


def _is_vector(value: Any) -> bool:
    return type(value) is np.ndarray and value.ndim == 1


@implements("__getitem__")
def _indexed(a: TracedArray, key: Any) -> TracedArray:
    return a.viewed(a.trace_.graph.reindexed(a.tensor, *selection(a, key)), key)


def along_axis(a: TracedArray, axis: int, start: Any, stop: Any = None) -> Any:
    return _indexed(a, (*[slice(None)] * axis, slice(start, stop)))


def selection(a: TracedArray, key: Any) -> tuple[Shape, list[Position]]:
    """The shape of `a[key]`, and where that lies on each of a's axes."""
    keys = list(key) if type(key) is tuple else [key]
    for each in keys:
        if not (_is_integer(each) or each is None or each is ... or isinstance(each, slice)):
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
    return tuple(shape), positions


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
    lengths, size = list(integers(shape)), math.prod(a.tensor.shape)
    unknown = [axis for axis, length in enumerate(lengths) if length < 0]
    known = math.prod(length for length in lengths if length >= 0)
    if len(unknown) == 1 and known:
        lengths[unknown.pop()] = size // known
    if unknown or math.prod(lengths) != size:
        raise ValueError(f"cannot reshape array of size {size} into shape {shape}")
    return a.viewed(a.trace_.graph.reshaped(a.tensor, tuple(lengths)))


@implements("ravel")
def _ravel(a: TracedArray, order: str = "C") -> TracedArray:
    if order != "C":
        raise TraceError(f"ravel in order {order!r}", "transpose the array first")
    return _reshape(a, a.size)


@implements("expand_dims")
def _expand_dims(a: TracedArray, axis: Any) -> TracedArray:
    ndim = a.ndim + len(integers(axis))
    added = axes_in(axis, ndim)
    return _indexed(a, tuple([None if n in added else slice(None) for n in range(ndim)]))


@implements("squeeze")
def squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    ones = [n for n in axes_in(axis, a.ndim) if a.tensor.shape[n] == 1]
    if axis is not None and len(ones) < len(integers(axis)):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return _indexed(a, tuple([0 if n in ones else slice(None) for n in range(a.ndim)]))


@implements("flip")
def _flip(m: TracedArray, axis: Any = None) -> TracedArray:
    axes = axes_in(axis, m.ndim)
    return _indexed(m, tuple([slice(None, None, -1 if n in axes else 1) for n in range(m.ndim)]))


@implements("broadcast_to")
def broadcast_to(array: TracedArray, shape: Any) -> TracedArray:
    lengths = integers(shape)
    if any(n < 0 for n in lengths) or broadcast_shape([array.tensor.shape, lengths]) != lengths:
        raise ValueError(f"an array of shape {array.shape} cannot be broadcast to {shape}")
    return array.viewed(Tensor(array.tensor.node, lengths))


@implements("broadcast_arrays")
def _broadcast_arrays(*args: Any) -> tuple[TracedArray, ...]:
    arrays = traced(*args)
    shape = mapped(lambda first, *_: first, *(array.tensor for array in arrays)).shape
    return tuple([broadcast_to(array, shape) for array in arrays])


@implements("meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids: Any = [_expand_dims(x.ravel(), [*{*axes} - {n}]) for x, n in zip(traced(*xi), axes)]
    return tuple(
        [np.copy(x) if copy else x for x in (grids if sparse else _broadcast_arrays(*grids))]
    )


def at_least(ndim: int, a: TracedArray) -> TracedArray:
    return a if a.ndim >= ndim else _expand_dims(a, range(ndim - a.ndim))


@implements("rot90")
def _rot90(m: TracedArray, k: Any = 1, axes: Any = (0, 1)) -> TracedArray:
    first, second = axes_in(axes, m.ndim)
    for _ in range(integer(k) % 4):
        m = _swapaxes(_flip(m, second), first, second)
    return m


def _split(is_even: bool, ary: TracedArray, indices_or_sections: Any, axis: Any = 0) -> Any:
    chosen = one_axis(axis, ary.ndim)
    length, edges = ary.tensor.shape[chosen], integers(indices_or_sections)
    if not isinstance(indices_or_sections, Sequence) and not _is_vector(indices_or_sections):
        if (sections := int(edges[0])) <= 0:
            raise ValueError("number sections must be larger than 0.")
        size, longer = divmod(length, sections)
        if is_even and longer:
            raise ValueError("array split does not result in an equal division")
        edges = tuple([n * size + min(n, longer) for n in range(1, sections)])
    return [along_axis(ary, chosen, *ends) for ends in pairwise((0, *edges, length))]


@implements("take")
def _take(a: TracedArray, indices: Any, axis: Any = None) -> TracedArray:
    a, chosen = (_ravel(a), 0) if axis is None else (a, one_axis(axis, a.ndim))
    return a.like(_indexed(a, (*[slice(None)] * chosen, indices)).tensor)


@implements("diagonal")
def _diagonal(a: TracedArray, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> TracedArray:
    (rows, columns), shape = axes_in((axis1, axis2), a.ndim), a.tensor.shape
    starts = {rows: max(-integer(offset), 0), columns: max(integer(offset), 0)}
    count = max(min(shape[axis] - start for axis, start in starts.items()), 0)
    kept = [axis for axis in range(a.ndim) if axis not in starts]
    positions = [
        along(len(kept), starts[axis]) if axis in starts else along(kept.index(axis))
        for axis in range(a.ndim)
    ]
    lengths = *(shape[axis] for axis in kept), count
    return a.viewed(a.trace_.graph.reindexed(a.tensor, lengths, positions))


@implements("sliding_window_view")
def _sliding_window_view(x: TracedArray, window_shape: Any, axis: Any = None) -> TracedArray:
    windows = integers(window_shape)
    axes = range(x.ndim) if axis is None else [one_axis(n, x.ndim) for n in integers(axis)]
    if len(windows) != len(axes):
        raise ValueError(f"window_shape must have a length for each of {len(axes)} axes")
    shape, positions = list(x.tensor.shape), [*map(along, range(x.ndim))]
    for own, window in zip(axes, windows):
        if not 0 <= window <= shape[own]:
            raise ValueError(f"a window of {window} does not fit in an axis of {shape[own]}")
        shape[own] -= window - 1
        positions[own] = Position(0, (*positions[own].steps, (len(shape), 1)))
        shape.append(window)
    return x.viewed(x.trace_.graph.reindexed(x.tensor, tuple(shape), positions))


@implements("diff")
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    given = [part for part in (prepend, a, append) if part is not None]
    parts = traced(*given)
    a = parts[prepend is not None]
    chosen = one_axis(axis, a.ndim)
    if len(parts) > 1 and n:
        end = [1 if each == chosen else length for each, length in enumerate(a.tensor.shape)]
        a = np.concatenate([x if x.ndim else broadcast_to(x, end) for x in parts], chosen)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    for _ in range(integer(n)):
        later, earlier = along_axis(a, chosen, 1), along_axis(a, chosen, 0, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


FUNCTIONS.update(
    {
        "array_split": partial(_split, False),
        "atleast_1d": partial(at_least, 1),
        "atleast_2d": partial(at_least, 2),
        "fliplr": lambda m: _flip(m, 1),
        "flipud": lambda m: _flip(m, 0),
        "matrix_transpose": lambda x: x.mT,
        "split": partial(_split, True),
        "unstack": lambda x, axis=0: tuple(_moveaxis(x, axis, 0)),
    }
)
