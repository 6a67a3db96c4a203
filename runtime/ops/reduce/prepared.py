"""A reduction that is checked and planned for arrays of one layout, and ready to run."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from jitgen.kernels.reduce.config import FIRST_OPERAND
from jitgen.runtime.machine import arrays, cache
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.ops.reduce.geometry import Axis, Problem, dense_strides
from jitgen.runtime.ops.reduce.plan import Plan, Slot
from jitgen.runtime.ops.reduce.recipe import NumpyType, Options, recipe_for

Shape = tuple[int, ...]
Axes = int | Shape | None


class Placement(NamedTuple):
    """The byte strides, over the result's shape, of the arrays that the caller supplies."""

    out: Shape | None = None
    operands: tuple[Shape, ...] = ()


def reduced_axes(name: str, axis: Axes, ndim: int) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    if ndim == 0 and axis in (0, -1) and name not in ("mean", "vector_norm"):  # as NumPy allows
        return ()
    given = axis if isinstance(axis, tuple) else (axis,)
    for index in given:
        if not -ndim <= index < ndim:
            raise np.exceptions.AxisError(index, ndim)
    axes = tuple(index % ndim for index in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis at most once; got {axis}")
    return axes


def result_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


class Prepared:
    def __init__(
        self,
        name: str,
        shape: Shape,
        strides: Shape,
        dtype: NumpyType,
        axis: Axes,
        keepdims: bool,
        target: Target,
        options: Options = Options(),  # noqa: B008
        placement: Placement = Placement(),  # noqa: B008
    ) -> None:
        recipe, axes = recipe_for(name, dtype, options), reduced_axes(name, axis, len(shape))
        reduced = tuple(Axis(shape[index], (strides[index],)) for index in axes)
        empty = not math.prod(axis.length for axis in reduced)
        if empty and name in ("max", "min") and not options.initial:
            raise ValueError(
                f"zero-size array to reduction operation {name}imum which has no identity: a has "
                f"shape {shape} and axis is {axis}; pass initial="
            )
        self._warns = empty and name == "mean"
        self._shape, self._dtype = result_shape(shape, axes, keepdims), recipe.dtype

        shown = [stride for index, stride in enumerate(strides) if keepdims or index not in axes]
        kept = [Axis(length, (stride,)) for length, stride in zip(self._shape, shown)]
        out_strides = placement.out or tuple(dense_strides(kept, recipe.dtype.itemsize))
        # As in NumPy, a new result keeps the order that its axes have in the source.
        order = sorted(range(len(kept)), key=lambda index: -out_strides[index])
        self._stored_shape = tuple(self._shape[index] for index in order)
        self._transposed = None if order == sorted(order) else tuple(np.argsort(order).tolist())

        streams = zip(shown, out_strides, *placement.operands)
        origins = (0,) * (FIRST_OPERAND + len(placement.operands))
        problem = Problem(tuple(map(Axis, self._shape, streams)), reduced, origins)
        self._plan = Plan(problem, recipe, target)
        self._slots: list[Slot] = []
        passes = self._plan.passes
        small = len(passes) == 1 and passes[0].most_threads == 1 and not options.initial
        self._only_pass = passes[0] if small and not placement.operands and not empty else None

    def run(
        self, a: Array, out: Array | None = None, initial: float = 0, operands: bytes = b""
    ) -> Any:
        try:
            slot = self._slots.pop()
        except IndexError:
            slot = Slot(self._dtype)
        if out is not None:
            target = address(out)
        elif self._shape:
            out = arrays.empty(self._stored_shape, self._dtype)
            if self._transposed:
                out = out.transpose(self._transposed)
            target = address(out)
        else:
            target = slot.scalar_address

        if only := self._only_pass:  # a small call is all overhead, so go straight to the kernel
            function = only.function
            function.run(
                function.pack(
                    only.schedule, address(a), target, slot.alarm_address, 0, 0, only.tiles
                )
            )
            if slot.alarm[0]:
                slot.alarm[0] = 0
                self._plan.fallback().run(address(a), target, slot)
        else:
            if self._warns:
                warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=4)
            self._plan.run(address(a), target, slot, initial, operands)
        result = slot.scalar[0] if out is None else out
        self._slots.append(slot)
        return result


prepare = cache.planned(Prepared)
