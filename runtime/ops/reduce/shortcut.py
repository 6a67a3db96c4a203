"""Calls without options. A small one is all overhead, so its arguments are kept ready packed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from jitgen.kernels.loops.reduce.config import ReduceArguments
from jitgen.runtime.machine import cache
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target, target
from jitgen.runtime.machine.native import ffi
from jitgen.runtime.machine.tracing import observers
from jitgen.runtime.ops.reduce.arguments import Axes, Shape, as_array, as_axes, as_flag
from jitgen.runtime.ops.reduce.prepared import Prepared
from jitgen.runtime.ops.reduce.reductions import (
    EUCLIDEAN_NORM,
    MAX,
    MEAN,
    MIN,
    PROD,
    SUM,
    NumpyType,
    Reduction,
)

Repeat = Callable[[Any, Any, Any], Any]  # takes a, axis and keepdims

_SOURCE, _TARGET = ReduceArguments._fields.index("source"), ReduceArguments._fields.index("target")
_CHECKED = object()  # in place of keepdims, where the arguments are known to fit
_SCHEDULE = ReduceArguments._fields.index("schedule")  # the first that differs between tasks
_RANGE_ERROR = len(ReduceArguments._fields)  # the word after the arguments


def _look_up(reduction: Reduction, a: Any, axis: Any, keepdims: Any) -> Any:
    if type(a) is not ndarray:
        a = as_array(a, "a")
    axes, keepdims = as_axes(axis), keepdims is not False and as_flag(keepdims)
    return _shortcut(reduction, a.shape, a.strides, a.dtype, axes, keepdims, target())(a, axes)


# Each function's last call, ready to be repeated. It hands any other kind of call to `_look_up`.
latest: dict[str, Repeat] = {
    reduction.name: partial(_look_up, reduction)
    for reduction in (SUM, MEAN, PROD, MAX, MIN, EUCLIDEAN_NORM)
}


@cache.planned
def _shortcut(
    reduction: Reduction,
    shape: Shape,
    strides: Shape,
    dtype: NumpyType,
    axes: Axes,
    keep: bool,
    chosen: Target,
) -> Callable[[Array, Any], Any]:
    """A function that takes a checked array and axis, and makes itself the latest."""
    prepared = Prepared(reduction, shape, strides, dtype, axes, keep, chosen)
    only = None if chosen.emulate else prepared.only_pass
    enter = only.function.run_unobserved if only and only.most_threads == 1 else None
    allocate = prepared.allocate if prepared.shape else None
    spare: list[tuple[memoryview, object, Array]] = []  # each running call holds one

    checked_axis, checked_target = axes, chosen

    def pack() -> tuple[memoryview, object, Array]:
        assert only is not None
        words, scalar = np.zeros(_RANGE_ERROR + 1, np.int64), np.zeros(1, prepared.dtype)
        range_error = address(words[_RANGE_ERROR:])
        words[:_RANGE_ERROR] = ReduceArguments(
            0, address(scalar), range_error, 0, only.schedule, 0, only.tiles
        )
        return words.data, ffi.cast("char*", address(words)), scalar

    def call(a: Any, axis: Any, keepdims: Any) -> Any:
        if keepdims is not _CHECKED and not (
            type(a) is ndarray
            and axis is checked_axis  # 1.0 and True are equal to 1, but are no axes
            and keepdims is keep
            and a.shape == shape
            and a.strides == strides
            and a.dtype is dtype
            and target() is checked_target
        ):
            return _look_up(reduction, a, axis, keepdims)
        if observers or only is None:
            return prepared.run(a)
        try:
            packed = spare.pop()
        except IndexError:
            packed = pack()
        words, pointer, scalar = packed
        words[_SOURCE] = address(a)
        if allocate:
            result = allocate()
            words[_TARGET] = address(result)
        if enter:
            enter(pointer)
        else:
            only.run(words[:_SCHEDULE].tobytes(), b"")
        if not allocate:
            result = scalar[0]
        if words[_RANGE_ERROR]:
            return prepared.run(a)
        spare.append(packed)
        return result

    def adopt(a: Array, axis: Any) -> Any:
        nonlocal checked_axis, checked_target
        checked_axis, checked_target = axis, target()
        latest[reduction.name] = call
        return call(a, axis, _CHECKED)

    return adopt
