"""Turning what a caller passes into plain, hashable values, or into a clear error."""

import operator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from jitgen.runtime.machine.arrays import Array, is_masked, understood_dtype
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.checks import flag
from jitgen.runtime.ops.reduce.recipe import element_type
from jitgen.runtime.ops.reduce.reductions import NumpyType

AxisLike = SupportsIndex | tuple[SupportsIndex, ...] | None
Axes = int | Shape | None


def refuse_masked(value: Any, argument: str) -> None:
    if is_masked(value):
        raise TypeError(
            f"{argument} is a masked array, whose mask would be ignored; use numpy.ma, or "
            f"{argument}.filled(value)"
        )


def check_out(out: Any) -> None:
    if type(out) is not np.ndarray:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array; got {type(out).__name__}")
        refuse_masked(out, "out")


def as_axes(axis: Any) -> Axes:
    if axis is None or type(axis) is int:
        return axis
    if type(axis) is tuple:
        for index in axis:
            if type(index) is not int:
                break
        else:
            return axis
    many = isinstance(axis, tuple)
    for index in axis if many else (axis,):
        if isinstance(index, bool) or not hasattr(index, "__index__") or np.ndim(index):
            raise TypeError(f"axis must be None, an integer or a tuple of integers; got {axis!r}")
    return tuple(map(operator.index, axis)) if many else operator.index(axis)


def as_flag(keepdims: Any) -> bool:
    return flag("keepdims", keepdims)


def as_dtype(dtype: DTypeLike, argument: str) -> NumpyType:
    try:
        understood = understood_dtype(dtype)
    except TypeError:
        raise TypeError(
            f"{argument} must be a NumPy dtype such as float32; got {dtype!r}"
        ) from None
    element_type(understood, argument)
    if not understood.isnative:
        raise TypeError(f"{argument} must have the machine's byte order; got {understood}")
    return understood


def as_scalar(initial: Any, dtype: NumpyType) -> Array:
    if not isinstance(initial, int | float) and (
        np.ndim(initial) or not np.can_cast(np.asarray(initial).dtype, np.float64, "same_kind")
    ):
        raise TypeError(f"initial must be a real number; got {initial!r}")
    try:
        return np.array(initial, dtype)
    except (OverflowError, ValueError):
        raise ValueError(f"initial must fit the result's dtype, {dtype}; got {initial!r}") from None
